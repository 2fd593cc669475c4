import json
import shutil

import onnx
import pytest
import torch
from onnx.external_data_helper import ExternalDataInfo
from torch import nn

import seqserve
from seqserve.kinds import open_task
from seqserve.model_export import import_model
from seqserve.model_export.blocks import EncoderConfig, FeedForward
from seqserve.model_export.export.bundle import export_bundle, load_network
from seqserve.model_export.export.calibration import plan_int8, record_ranges, remove_dead_work
from seqserve.model_export.export.verify import ExportError, find_int8_harm
from seqserve.model_export.pretrained import read_pretrained
from seqserve.model_export.pretrained.checkpoint import open_checkpoint
from seqserve.runtime.bundle import open_bundle, versions
from tests import tiny
from tests.checkpoints import save_text_model


def test_export_adds_a_version_and_says_what_it_checked(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    tiny.command("export", model)
    tiny.command("export", model, "--data", text_bundle.with_suffix(".csv"))
    trained, kept, checked = (open_bundle(model, version).manifest for version in "123")
    assert [each.scores for each in kept.graphs] == [each.scores for each in trained.graphs]
    assert (kept.checked_on, checked.checked_on) == ("data", "data")
    assert checked.graphs[1].scores["items"] == len(tiny.reviews())
    assert "AttentionBlockV1" in checked.graphs[1].operators


def test_export_keeps_fp32_where_data_chose_it(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    choice = {"precision": "fp32", "precision_reason": "with INT8, accuracy falls"}
    file = model / "1/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | choice))
    tiny.command("export", model)
    loaded = seqserve.load(model, device="cpu")
    assert (loaded.bundle.version, loaded.session.precision) == ("2", "fp32")
    assert loaded.bundle.manifest.precision_reason == choice["precision_reason"]


def test_a_graph_that_differs_from_its_network_is_never_published(text_bundle, tmp_path):
    bundle = open_bundle(text_bundle)
    network = load_network(bundle)
    network.head.register_forward_hook(lambda layer, inputs, logits: logits + 1)
    with pytest.raises(ExportError, match="differs from torch"):
        export_bundle(network, open_task(bundle), tmp_path / "model")
    assert not versions(tmp_path / "model")


@pytest.mark.parametrize(("int8", "harmed"), [(0.95, False), (0.949, False), (0.93, True)])
def test_int8_gives_way_only_to_a_measurable_fall(int8, harmed):
    scores = ({"accuracy": each, "macro_f1": each} for each in (0.95, int8))
    assert bool(find_int8_harm(*scores, labels=1000)) == harmed


def test_an_embedder_is_checked_against_fp32_on_data(request, tmp_path):
    stored = request.config.rootpath / "tests/released/format-2/embedder"
    model = shutil.copytree(stored, tmp_path / "model")
    tiny.reviews().to_csv(file := tmp_path / "texts.csv", index=False)
    tiny.command("export", model, "--data", file)
    bundle = seqserve.load(model).bundle
    fp32, int8 = (each.scores["cosine_to_fp32"] for each in bundle.manifest.graphs[:2])
    assert (bundle.version, fp32) == ("2", pytest.approx(1))
    assert 0.9 < int8 < fp32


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
