"""Requests that arrive in one turn of the event loop, through the whole application."""

import asyncio
from threading import Event

import httpx
import pandas as pd
import pytest

from seqserve.service.app import Service
from seqserve.service.engine import loaded, scheduler
from seqserve.service.settings import HttpSettings
from tests.servers import PATIENCE
from tests.service.calls import SALES, SINE, SQUARE, answer, problem


class Crowd:
    """Posts to one model, and notes the rows of each run."""

    def __init__(self, folder, **settings):
        self.service = Service(HttpSettings(models=folder, threads=1, **settings))
        (listing,) = self.service.gateway.registry.current.values()
        self.model = model = listing.loaded.model
        self.runs, run_graph = [], model.run_graph

        def counting(inputs):
            self.runs.append(len(next(iter(inputs.values()))))
            return run_graph(inputs)

        model.run_graph = counting
        transport = httpx.ASGITransport(self.service)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://test")

    async def post(self, route, body, headers=None):
        return await self.client.post(route, json=body, headers=headers)

    def together(self, *calls):
        async def gather():
            return await asyncio.gather(*calls, return_exceptions=True)

        self.runs.clear()
        return asyncio.run(gather())

    def compare(self, route, bodies, headers=None):
        """Posts the bodies at once, and checks that each gets the reply that it gets alone."""
        alone = [self.together(self.post(route, body, headers))[0] for body in bodies]
        replies = self.together(*(self.post(route, body, headers) for body in bodies))
        for reply, own in zip(replies, alone, strict=True):
            assert (reply.status_code, reply.text) == (own.status_code, own.text)
            assert reply.headers.get("seqserve-warnings") == own.headers.get("seqserve-warnings")
        return replies


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """Leaves only `batch_tokens` to limit a batch, however busy the machine is."""
    monkeypatch.setattr(scheduler, "RUN_SECONDS", 1000)


def dated(start, steps, **more):
    times = pd.date_range(start, periods=steps, freq="MS").strftime("%Y-%m-%d").tolist()
    return {"values": SALES[:steps], "timestamps": times, **more}


def waves(*items, **options):
    return {"sequences": list(items), **options}


@pytest.mark.parametrize("route", ["/forecast", "/anomalies"])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_each_request_gets_its_own_answers_and_errors(forecaster_bundle, route, on_error):
    lists = [
        [dated("2020-01", 30, id="a")],
        [dated("2021-05", 14), SALES[:20]],
        [SALES, {"id": "[3]", "values": [None]}, ["many"]],
        [{"id": 7, "values": [1e6, None, 3e6]}],
        [dated("2020-01", 48, id="a")],
    ]
    crowd = Crowd(forecaster_bundle)
    replies = crowd.compare(route, [waves(*each, on_error=on_error) for each in lists])
    assert [each.is_success for each in replies] == [True, True, on_error == "skip", True, True]
    assert "sequences[1] ('[3]'): " in replies[2].text
    assert sorted(crowd.runs) == ([3, 3] if route == "/forecast" else [])


@pytest.mark.parametrize("bundle", ["forecaster_bundle", "chronos_bundle", "chronos2_bundle"])
def test_only_requests_with_the_same_options_are_joined(request, bundle):
    crowd = Crowd(request.getfixturevalue(bundle))
    asked = [{"horizon": 2, "quantiles": [0.2]}, {"horizon": 3}, {"quantiles": [1e-9]}]
    replies = crowd.compare("/forecast", [waves(SALES[n:], **asked[n % 3]) for n in range(7)])
    assert [each.status_code for each in replies] == [200, 200, 422] * 2 + [200]
    assert sorted(crowd.runs) == [2, 3]


TEXTS = [["superb"], ["clumsy and slow", "fine " * 600], [""], ["warm", "dull"]]


def tensor(name, datatype, data, shape):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}]}


@pytest.mark.parametrize(
    ("route", "make_body"),
    [
        ("/classify", lambda texts: {"texts": texts, "top_k": 1}),
        ("/v1/embeddings", lambda texts: {"input": texts}),
        ("/embed", lambda texts: {"inputs": texts, "truncate": True}),
        ("/predict", lambda texts: {"inputs": [[each] for each in texts], "truncate": True}),
        ("/v2/models/{}/infer", lambda texts: tensor("texts", "BYTES", texts, [len(texts)])),
    ],
)
def test_texts_share_a_run_on_every_protocol(text_bundle, route, make_body):
    crowd = Crowd(text_bundle)
    replies = crowd.compare(route.format(text_bundle.name), list(map(make_body, TEXTS)))
    assert all(map(answer, replies))
    assert len(crowd.runs) == 1


