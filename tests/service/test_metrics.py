import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.service.calls import SALES, SINE, SQUARE, answer


def test_a_request_moves_each_metric(server):
    expected = [
        ("requests_total", {"status": "200", "route": "classify"}, 1),
        ("requests_total", {"status": "422"}, 1),
        ("request_seconds_count", {}, 1),
        ("queue_seconds_bucket", {"le": "+Inf"}, 1),
        ("compute_seconds_count", {}, 1),
        ("batch_size_sum", {}, 3),
        ("batch_size_bucket", {"le": "2.0"}, 0),
        ("batch_size_bucket", {"le": "4.0"}, 1),
        ("queue_depth", {}, 0),
        ("predictions_total", {"label": "sine"}, 2),
        ("predictions_total", {"label": "square"}, 1),
        ("confidence_count", {}, 3),
        ("input_drift_bucket", {"le": "0.5"}, 3),
    ]

    def read():
        return [
            server.metric(f"seqserve_{n}", model="waves", **labels) for n, labels, _ in expected
        ]

    before = read()
    server.client.post("/classify", json={"model": "waves", "sequences": [SINE, SQUARE, SINE]})
    server.client.post("/classify", json={"model": "waves", "sequences": [[]]})
    assert [b - a for a, b in zip(before, read(), strict=True)] == [row[2] for row in expected]


@pytest.mark.parametrize(
    ("route", "model", "values"), [("/classify", "waves", SINE), ("/forecast", "sales", SALES)]
)
def test_shifted_inputs_show_as_drift(server, route, model, values):
    def far_items():
        near = server.metric("seqserve_input_drift_bucket", model=model, le="5.0")
        return server.metric("seqserve_input_drift_count", model=model) - near

    before = far_items()
    items = [values, [value + 1000 for value in values]]
    answer(server.client.post(route, json={"model": model, "sequences": items}))
    assert far_items() == before + 1


def test_names_are_ours_and_labels_hold_nothing_from_a_request(client):
    client.post("/classify", json={"model": "made-up", "texts": ["a"]})
    reply = client.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert "made-up" not in reply.text
    assert 'seqserve_compute_seconds_bucket{le="0.0001",model="waves"}' in reply.text
    assert all(
        each.name.startswith("seqserve_") for each in text_string_to_metric_families(reply.text)
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_promtool_finds_nothing_wrong(client):
    client.post("/classify", json={"texts": ["warm"]})
    subprocess.run(
        ["promtool", "check", "metrics"], input=client.get("/metrics").content, check=True
    )
