"""What no request can reach: other machines' cores, the metrics' files, and the tensor parser."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest

from seqserve import InputError
from seqserve.io.answers import Observations
from seqserve.service.engine import metrics
from seqserve.service.engine.metrics import Counts
from seqserve.service.engine.scheduler import Cores
from seqserve.service.process.workers import share_cores
from seqserve.service.protocols.oip import DATATYPES, read_request
from seqserve.service.settings import Settings
from tests.servers import wait_until


@pytest.mark.parametrize(
    ("flags", "cores", "has_cuda", "shares"),
    [
        ({}, 1, False, (1, 1, 1)),
        ({}, 4, False, (4, 1, 4)),
        ({}, 32, False, (8, 4, 32)),
        ({"workers": 1}, 4, False, (1, 4, 4)),
        ({"threads": 2}, 4, False, (2, 2, 2)),
        ({}, 4, True, (1, 4, 4)),
        ({"device": "cpu"}, 4, True, (4, 1, 4)),
    ],
)
def test_workers_and_threads_follow_the_cores(flags, cores, has_cuda, shares):
    settings = share_cores(Settings(models=Path(), **flags), cores, has_cuda)
    assert (settings.workers, settings.threads, settings.lone_threads) == shares


def test_workers_see_each_other_work(tmp_path):
    first, second = (Cores(tmp_path / "busy", worker, 2) for worker in range(2))
    assert second.are_idle()
    first.occupy(3600)
    assert not second.are_idle()
    first.release()
    assert second.are_idle()
    first.occupy(0.001)  # and dies
    wait_until(second.are_idle)


def test_classes_past_a_hundred_share_one_series():
    for number in range(300):
        metrics.count_answers("many", "1", Observations({f"class {number}": 1}))
    scraped = generate_latest(metrics.Scrape({})).decode()
    lines = [line for line in scraped.splitlines() if 'model="many"' in line]
    assert sum("predictions" in line for line in lines) == 101
    assert 'seqserve_predictions_total{label="(other)",model="many"} 200.0' in lines


def test_counts_add_up_over_blocks_and_over_a_reused_process_id(tmp_path):
    for counts in (Counts(tmp_path), Counts(tmp_path)):
        for number in range(20):
            counts.add_series(("wide", f"line\n{number}"), 1000)[-1] += number
        counts.add_series(("level",), 1)[0] = 1
    totals = counts.totals()
    assert [totals["wide", f"line\n{n}"].sum() for n in range(20)] == list(range(0, 40, 2))
    assert totals["level",] == [2]
    counts.clear(os.getpid(), ["level"])
    assert (counts.totals()["level",], counts.totals()["wide", "line\n1"][-1]) == ([0], 2)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    datatype=st.sampled_from(list(DATATYPES)),
    shape=st.lists(st.integers(0, 3), max_size=3),
    data=st.binary(max_size=16) | st.just(b"\1\0\0\0a"),
    error=st.sampled_from([0, 0, 0, -1, 1, 2**70]),
)
def test_any_binary_tensor_is_read_or_refused(datatype, shape, data, error):
    described = {"name": "x", "datatype": datatype, "shape": shape}
    head = json.dumps(
        {"inputs": [described | {"parameters": {"binary_data_size": len(data) + error}}]}
    )
    try:
        _, inputs = read_request(head.encode() + data, b"%d" % len(head))
    except InputError:
        return
    assert (list(inputs["x"].shape), error) == (shape, 0)
