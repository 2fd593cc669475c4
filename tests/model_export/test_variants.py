"""Each variant against its definition, and its graphs against torch."""

import numpy as np
import pytest
import torch

from seqserve import InputError
from seqserve.model_export import train_classifier
from seqserve.model_export.blocks import Attention, EncoderConfig, Layout, pool
from seqserve.model_export.export.verify import Reference
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.model_export.models.encoder import Encoder
from seqserve.model_export.models.series import SpectrogramStem
from seqserve.model_export.models.variants import make_attention
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import Session

SIZES = {"width": 24, "heads": 3, "ff_width": 40, "layers": 2, "max_tokens": 140, "dropout": 0}
LENGTHS = (131, 1, 64, 9, 17, 100, 2, 33, 8)
NEIGHBOURS = [[1, 4], [], [0, 0, 2, 3], [4], [0]]
VARIANTS = {
    "merges": {"layers": 3, "windows": [4], "merges": [1, 3, 2]},
    "longformer": {"windows": [6, 8], "global_tokens": 2, "positions": "rotary"},
    "bigbird": {"attention": {"kind": "bigbird", "block": 4}},
    "swin": {"attention": {"kind": "swin", "window": 7}, "positions": "relative"},
    "linformer": {"attention": {"kind": "linformer", "rank": 5}},
    "performer": {"attention": {"kind": "performer", "features": 20}},
    "reformer": {"attention": {"kind": "reformer", "buckets": 4, "chunk": 8}},
    "graph": {"attention": {"kind": "graph", "neighbours": NEIGHBOURS}},
    "conformer": {"conformer_taps": 5},
}