def test_tensors_of_different_shapes_share_a_batch(chronos_bundle):
    crowd, shapes = Crowd(chronos_bundle), ([2, 24, 1], [1, 24, 2], [1, 48], [4, 12, 1])
    bodies = [tensor("sequences", "FP64", SALES, shape) for shape in shapes]
    assert all(map(answer, crowd.compare(f"/v2/models/{chronos_bundle.name}/infer", bodies)))
    assert len(crowd.runs) < len(bodies)


def test_requests_for_a_table_are_not_joined(series_bundle):
    crowd = Crowd(series_bundle)
    crowd.compare("/classify", [waves(SINE), waves(SQUARE)], {"accept": "text/csv"})
    assert crowd.runs == [1, 1]


def test_a_long_reply_leaves_its_batch(forecaster_bundle):
    crowd, levels = Crowd(forecaster_bundle), [n / 1000 for n in range(100, 900)]
    bodies = [waves(*[SALES] * count, quantiles=levels, horizon=4) for count in (1, 1, 12, 1)]
    assert all(map(answer, crowd.compare("/forecast", bodies)))
    assert sorted(crowd.runs) == [1, 2, 12]


def test_10000_items_are_split_and_smaller_requests_get_through(series_bundle):
    crowd = Crowd(series_bundle, batch_tokens=256)
    (row,) = crowd.model.task.first_rows([SINE[:16]])

    async def count_runs(count):
        while count < 10_000 and not crowd.runs:
            await asyncio.sleep(0.001)
        before = len(crowd.runs)
        answer(await crowd.post("/classify", waves(*[SINE[:16]] * count)))
        return sum(rows == 256 // row.width for rows in crowd.runs[before:])

    huge, small = crowd.together(*map(count_runs, (10_000, 1)))
    assert max(crowd.runs) * row.width <= 256
    assert sum(crowd.runs) == 10_001
    assert small <= 4 < 30 < huge


def test_a_full_queue_refuses_and_then_recovers(series_bundle):
    crowd = Crowd(series_bundle, max_queue=3)
    replies = crowd.together(*(crowd.post("/classify", waves(SINE)) for _ in range(5)))
    assert [each.status_code for each in replies] == [200] * 3 + [429] * 2
    assert crowd.together(crowd.post("/classify", waves(SINE)))[0].text == replies[0].text


@pytest.mark.parametrize("batch_tokens", [1, 8192])
def test_cancelled_work_never_runs(series_bundle, batch_tokens):
    crowd = Crowd(series_bundle, batch_tokens=batch_tokens)

    async def leave():
        leaving = asyncio.create_task(crowd.post("/classify", waves(*[SQUARE] * 5)))
        staying = asyncio.create_task(crowd.post("/classify", waves(*[SINE] * 5)))
        asyncio.get_running_loop().call_soon(leaving.cancel)
        return await staying

    (reply,) = crowd.together(leave())
    assert [each["label"] for each in answer(reply)["predictions"]] == ["sine"] * 5
    assert sum(crowd.runs) == 5


def test_a_run_that_fails_is_logged_and_fails_only_the_request_at_fault(series_bundle, caplog):
    crowd = Crowd(series_bundle)
    run_graph = crowd.model.run_graph
    crowd.model.run_graph = lambda inputs: 1 / 0 if 13 in inputs["lengths"] else run_graph(inputs)
    first, bad, last = crowd.together(
        *(crowd.post("/classify", waves(each)) for each in (SINE, SINE[:13], SQUARE))
    )
    assert [answer(each)["predictions"][0]["label"] for each in (first, last)] == ["sine", "square"]
    assert "A fault in the service" in problem(bad, 500)
    assert "A batch failed" in caplog.text


@pytest.mark.parametrize("count", [1, 101])
def test_a_request_that_is_slow_to_tokenize_holds_up_no_small_one(text_bundle, monkeypatch, count):
    """With many items held, only small requests are taken."""
    monkeypatch.setattr(loaded, "MAX_HELD_ITEMS", 100)
    crowd, stuck, free = Crowd(text_bundle), Event(), Event()
    encode = crowd.model.task.encode

    def encode_slowly(items, options):
        if "wait" in items.texts[0]:
            stuck.set()
            assert free.wait(PATIENCE)
        return encode(items, options)

    async def classify(texts):
        return await crowd.post("/classify", {"texts": texts})

    async def overtake():
        first = asyncio.create_task(classify(["wait" + " " * 5000] * count))
        assert await asyncio.to_thread(stuck.wait, PATIENCE)
        statuses = [(await classify(["warm"] * n)).status_code for n in (65, 1)]
        assert statuses == [429 if count > 100 else 200, 200]
        assert not first.done()
        free.set()
        answer(await first)
        assert len(answer(await classify(["warm"] * 65))["predictions"]) == 65

    crowd.model.task.encode = encode_slowly
    asyncio.run(overtake())
