"""Requests that arrive in one turn of the event loop, through the whole application."""

import asyncio
import math

import httpx
import pandas as pd
import pytest

from seqserve.service.engine import scheduler
from seqserve.service.engine.loaded import Coalescer
from seqserve.service.http.app import Service
from seqserve.service.settings import HttpSettings
from tests.service.calls import SALES, SINE, SQUARE, answer, problem


@pytest.fixture(scope="module")
def service(models):
    return Service(HttpSettings(models=models, threads=1, warm_models=0))


@pytest.fixture
def post_all(service, monkeypatch):
    """Posts the bodies at once. Gives the replies, those to each alone, and the sizes of parses."""
    monkeypatch.setattr(scheduler, "QUICK_SECONDS", math.inf)

    async def run(route, bodies, headers):
        transport = httpx.ASGITransport(service)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:

            def post(body):
                return client.post(route, json=body, headers=headers)

            alone = [await post(body) for body in bodies]
            # A shared run of the graph shows that there is a crowd. `/anomalies` runs none.
            crowded = route.replace("/anomalies", "/forecast")
            pair = (client.post(crowded, json=bodies[0], headers=headers) for _ in range(2))
            await asyncio.gather(*pair)
            loaded = await service.registry.load_named(route[1:], None, bodies[0]["model"], "1")
            sizes, plan = [], loaded.model.plan

            def counting(route, inputs, options):
                sizes.append(inputs.roster.count)
                return plan(route, inputs, options)

            monkeypatch.setattr(loaded.model, "plan", counting)
            return await asyncio.gather(*map(post, bodies)), alone, sizes

    return lambda route, bodies, headers=None: asyncio.run(run(route, bodies, headers))


def dated(start, steps, **more):
    times = pd.date_range(start, periods=steps, freq="MS").strftime("%Y-%m-%d").tolist()
    return {"values": SALES[:steps], "timestamps": times, **more}


@pytest.mark.parametrize("route", ["/forecast", "/anomalies"])
def test_each_request_gets_the_reply_that_it_gets_alone(post_all, route):
    lists = [
        [dated("2020-01", 30, id="a")],
        [dated("2021-05", 14), SALES[:20]],
        [{"id": 7, "values": [1e6, None, 3e6]}],
        [dated("2020-01", 48, id="a")],
    ]
    replies, alone, sizes = post_all(route, [{"model": "sales", "sequences": s} for s in lists])
    assert list(map(answer, replies)) == list(map(answer, alone))
    assert sizes == [5]


def test_only_requests_with_the_same_options_are_joined(post_all):
    bodies = [{"model": "sales", "sequences": [SALES[n:]], "horizon": 2 + n % 2} for n in range(5)]
    replies, alone, sizes = post_all("/forecast", bodies)
    assert list(map(answer, replies)) == list(map(answer, alone))
    assert sorted(sizes) == [2, 3]


def test_a_bad_request_is_named_by_its_own_items_and_fails_alone(post_all):
    bodies = [{"model": "waves", "sequences": [each]} for each in (SINE, [None], SQUARE)]
    (first, bad, last), _, _ = post_all("/classify", bodies)
    assert problem(bad, 422).startswith("sequences[0]: every value is missing")
    assert [answer(each)["predictions"][0]["label"] for each in (first, last)] == ["sine", "square"]


def test_requests_for_a_table_are_not_joined(post_all):
    bodies = [{"model": "waves", "sequences": [each]} for each in (SINE, SQUARE)]
    replies, alone, sizes = post_all("/classify", bodies, {"accept": "text/csv"})
    assert [each.text for each in replies] == [each.text for each in alone]
    assert sizes == [1, 1]


def test_the_others_go_on_alone_when_the_first_is_cancelled():
    async def run():
        coalescer, started = Coalescer(), asyncio.Event()

        async def never(items, requests):
            started.set()
            await asyncio.Event().wait()

        first, second = (asyncio.create_task(coalescer.answer("", [n], 1, never)) for n in (1, 2))
        await started.wait()
        first.cancel()
        assert await second is None

    asyncio.run(run())