class Probe(torch.nn.Module):
    """An encoder read as heads do: by its mean, at one token, or with no lengths at all."""

    def __init__(self, reads, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.reads, self.encoder = reads, Encoder(EncoderConfig(**SIZES | settings))
        with torch.no_grad():
            for weights in self.parameters():
                weights += 0.1 * torch.randn_like(weights)
        self.eval()

    def forward(self, inputs):
        x, lengths = inputs["x"], inputs["lengths"]
        if self.reads == "last":
            return {"y": self.encoder(x, Layout(lengths), lengths[:, None] - 1)}
        x = self.encoder(x, Layout(lengths if self.reads == "mean" else None))
        return {"y": pool(x, lengths, "mean")}

    def emit(self, graph, inputs):
        x, lengths = inputs["x"], inputs["lengths"]
        if self.reads == "last":
            return {"y": self.encoder.emit(graph, x, Layout(lengths), lengths[:, None] - 1)}
        x = self.encoder.emit(graph, x, Layout(lengths if self.reads == "mean" else None))
        return {"y": graph.pool(x, lengths, "mean")}


def reference(network, lengths=LENGTHS):
    rng = np.random.default_rng(0)
    values = [rng.standard_normal((1, n, SIZES["width"]), np.float32) for n in lengths]
    rows = [Rows({"x": x, "lengths": np.int32([x.shape[1]])}, 1, x.shape[1]) for x in values]
    return Reference(network, rows)


def measure_mean_error(expected, run):
    """As a share of the outputs' mean size."""
    found, wanted = (
        np.concatenate([each["y"] for each in outputs])
        for outputs in (expected.run_batched(run), expected.outputs)
    )
    return np.abs(found - wanted).mean() / np.abs(wanted).mean()


def session(network, graph, folder, **options):
    graph.add_network(network.emit, {"x": np.float32([[[0]]]), "lengths": np.int32([1])})
    graph.save(path := folder / f"{type(graph).__name__}-{graph.precision}.onnx")
    return Session(path, graph.precision, **options)


@pytest.mark.parametrize("name", VARIANTS)
def test_every_graph_matches_torch(name, tmp_path):
    network = Probe("mean", **VARIANTS[name])
    expected = reference(network)

    def padded(inputs):
        return {"y": network({k: torch.tensor(v) for k, v in inputs.items()})["y"].detach().numpy()}

    assert expected.error(padded) < 1e-5
    assert expected.error(session(network, CpuGraph("fp32"), tmp_path).run) < 1e-5
    portable = Session(tmp_path / "CpuGraph-fp32.onnx", "fp32", use_kernels=False)
    assert expected.error(portable.run) < 1e-5
    assert measure_mean_error(expected, session(network, CudaGraph("fp16"), tmp_path).run) < 0.01


@pytest.mark.parametrize("name", VARIANTS)
def test_int8_gives_the_same_bits_in_any_batch(name, tmp_path):
    network = Probe("mean", **VARIANTS[name])
    expected = reference(network)
    run = session(network, CpuGraph("int8"), tmp_path, threads=2).run
    assert measure_mean_error(expected, run) < 0.08
    for together, rows in zip(expected.run_batched(run), expected.rows, strict=True):
        np.testing.assert_array_equal(together["y"], run(rows.inputs)["y"])


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(("reads", "lengths"), [("last", LENGTHS), ("unpadded", [37] * 4)])
def test_other_heads_with_post_norm(name, reads, lengths, tmp_path):
    network = Probe(reads, norm_position="post", **VARIANTS[name])
    run = session(network, CpuGraph("fp32"), tmp_path).run
    assert reference(network, lengths).error(run) < 1e-5


def one_attention(index=0, **settings):
    torch.manual_seed(0)
    return make_attention(EncoderConfig(**SIZES | settings), index).eval()


def sight(attention, tokens):
    """bool [queries, keys]: the tokens that each output depends on."""
    x = torch.randn(tokens, tokens, SIZES["width"], generator=torch.manual_seed(1))
    y = attention(x.requires_grad_(), Layout(), None)
    y.diagonal().square().sum().backward()
    return x.grad.abs().sum(2) > 0


@pytest.mark.parametrize("index", [0, 1])
def test_swin_sees_its_window(index):
    windows = (torch.arange(20) + 3 * index) // 6
    attention = one_attention(index, attention={"kind": "swin", "window": 6})
    assert torch.equal(sight(attention, 20), windows[:, None] == windows)


def test_a_graph_is_followed_and_repeated():
    edges = torch.eye(5, dtype=torch.bool)
    for node, others in enumerate(NEIGHBOURS):
        edges[node, others] = True
    expected = torch.block_diag(edges, edges, edges)[:13, :13]
    assert torch.equal(sight(one_attention(**VARIANTS["graph"]), 13), expected)


def test_bigbird_is_dense_attention_under_its_mask():
    attention = one_attention(**VARIANTS["bigbird"])
    seen = sight(attention, 80)
    blocks, own = seen[::4, ::4], torch.arange(20)
    fixed = ((own[:, None] - own).abs() <= 1) | (own == 0) | (own[:, None] == 0)
    assert blocks[fixed].all()
    drawn = (blocks & ~fixed).sum(1)
    assert drawn.max() == 2 and drawn.sum() > 20

    block, x = attention.block, torch.randn(1, 80, SIZES["width"])
    mixed = torch.nn.functional.scaled_dot_product_attention(*block.project(x), seen)
    expected = x + block.out(mixed.transpose(1, 2).flatten(2))
    torch.testing.assert_close(attention(x, Layout(), None), expected)


def test_performer_approaches_softmax_with_more_features():
    x = torch.randn(1, 30, SIZES["width"], generator=torch.manual_seed(1))
    errors = []
    for features in (8, 4096):
        attention = one_attention(attention={"kind": "performer", "features": features})
        errors.append((attention(x, Layout(), None) - attention.block(x, Layout())).abs().mean())
    assert errors[1] < errors[0] / 5


def test_reformer_brings_equal_tokens_together_from_afar():
    attention = one_attention(heads=1, attention={"kind": "reformer", "buckets": 64, "chunk": 4})
    x = torch.randn(1, 100, SIZES["width"], generator=torch.manual_seed(1))
    x[0, 95] = x[0, 3]
    attention(x.requires_grad_(), Layout(), None)[0, 95].square().sum().backward()
    seen = x.grad[0].abs().sum(1) > 0
    assert seen[3] and seen.sum() <= 8


@pytest.mark.parametrize("positions", ["relative", "rotary"])
@pytest.mark.parametrize(("window", "first"), [(1, 0), (7, 0), (8, 1), (4, 9)])
def test_banded_training_equals_the_full_mask(positions, window, first):
    network = Probe("mean", windows=[window], global_tokens=first, positions=positions)
    attention, bias = network.encoder.layers[0].attention, network.encoder.bias
    x, lengths = torch.randn(3, 61, SIZES["width"]), torch.tensor([61, 40, 3])
    banded = attention(x, Layout(lengths), bias)
    masked = Attention.forward(attention, x, Layout(lengths), bias)
    for row, length in enumerate(lengths):
        torch.testing.assert_close(banded[row, :length], masked[row, :length])


def test_a_spectrogram_token_is_one_patch():
    stem = SpectrogramStem(channels=7, width=4, frames=2, bins=3)
    x = torch.randn(1, 5, 14, requires_grad=True)
    tokens, lengths = stem(x, torch.tensor([5]))
    assert lengths.tolist() == [9]
    tokens[0, 4].sum().backward()  # the second run of frames, and the second band
    frames, columns = x.grad[0].nonzero().T
    assert set(frames.tolist()) == {2, 3} and set(columns.tolist()) == {3, 4, 5, 10, 11, 12}


SERIES = np.random.default_rng(0).normal(size=(8, 23)), ["a", "b"] * 4


def test_the_last_patch_of_a_series_may_be_short(tmp_path):
    config = {"encoder": SIZES, "model": {"stem": "patch", "patch": 4, "filters": 0}}
    bundle = train_classifier(SERIES, tmp_path / "model", config=config, epochs=1)
    assert bundle.manifest.graphs[0].error < 1e-4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention": {"kind": "nystrom"}}, "bigbird"),
        ({"attention": {"kind": "swin", "rank": 4}}, "rank"),
        ({"attention": {"kind": "performer"}, "positions": "rotary"}, "needs positions"),
        ({"attention": {"kind": "graph", "neighbours": [[1], [2]]}}, "node 1 lists 2"),
        ({"merges": [1, 1, 2]}, "3 merges were given for 2 layers"),
        ({"conformer_taps": 4}, "odd"),
        ({"attention": {"kind": "graph", "neighbours": [[0] * 257]}}, "more than 256 neighbours"),
        ({"width": 30, "heads": 4}, "width 30 must be a multiple of heads 4"),
        ({"head_width": 7, "positions": "rotary"}, "even head width"),
    ],
)
def test_a_wrong_setting_is_named(settings, message, tmp_path):
    config = {"encoder": {"layers": 2} | settings}
    with pytest.raises(InputError, match=message):
        train_classifier(SERIES, tmp_path / "model", config=config)
