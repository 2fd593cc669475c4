"""Models with random weights, for tests of cost, which would wait too long for a training."""

import torch

from load_tests.serving import subjects
from seqserve.forecaster.trained import TrainedTask
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.bundle import export_bundle
from seqserve.model_export.models.forecaster import Forecaster
from seqserve.model_export.training import starters


def export_slow_classifier(out):
    """Takes many seconds over 10,000 sequences of 64 steps."""
    subjects.export(out.parent, EncoderConfig(width=256, heads=4, ff_width=1024, layers=4))
    (out.parent / "waves").rename(out)


def export_seasonal(out):
    """The `seasonal` starter, which takes any channels."""
    torch.manual_seed(0)
    export_bundle(Forecaster(starters.NETWORK).eval(), TrainedTask(starters.CONTRACT), out)
