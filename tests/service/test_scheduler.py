"""The queue on a real model, whose runs are recorded."""

import asyncio
from pathlib import Path

import pytest

import seqserve
from seqserve.service.engine.limits import OverloadedError
from seqserve.service.engine.scheduler import Cores, Runner, Scheduler
from seqserve.service.settings import EngineSettings
from seqserve.service.telemetry.metrics import of_model
from tests.service.calls import SALES, SINE, SQUARE


class Queue:
    def __init__(self, bundle, **settings):
        self.model = seqserve.load(bundle, threads=1)
        self.route = self.model.routes[self.model.task.route]
        self.runs = []  # the rows of each
        run_graph = self.model.run_graph

        def recording(inputs):
            self.runs.append(len(inputs["lengths"]))
            return run_graph(inputs)

        self.model.run_graph = recording
        fast = Runner(1, 10**12)  # so that only `batch_tokens` limits a run
        settings = EngineSettings(models=Path(), **settings)
        self.scheduler = Scheduler(self.model, fast, settings, of_model("queue"), Cores())

    def plan(self, items, **options):
        inputs = self.model.task.parse(items)
        return self.model.plan(self.route, inputs, self.route.options(**options))

    async def finish(self, plan):
        await self.scheduler.run(plan, 1, light=True)
        return plan.result().records()

    async def ask(self, items, **options):
        return await self.finish(self.plan(items, **options))

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls, return_exceptions=True)

        return asyncio.run(gather())


def test_waiting_requests_share_a_run_and_keep_their_options(series_bundle):
    queue = Queue(series_bundle)
    loud = [1000 * value for value in SQUARE * 2]
    asked = [([SINE], 1), ([loud, SQUARE], 2), ([SINE[:20]], None)]
    answers = queue.together(*(queue.ask(items, top_k=top_k) for items, top_k in asked))
    assert queue.runs == [4]
    assert answers == [queue.model.classify(i, top_k=k)["predictions"] for i, k in asked]


@pytest.mark.parametrize("bundle", ["forecaster_bundle", "chronos_bundle", "chronos2_bundle"])
def test_horizons_and_quantiles_travel_with_their_items(request, bundle):
    queue = Queue(request.getfixturevalue(bundle))
    pairs = ((2, 0.2), (30, 0.9), (3, 0.35), (7, 0.5))
    asked = [{"horizon": horizon, "quantiles": (level,)} for horizon, level in pairs]
    answers = queue.together(*(queue.ask([SALES], **options) for options in asked))
    assert max(queue.runs) > 1
    assert answers == [queue.model.forecast([SALES], **options)["forecasts"] for options in asked]


def test_10000_items_are_split_and_smaller_requests_get_through(series_bundle):
    queue = Queue(series_bundle, batch_tokens=256)
    row = queue.plan([SINE[:16]]).cost

    async def runs_until_done(count):
        await queue.ask([SINE[:16]] * count)
        return len(queue.runs)

    huge, medium, small = queue.together(*map(runs_until_done, (10_000, 160, 1)))
    assert max(queue.runs) * row <= 256
    assert sum(queue.runs) == 10_161
    assert small <= 4
    assert medium < 30 < huge


def test_a_full_queue_refuses_and_then_recovers(series_bundle):
    queue = Queue(series_bundle, max_queue=3)
    results = queue.together(*(queue.ask([SINE]) for _ in range(5)))
    assert [type(each) for each in results] == [list] * 3 + [OverloadedError] * 2
    assert queue.together(queue.ask([SINE])) == results[:1]


def test_cancelled_work_never_runs(series_bundle):
    queue = Queue(series_bundle, batch_tokens=1)  # one item a run

    async def leave():
        staying = asyncio.create_task(queue.ask([SINE] * 5))
        leaving = asyncio.create_task(queue.ask([SQUARE] * 5))
        asyncio.get_running_loop().call_soon(leaving.cancel)
        return await staying

    assert [each["label"] for each in asyncio.run(leave())] == ["sine"] * 5
    assert len(queue.runs) == 5


def test_a_run_that_fails_fails_only_the_request_at_fault(series_bundle):
    queue = Queue(series_bundle)
    broken = queue.plan([SINE])
    broken.rows.inputs["values"] = broken.rows.inputs["values"].repeat(2, axis=2)
    good, bad = queue.together(queue.ask([SINE]), queue.finish(broken))
    assert good[0]["label"] == "sine"
    assert isinstance(bad, Exception)
