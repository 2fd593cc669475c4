"""The queue on a real model, whose runs are recorded."""

import asyncio
from pathlib import Path

import pytest

import seqserve
from seqserve.routes.task import Options
from seqserve.service.engine.scheduler import QueueFullError, Scheduler
from seqserve.service.process.settings import Settings
from tests.service.calls import SALES, SINE, SQUARE


class Queue:
    def __init__(self, bundle, **settings):
        self.model = seqserve.load(bundle, threads=1)
        self.runs = []  # the plans of each
        self.tokens = []
        step = self.model.step

        def recording(plans):
            self.runs.append(plans)
            self.tokens.append(sum(plan.rows.tokens for plan in plans))
            step(plans)

        self.model.step = recording
        # So fast that only `batch_tokens` limits a run.
        self.scheduler = Scheduler(self.model, Settings(models=Path(), **settings), 1, 10**12)

    def plans(self, items, **options):
        return self.model.prepare(items, Options(**options))

    async def ask(self, items, **options):
        await self.scheduler.run(plans := self.plans(items, **options))
        return self.model.finish(plans)

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls, return_exceptions=True)

        return asyncio.run(gather())


def test_waiting_requests_share_a_run_and_keep_their_options(series_bundle):
    queue = Queue(series_bundle)
    loud = [1000 * value for value in SQUARE * 2]
    asked = [([SINE], 1), ([loud, SQUARE], 2), ([SINE[:20]], None)]
    answers = queue.together(*(queue.ask(items, top_k=top_k) for items, top_k in asked))
    assert [len(run) for run in queue.runs] == [4]
    assert answers == [queue.model.classify(i, top_k=k)["predictions"] for i, k in asked]


@pytest.mark.parametrize("bundle", ["forecaster_bundle", "chronos_bundle", "chronos2_bundle"])
def test_horizons_and_quantiles_travel_with_their_items(request, bundle):
    queue = Queue(request.getfixturevalue(bundle))
    pairs = ((2, 0.2), (30, 0.9), (3, 0.35), (7, 0.5))
    asked = [{"horizon": horizon, "quantiles": (level,)} for horizon, level in pairs]
    answers = queue.together(*(queue.ask([SALES], **options) for options in asked))
    assert max(map(len, queue.runs)) > 1
    assert answers == [queue.model.forecast([SALES], **options)["forecasts"] for options in asked]


def test_10000_items_are_split_and_smaller_requests_get_through(series_bundle):
    queue = Queue(series_bundle, batch_tokens=256)
    huge, medium, small = (queue.plans([SINE[:16]] * count) for count in (10_000, 160, 1))
    queue.together(*map(queue.scheduler.run, (huge, medium, small)))
    assert max(queue.tokens) <= 256
    assert sum(queue.tokens) == 10_161 * small[0].cost

    def last_run(plans):
        return next(place for place, run in enumerate(queue.runs) if plans[-1] in run)

    assert last_run(small) < 3
    assert last_run(medium) < 30 < last_run(huge)


def test_a_full_queue_refuses_and_then_recovers(series_bundle):
    queue = Queue(series_bundle, max_queue=3)
    results = queue.together(*(queue.ask([SINE]) for _ in range(5)))
    assert [type(each) for each in results] == [list] * 3 + [QueueFullError] * 2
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
    broken = queue.plans([SINE])
    broken[0].rows.inputs["values"] = broken[0].rows.inputs["values"].repeat(2, axis=2)
    good, bad = queue.together(queue.ask([SINE]), queue.scheduler.run(broken))
    assert good[0]["label"] == "sine"
    assert isinstance(bad, Exception)
