"""Export's routines, on networks, scores and faults that no command can be given."""

import numpy as np
import onnx
import pytest
import torch
from onnx.external_data_helper import ExternalDataInfo
from torch import nn

import seqserve
from seqserve.evaluate.metrics import LabelRows
from seqserve.evaluate.scoring import HOLDOUTS
from seqserve.kinds import KINDS, open_task
from seqserve.model_export import import_model
from seqserve.model_export.blocks import Attention, EncoderConfig, FeedForward, Layout
from seqserve.model_export.export.bundle import export_bundle, load_network
from seqserve.model_export.export.calibration import plan_int8, record_ranges, remove_dead_work
from seqserve.model_export.export.kinds import BLUEPRINTS, CLASSES, FORECASTS, VALUES
from seqserve.model_export.export.report import compute_attention_weights
from seqserve.model_export.export.sections import Chart, Line
from seqserve.model_export.export.verify import ExportError, find_int8_harm
from seqserve.model_export.pretrained import read_pretrained
from seqserve.model_export.pretrained.checkpoint import open_checkpoint
from seqserve.runtime.bundle import open_bundle, versions
from tests.checkpoints import save_text_model


def test_a_graph_that_differs_from_its_network_is_never_published(text_bundle, tmp_path):
    bundle = open_bundle(text_bundle)
    network = load_network(bundle)
    network.head.register_forward_hook(lambda layer, inputs, logits: logits + 1)
    with pytest.raises(ExportError, match="differs from torch"):
        export_bundle(network, open_task(bundle), tmp_path / "model")
    assert not versions(tmp_path / "model")


@pytest.mark.parametrize(
    ("head", "falls", "items", "said"),
    [
        (CLASSES, {"accuracy": 0, "macro_f1": 0}, 1000, None),
        (CLASSES, {"accuracy": 0.001, "macro_f1": 0.001}, 1000, None),
        (CLASSES, {"accuracy": 0.02, "macro_f1": 0.02}, 1000, "accuracy falls"),
        (CLASSES, {"accuracy": 0.02, "macro_f1": 0.1}, 50, None),  # one more mistake
        (CLASSES, {"accuracy": 0.002, "macro_f1": 0.021}, 1000, "macro_f1 falls"),
        (CLASSES, {"accuracy": 0.1, "macro_f1": 0.029, "micro_f1": 0.009}, 1000, None),
        (CLASSES, {"accuracy": 0, "macro_f1": 0, "micro_f1": 0.011}, 1000, "micro_f1 falls"),
        (VALUES, {"rmse": -0.019}, 1, None),
        (VALUES, {"rmse": -0.021}, 1, "the RMSE rises"),
        (FORECASTS, {"mase": -0.009, "mae": -0.009, "pinball": -0.009}, 1, None),
        (FORECASTS, {"mase": 0, "mae": 0, "pinball": -0.011}, 1, "PINBALL rises"),
    ],
)
def test_int8_gives_way_only_to_a_measurable_harm(head, falls, items, said):
    fp32, int8 = dict.fromkeys(falls, 1), {name: 1 - fall for name, fall in falls.items()}
    found = find_int8_harm(head, fp32, int8, LabelRows("a", *np.zeros((2, items), int)))
    assert found is None if said is None else said in found


def test_every_kind_of_model_can_be_scored_and_exported():
    assert BLUEPRINTS.keys() == KINDS.keys()
    assert HOLDOUTS.keys() == {kind.route.serves for kind in KINDS.values()}


def test_only_a_layer_with_an_outlier_channel_is_smoothed():
    torch.manual_seed(0)
    calm, wild = layers = nn.ModuleList(nn.Linear(256, 64) for _ in range(2))
    x = torch.randn(200, 256)
    with torch.no_grad(), record_ranges(layers) as ranges:
        wild.weight[:, 7] /= 100
        calm(x)
        wild(x * torch.where(torch.arange(256) == 7, 100, 1))
    plans = plan_int8(ranges)
    assert plans[calm].smoothing is None
    assert plans[wild].smoothing.argmax() == 7


