"""TimeGPT's API, through a real server."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.deploy.programs import run


def test_the_unchanged_client_gets_the_numbers_of_our_own_routes(keyed_server):
    if not (python := os.environ.get("SEQSERVE_NIXTLA_PYTHON")):
        pytest.skip("needs the nixtla client: set SEQSERVE_NIXTLA_PYTHON to a Python that has it")
    script = Path(__file__).with_name("timegpt_client.py")
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    passed = run(python, "-I", script, keyed_server.url, keyed_server.key, env=environment)
    assert len(passed.split()) == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": [2]}, "add up to 2"),
        ({"sizes": [3, 0]}, "sizes[1]"),
        ({"y": [1, "2", 3]}, "y[1]"),
        ({"y": [None] * 3}, "has no value"),
        ({"X": [[1, 2]]}, "has 2 values"),
        ({"X": [["a", "b", "c"]]}, "takes numbers"),
        ({"X": [[1, 2, 3]], "X_future": [[]]}, "has 0 values"),
        ({"X": [[1, 2, 3]], "X_future": [[1]]}, "known for 1 step(s)"),
        ({"X_future": [[1, 2]]}, "more covariates"),
        ({"start_datetime": ["soon"]}, "ISO 8601"),
        ({"start_datetime": ["9999-12-30"]}, "year 9999"),
    ],
)
def test_a_bad_series_is_named(keyed_server, changes, message):
    series = {"y": [1, 2, 3], "sizes": [3]} | changes
    body = {"series": series, "h": 2, "freq": "D", "model": "chronos2"}
    reply = keyed_server.client.post("/v2/forecast", json=body)
    assert reply.status_code == 422
    assert message in reply.json()["detail"]


def post(server, path, y, sizes=None, **fields):
    series = {"y": list(y), "sizes": sizes or [len(y)]} | fields.pop("series", {})
    return server.client.post(f"/v2/{path}", json={"series": series, "freq": "D"} | fields)


def test_in_sample_values_follow_the_series_whatever_h_and_the_batch_are(keyed_server):
    y = (100 + 5.0 * np.arange(60)).tolist()
    alone = post(keyed_server, "cross_validation", y, h=59, full_history=True).json()
    assert alone["idxs"] == list(range(12, 60))
    np.testing.assert_allclose(alone["mean"], y[12:], rtol=0.1)
    both = post(keyed_server, "cross_validation", y + y[:5], [60, 5], h=4, full_history=True).json()
    assert both["sizes"] == [48, 3]
    assert both["mean"][:48] == alone["mean"]


def test_a_costly_call_is_refused_from_its_counts(keyed_server):
    reply = post(keyed_server, "cross_validation", [1] * 77_001, h=1, n_windows=77_000)
    assert reply.status_code == 413
    assert "The 77,000 windows" in reply.json()["detail"]


def test_a_reply_of_several_slices_is_whole(keyed_server):
    reply = post(
        keyed_server, "forecast", [1, 2] * 6000, [2] * 6000, h=6, level=[80], model="sales"
    )
    lines = reply.json()["mean"], *reply.json()["intervals"].values()
    assert [len(line) for line in lines] == [36_000] * 3
