"""Whole encoders on every instruction set: against torch, their bodies, and themselves."""

import numpy as np
import pytest
import torch

from seqserve.model_export.blocks import EncoderConfig, Layout
from seqserve.model_export.models.text import DebertaConfig, DebertaEncoder
from tests.kernels.running import WholeEncoder, batch, build, error, load, real

ODD = {"width": 30, "heads": 3, "ff_width": 47}
T5 = {"norm": "rms", "bias": False, "activation": "relu", "score_scale": 1.0, "head_width": 24}
CASES = {
    "small": ({}, [64, 1, 17, 33]),
    "odd": (ODD | {"head_width": 7, "activation": "silu"}, [5, 131, 2]),
    "post-norm": (ODD | {"norm_position": "post", "positions": "learned"}, [20, 7]),
    "relative": (T5 | {"positions": "relative", "relative_distance": 20}, [90, 3, 41]),
    "rotary": ({"positions": "rotary", "activation": "gelu_tanh"}, [70, 12]),
    "window": (ODD | {"positions": "rotary", "windows": (8, 33)}, [600, 9, 257]),
    "global": (ODD | {"windows": (16, 0), "global_tokens": 3}, [200, 2, 70]),
    "long": (ODD | {"positions": "none", "layers": 1}, [1100, 300]),
    "wide": ({"width": 384, "heads": 6, "ff_width": 800, "layers": 1}, [55, 5, 1, 100, 31]),
}
TOLERANCES = {"fp32": 2e-5, "int8": 0.04}


def check(model, inputs, precision, each_isa, keep):
    """`keep` picks the outputs that mean something."""
    expected = keep(model.expected(inputs))
    graph = build(model.emit, inputs, precision)
    portable = keep(load(graph, kernels=False)(inputs))
    assert error(portable, expected) < TOLERANCES[precision]
    for isa in each_isa():
        y = load(graph)(inputs)
        assert np.isfinite(y).all(), isa
        assert error(keep(y), expected) < TOLERANCES[precision], isa
        assert error(keep(y), portable) < TOLERANCES[precision], isa


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_torch_and_the_portable_graph(case, precision, each_isa):
    settings, lengths = CASES[case]
    model = WholeEncoder(EncoderConfig(**settings))
    inputs = batch(lengths, model.encoder.config.width)
    check(model, inputs, precision, each_isa, lambda y: real(y, lengths))


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(case, precision, each_isa):
    settings, lengths = CASES[case]
    model = WholeEncoder(EncoderConfig(**settings))
    inputs = batch(lengths, model.encoder.config.width, max(lengths) + 3)
    inputs["x"][0] *= 1000
    graph = build(model.emit, inputs, precision)
    for isa in each_isa():
        run = load(graph)
        together = run(inputs)
        assert np.array_equal(load(graph, threads=2)(inputs), together), isa
        for row, length in enumerate(lengths):
            own = {"x": inputs["x"][[row], :length], "lengths": inputs["lengths"][[row]]}
            assert np.array_equal(run(own)[0], together[row, :length]), isa


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("picks", [1, 3, 20])
@pytest.mark.parametrize("case", ["post-norm", "relative", "rotary", "global", "wide"])
def test_the_last_layer_computes_chosen_tokens(case, picks, precision, each_isa):
    settings, lengths = CASES[case]
    model = WholeEncoder(EncoderConfig(**settings))
    inputs = batch(lengths, model.encoder.config.width)
    random = np.random.default_rng(0)
    inputs["queries"] = np.array([random.integers(n, size=picks) for n in lengths], np.int32)
    check(model, inputs, precision, each_isa, lambda y: y)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_channels_attend_within_their_group_around_holes(precision, each_isa):
    model = WholeEncoder(EncoderConfig(**T5, positions="rotary", channel_attention=True))
    lengths = [9, 9, 9, 40, 21, 21, 5]
    inputs = batch(lengths, 64) | {"groups": np.array([0, 0, 0, 1, 2, 2, 3], np.int32)}
    mask = inputs["key_mask"] = np.random.default_rng(0).random((7, 40)) > 0.3
    mask[:, 0] = True
    seen = real(mask, lengths)
    check(model, inputs, precision, each_isa, lambda y: real(y, lengths)[seen])


@pytest.mark.parametrize("precision", TOLERANCES)
def test_disentangled_attention_has_the_same_bits_in_any_batch(precision, each_isa):
    torch.manual_seed(0)
    config = EncoderConfig(**ODD, head_width=7, norm_position="post", max_tokens=150)
    terms = dict.fromkeys(
        ["distance_keys", "distance_queries", "shared_layers", "distance_norm"], True
    )
    deberta = DebertaConfig(**terms, farthest=100, buckets=16, taps=0, convolution_activation=None)
    encoder, lengths = (
        DebertaEncoder(config, deberta).eval().requires_grad_(False),
        [150, 1, 17, 65],
    )
    inputs = batch(lengths, config.width, 150)
    expected = encoder(torch.tensor(inputs["x"]), Layout(torch.tensor(lengths))).numpy()
    graph = build(lambda g, x, lengths: encoder.emit(g, x, Layout(lengths)), inputs, precision)
    portable = real(load(graph, kernels=False)(inputs), lengths)
    assert error(portable, real(expected, lengths)) < TOLERANCES[precision]
    for isa in each_isa():
        together = (run := load(graph))(inputs)
        assert error(real(together, lengths), portable) < TOLERANCES[precision], isa
        assert np.array_equal(load(graph, threads=2)(inputs), together), isa
        for row, length in enumerate(lengths):
            own = {"x": inputs["x"][[row], :length], "lengths": inputs["lengths"][[row]]}
            assert np.array_equal(run(own)[0], together[row, :length]), isa
