"""TimeGPT's API, through a real server."""

import os
from pathlib import Path

import pytest

from seqserve import InputError
from seqserve.core.panel import Columns
from seqserve.service.protocols.timegpt import trained_names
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


def test_covariates_take_a_trained_models_names_by_kind_and_role():
    columns = Columns(
        targets=("y",),
        past=("visits", "sky"),
        future=("price",),
        categorical=("sky",),
        channels=("y", "visits", "price"),
    )
    assert trained_names(columns, 3, {2}, known={0}) == ["price", "visits", "sky"]
    assert trained_names(columns, 3, {2}, known=None) == ["visits", "price", "sky"]
    with pytest.raises(InputError, match=r"\['price'\] known in advance"):
        trained_names(columns, 3, {2}, known=())
