"""A model that takes many seconds over a large request, beside a fast one."""

import json
import math
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from load_tests.serving.fixed_rate import Load
from tests.servers import serve, wait_until
from tests.service.calls import SINE, answer, connect, problem, raw_post
from tests.service.untrained import export_slow_classifier

SMALL = {"model": "slow", "sequences": [SINE]}
LONG_JOB = {"model": "slow", "sequences": [[1, 0] * 32] * 10_000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, series_bundle):
    folder = tmp_path_factory.mktemp("busy")
    export_slow_classifier(folder / "slow")
    shutil.copytree(series_bundle, folder / "fast")
    return folder


@pytest.fixture(scope="module")
def busy(folder):
    flags = ["--max-queue", 8, "--timeout", 3600, "--max-body-bytes", 3_000_000]
    with serve(folder, *flags) as server:
        yield server


def test_a_lone_request_to_a_large_model_takes_the_idle_cores(busy, folder):
    def seconds_by_thread():
        return {each.id: each.user_time for worker in workers for each in worker.threads()}

    body = SMALL | {"sequences": [SINE] * 100}
    with serve(folder / "slow", "--workers", 2, "--lone-threads", 2) as server:
        workers = server.workers()
        before = seconds_by_thread()
        reply = answer(server.client.post("/classify", json=body))
        spent = sorted(time - before.get(id, 0) for id, time in seconds_by_thread().items())
    assert spent[-2] > spent[-1] / 4
    assert reply == answer(busy.client.post("/classify", json=body))


def depth(server):
    return server.metric("seqserve_queue_depth", model="slow")


def items_run(server):
    return server.metric("seqserve_batch_size_sum", model="slow")


@contextmanager
def waiting(server, body, count=1):
    """Clients that send `body` and leave at the end of the block."""
    with ExitStack() as lines:
        for _ in range(count):
            lines.enter_context(connect(server)).sendall(raw_post(body))
        wait_until(lambda: depth(server) == count, "the requests to queue")
        yield
    wait_until(lambda: depth(server) == 0, "the queue to empty")


def test_other_requests_pass_a_long_one_whose_work_is_dropped_when_its_client_leaves(busy):
    before = items_run(busy)
    with waiting(busy, LONG_JOB):
        for body in (SMALL, SMALL | {"model": "fast"}, SMALL | {"sequences": [SINE] * 20}):
            answer(busy.client.post("/classify", json=body))
        assert depth(busy) == 1
    assert items_run(busy) - before < 10_000
    wait_until(lambda: busy.metric("seqserve_requests_total", model="slow", status="499"))


def test_a_passed_deadline_drops_the_work(busy):
    before = items_run(busy)
    reply = busy.client.post("/classify", json=LONG_JOB, headers={"x-request-timeout": "0.3"})
    assert "deadline of 0.3 s" in problem(reply, 504)
    assert depth(busy) == 0
    assert items_run(busy) - before < 10_000


def test_a_full_queue_gives_429_for_that_model_alone(busy):
    with waiting(busy, {"model": "slow", "sequences": [[1, 0] * 32] * 2000}, 8):
        reply = busy.client.post("/classify", json=SMALL)
        assert "queue is full" in problem(reply, 429)
        assert reply.headers["retry-after"] == "1"
        answer(busy.client.post("/classify", json=SMALL | {"model": "fast"}))
    answer(busy.client.post("/classify", json=SMALL))


def test_many_connections_get_only_200_and_429(busy):
    outcomes = Load(busy.port, json.dumps(SMALL).encode(), 300).run(math.inf, 0.5, patience=600)
    assert outcomes.counts.keys() == {200, 429}
    assert depth(busy) == 0


def test_large_bodies_in_memory_are_bounded(busy):
    unfinished = raw_post({"texts": ["a" * 2_900_000]})[:-10]
    large = {"model": "fast", "sequences": [SINE] * 1500}

    def is_refused():
        """It may overtake an unfinished body, which is then refused in its place."""
        with ExitStack() as lines:
            for _ in range(4):
                lines.enter_context(connect(busy)).sendall(unfinished)
            for _ in range(20):  # turns of the event loop, in which those are read
                busy.client.get("/health/live")
            status = busy.client.post("/classify", json=large).status_code
            answer(busy.client.post("/classify", json=SMALL))
            return status == 429

    assert any(is_refused() for _ in range(30))
    wait_until(lambda: busy.client.post("/classify", json=large).status_code == 200)
