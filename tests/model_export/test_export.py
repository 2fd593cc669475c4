import shutil

import pytest
import torch
from torch import nn

from seqserve.model_export.export.bundle import export_bundle, load_network
from seqserve.model_export.export.calibration import plan_int8, record_ranges
from seqserve.model_export.export.verify import ExportError
from seqserve.routes.classify.holdout import LabelledHoldout
from seqserve.routes.task import open_task
from seqserve.runtime.bundle import open_bundle, versions
from tests import tiny


def test_export_adds_a_version_and_says_what_it_checked(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    tiny.command("export", model)
    tiny.command("export", model, "--data", text_bundle.with_suffix(".csv"))
    probed, checked = (open_bundle(model, version).manifest for version in "23")
    assert (probed.checked_on, checked.checked_on) == ("probes", "data")
    assert checked.graphs[1].scores["items"] == len(tiny.reviews())
    assert "AttentionBlockV1" in checked.graphs[1].operators


def test_a_graph_that_differs_from_its_network_is_never_published(text_bundle, tmp_path):
    bundle = open_bundle(text_bundle)
    network = load_network(bundle)
    network.head.register_forward_hook(lambda layer, inputs, logits: logits + 1)
    with pytest.raises(ExportError, match="differs from torch"):
        export_bundle(network, open_task(bundle), tmp_path / "model")
    assert not versions(tmp_path / "model")


@pytest.mark.parametrize(("int8", "harmed"), [(0.95, False), (0.949, False), (0.93, True)])
def test_int8_gives_way_only_to_a_measurable_fall(int8, harmed):
    holdout = LabelledHoldout(["text"] * 1000, ["label"] * 1000)
    scores = ({"accuracy": each, "macro_f1": each} for each in (0.95, int8))
    assert bool(holdout.harm(*scores)) == harmed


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
