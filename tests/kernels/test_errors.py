"""Whatever is wrong with a graph or its inputs gives an error, never a crash."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from seqserve.core.errors import InputError
from seqserve.model_export.blocks import EncoderConfig
from seqserve.runtime import kernels
from tests.kernels.running import WholeEncoder, batch, build, load

REFUSALS = Fail, InvalidArgument, RuntimeException


def encoder(precision="int8", masked=True, **changes):
    """A graph with most kinds of input, and inputs that fit it."""
    settings = {"width": 24, "heads": 2, "ff_width": 40, "positions": "relative"}
    model = WholeEncoder(EncoderConfig(**settings | changes, channel_attention=True))
    inputs = batch([20, 20, 3], 24) | {
        "key_mask": np.ones((3, 20), bool),
        "groups": np.array([0, 0, 1], np.int32),
        "queries": np.zeros((3, 2), np.int32),
    }
    if not masked:
        del inputs["key_mask"]
    return build(model.emit, inputs, precision), inputs


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("lengths", np.array([20, -1, 3], np.int32), r"lengths\[1\] is -1"),
        ("lengths", np.array([20, 20, 21], np.int32), r"is 21, but must be from 0 to 20"),
        ("lengths", np.array([20, 20], np.int32), r"lengths has shape \[2\]"),
        ("x", np.zeros((3, 20, 25), np.float32), r"must have shape \[any, any, 24\]"),
        ("key_mask", np.ones((3, 19), bool), "key_mask has shape"),
        ("groups", np.zeros(4, np.int32), "groups has shape"),
        ("queries", np.full((3, 2), 20, np.int32), "queries holds 20"),
        ("queries", np.full((3, 2), -1, np.int32), "queries holds -1"),
    ],
)
def test_a_wrong_input_is_named(name, value, message):
    # With a mask, a standard operator reads the queries first, and refuses them in its own words.
    graph, inputs = encoder(masked=name != "queries")
    with pytest.raises(InvalidArgument, match=message):
        load(graph)(inputs | {name: value})


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_misshapen_weight_is_refused(precision):
    graph, inputs = encoder(precision, layers=1)
    for name, array in list(graph.constants.items()):
        for wrong in (array[:-1], array[..., :-1], array[None]):
            graph.constants[name] = wrong
            with pytest.raises(REFUSALS):
                load(graph)(inputs)
        graph.constants[name] = array


def test_no_size_in_an_attribute_crashes():
    graph, inputs = encoder(layers=1, positions="rotary", windows=(6,))
    inputs["queries"] = np.tile(np.arange(20, dtype=np.int32), (3, 1))
    sizes = [each for node in graph.nodes for each in node.attribute if each.type == each.INT]
    refused = 0
    for attribute in sizes:
        own = attribute.i
        for attribute.i in (-1, 0, own + 1, 2**28, 2**62):
            refused += 1
            with suppress(*REFUSALS):
                assert np.isfinite(load(graph)(inputs)).all()
                refused -= 1
        attribute.i = own
    assert refused >= 2 * len(sizes)


def test_more_tokens_than_positions_are_refused():
    model = WholeEncoder(EncoderConfig(max_tokens=8))
    stem, inputs = model.encoder.layers[0].attention.out, batch([9], 64)

    def emit(graph, x, lengths):
        return model.emit(graph, graph.linear(stem, x, lengths), lengths)

    with pytest.raises(InvalidArgument, match="9 tokens, but there are only 8 positions"):
        load(build(emit, inputs))(inputs)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_empty_hidden_and_poisoned_rows_leave_their_neighbours_alone(precision, each_isa):
    model = WholeEncoder(EncoderConfig(positions="rotary"))
    inputs = batch([30, 0, 30, 30, 13], 64) | {"key_mask": np.ones((5, 30), bool)}
    inputs["key_mask"][2] = False
    graph = build(model.emit, inputs, precision)
    poisoned = inputs | {"x": inputs["x"].copy()}
    poisoned["x"][3, :3] = [[np.nan], [np.inf], [3e38]]
    poisoned["x"][4, 13:] = np.nan  # padding is never read
    for isa in each_isa():
        run = load(graph)
        clean, others = run(inputs), [0, 1, 2, 4]
        assert np.isfinite(clean).all(), isa
        assert np.array_equal(run(poisoned)[others], clean[others]), isa
        assert run({name: array[:0] for name, array in inputs.items()}).shape == (0, 30, 64)


def test_overlapping_runs_share_nothing():
    model = WholeEncoder(EncoderConfig(positions="rotary", rotary_base=777))
    batches = [batch([length, 9], 64) for length in range(20, 500, 30)]
    run = load(build(model.emit, batches[0], "int8"), threads=2)
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(run, batches))
    assert all(map(np.array_equal, together, map(run, batches)))


def test_an_unsupported_instruction_set_is_refused(monkeypatch):
    missing = "avx2" if "neon" in kernels.supported_isas() else "neon"
    monkeypatch.setenv("SEQSERVE_ISA", missing)
    with pytest.raises(InputError, match="choose one of: portable"):
        kernels.active_isa()
    with pytest.raises((InputError, *REFUSALS), match="not supported on this CPU"):
        load(encoder()[0])


def test_the_fastest_set_is_the_default(monkeypatch):
    monkeypatch.delenv("SEQSERVE_ISA", raising=False)
    assert kernels.active_isa() == kernels.supported_isas()[-1]
    monkeypatch.setenv("SEQSERVE_ISA", " Portable ")
    assert kernels.active_isa() == "portable"