@torch.no_grad()
def test_smoothing_spares_a_loud_unit_whose_one_huge_weight_sets_an_outputs_scale():
    """BERT has such units. They fire on separators alone."""
    torch.manual_seed(0)
    layer, x = nn.Linear(1024, 256), torch.randn(48, 1024)
    x[::6, 7] = 40
    layer.weight[101, 7] = 8  # the planner's sample has every fourth output
    with record_ranges(layer) as ranges:
        layer(x)
    smoothing = plan_int8(ranges)[layer].smoothing
    assert smoothing is None or smoothing[7] <= 1


def test_a_bundle_stores_each_matrix_once_and_loses_nothing(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 528}  # the second needs padding
    source = save_text_model(tmp_path / "source", "bert", **sizes)
    bundle = open_bundle(import_model(source, tmp_path / "model").folder)
    original = read_pretrained(open_checkpoint(str(source)))[0].state_dict()
    torch.testing.assert_close(load_network(bundle).state_dict(), original, rtol=0, atol=0)
    whole = (bundle.folder / "weights.safetensors").stat().st_size
    for name in ("cpu-fp32", "cuda-fp16"):
        assert (bundle.folder / f"{name}.weights").stat().st_size < 0.03 * whole
        graph = onnx.load(bundle.folder / f"{name}.onnx", load_external_data=False).graph
        places = [ExternalDataInfo(each) for each in graph.initializer if each.external_data]
        assert all(each.offset % 64 == 0 for each in places)

    (bundle.folder / "weights.safetensors").write_bytes(bytes(whole))
    with pytest.raises(seqserve.InputError, match=r"weights\.safetensors does not match"):
        seqserve.load(bundle.folder, precision="fp32")
    assert seqserve.load(bundle.folder, precision="int8").classify(["It needs only its own files"])


@torch.no_grad()
def test_dead_units_are_dropped_and_busy_ones_share_quads():
    torch.manual_seed(0)
    block = FeedForward(EncoderConfig(ff_width=640, activation="relu")).eval()
    block.up.bias -= torch.rand(640)
    for weights in (block.up.weight, block.up.bias, block.down.weight.T):
        weights[::5] *= 1e-4
    x = torch.randn(40, 64)
    with record_ranges(block) as ranges:
        expected = block(x)
    lean, ranges = remove_dead_work(block, ranges, 1e-6)
    assert (len(lean.up.weight), len(block.up.weight)) == (512, 640)
    torch.testing.assert_close(lean(x), expected)
    hidden = lean.up(lean.norm(x)).relu()
    plain = block.up(block.norm(x))[:, torch.arange(640) % 5 > 0]
    used, before = ((each > 0).view(40, -1, 4).any(2).sum() for each in (hidden, plain))
    assert used < 0.9 * before
    torch.testing.assert_close(ranges[lean.down].inputs, hidden.amax(0))


def test_attention_maps_are_the_weights_that_the_block_uses():
    torch.manual_seed(0)
    block, x = Attention(EncoderConfig(), window=4, rotary=True).eval(), torch.randn(1, 9, 64)
    mixed = torch.stack(compute_attention_weights(block, x, Layout())) @ block.project(x)[2][0]
    torch.testing.assert_close(x + block.out(mixed.transpose(0, 1).flatten(1)), block(x, Layout()))


def test_a_long_line_keeps_its_peak_and_its_gaps():
    values = np.zeros(50_000)
    values[1234], values[20_000:30_000] = 7, np.nan
    chart = Chart("", "", [line := Line(np.arange(50_000), values, "first")])
    path = chart.path(line)
    assert len(path) < 10_000 and path.count("M") == 2
    assert f" {chart.y(7):g}" in path
