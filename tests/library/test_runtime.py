"""What no entry point shows: plans, publishing, sessions without kernels, and the items' parser."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seqserve
from seqserve import InputError
from seqserve.io.sequences import parse_series
from seqserve.kinds import KINDS
from seqserve.runtime.bundle import FORMAT_VERSION, open_bundle, publish, stage_bundle, versions
from seqserve.runtime.plan import Plan, Rows, blocks, collate, complete
from seqserve.runtime.session import Session
from tests.released.test_bundles import HERE, check, each_stored


def rows(count, width, first=0):
    values = np.arange(first, first + count, dtype=float)[:, None] * np.ones(width)
    return Rows({"x": values, "lengths": np.full(count, width)}, count, width)


def plan_of(*each):
    def runs():
        outputs = []
        for block in each:
            outputs += (yield block)["first"].tolist()
        return outputs

    return Plan(runs(), sum(block.tokens for block in each))


def first_values(inputs):
    return {"first": inputs["x"][:, 0]}


def test_collate_pads_on_the_right():
    inputs = collate([rows(2, 1, first=1), rows(1, 3, first=5)])
    assert inputs["x"].tolist() == [[1, 0, 0], [2, 0, 0], [5, 5, 5]]
    assert inputs["lengths"].tolist() == [1, 1, 3]


def test_a_run_keeps_to_its_budget_and_drops_no_row():
    sizes = []

    def run(inputs):
        sizes.append(len(inputs["x"]))
        return first_values(inputs)

    assert complete(run, plan_of(rows(7, 4), rows(1, 50, first=7)), 12) == list(range(8))
    assert sizes == [3, 3, 1, 1]


def test_blocks_count_padding():
    found = [(each.tolist(), width) for each, width in blocks(np.array([50, 2, 3, 3, 9]), 36)]
    assert found == [([0], 50), ([1, 2, 3, 4], 9)]


def test_writers_at_once_each_get_a_version(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    manifest = open_bundle(model).manifest

    def write(_):
        with stage_bundle(model) as folder:
            return publish(folder, manifest).version

    with ThreadPoolExecutor(8) as threads:
        assert sorted(map(int, threads.map(write, range(16)))) == list(range(2, 18))


def test_a_failed_write_leaves_nothing(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    with pytest.raises(ZeroDivisionError), stage_bundle(model) as folder:
        (folder / "half").write_text(str(1 / 0))
    assert [path.name for path in model.iterdir()] == versions(model) == ["1"]


def test_each_task_is_stored_in_the_current_format():
    folders = (HERE / f"format-{FORMAT_VERSION}").iterdir()
    assert {open_bundle(folder).manifest.kind for folder in folders} == set(KINDS)


@each_stored
def test_a_stored_bundle_answers_without_the_kernels(folder):
    bundle = open_bundle(folder)
    for graph in bundle.manifest.graphs:
        if graph.device == "cpu":
            session = Session(bundle.folder / graph.file, graph.precision, use_kernels=False)
            check(seqserve.Model(bundle, session), folder)


KEYS = st.sampled_from(["values", "id", "timestamps", "future", "a"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(JSON | st.fixed_dictionaries({"values": JSON}))
def test_any_json_is_parsed_or_refused(item):
    try:
        series = parse_series(item)
    except InputError:
        return
    assert series.values.ndim == 2
    assert len(series.values) > 0
    assert not np.isinf(series.values).any()
