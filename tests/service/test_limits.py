"""Small bodies that ask for much work, sent to a worker that may use 1 GB."""

import resource
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import msgspec
import pytest
import torch

from seqserve.forecaster.trained import TrainedTask
from seqserve.model_export.export.bundle import export_bundle
from seqserve.model_export.models.forecast.forecaster import Forecaster
from seqserve.model_export.training import starters
from tests.servers import serve
from tests.service.calls import answer, problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")

JSON = {"content-type": "application/json"}
MAX_STALL_SECONDS = 0.5  # of the event loop's own CPU time, which a busy machine does not stretch


class Counted(msgspec.Struct):
    forecasts: list[msgspec.Raw]


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    """The `seasonal` starter, untrained. It takes any number of channels."""
    torch.manual_seed(0)
    model = tmp_path_factory.mktemp("capped") / "seasonal"
    export_bundle(Forecaster(starters.NETWORK).eval(), TrainedTask(starters.CONTRACT), model)
    with serve(model, "--timeout", 3600) as server:
        server.workers()[0].rlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        yield server


def post_while_asking_for_health(server, body):
    (worker,) = server.workers()

    def loop_seconds():
        (main,) = (each for each in worker.threads() if each.id == worker.pid)
        return main.user_time + main.system_time

    content = msgspec.json.encode(body)
    with ThreadPoolExecutor(1) as thread:
        posting = thread.submit(
            server.client.post, "/forecast", content=content, headers=JSON, timeout=3600
        )
        while True:
            before = loop_seconds()
            answer(server.client.get("/health/live"))
            done, _ = wait([posting], 0.2)
            assert loop_seconds() - before < MAX_STALL_SECONDS
            if done:
                return posting.result()


@pytest.mark.parametrize(
    ("item", "items", "horizon", "said"),
    [([1, 2, 3], 20_000, 10_000, "800,000,000 numbers"), ([[1] * 4096], 600, 1, "2,457,600 chan")],
    ids=["160 KB", "5 MB"],
)
def test_too_much_work_is_refused_before_any_run(capped, item, items, horizon, said):
    runs = capped.metric("seqserve_batch_size_count")
    body = {"sequences": [item] * items, "horizon": horizon}
    assert said in problem(post_while_asking_for_health(capped, body), 413)
    assert capped.metric("seqserve_batch_size_count") == runs


@pytest.mark.parametrize(
    ("items", "channels", "horizon"), [(7, 4096, 1), (2000, 50, 24)], ids=["57 KB", "208 KB"]
)
def test_many_channels_are_answered(capped, items, channels, horizon):
    """The first body is small enough to pass for light. The second's reply is near the limit."""
    body = {"sequences": [[[1] * channels]] * items, "horizon": horizon}
    reply = post_while_asking_for_health(capped, body)
    assert reply.status_code == 200, reply.text
    assert len(msgspec.json.decode(reply.content, type=Counted).forecasts) == items
