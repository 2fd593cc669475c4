"""Classifiers of a chosen size with random weights, for overload and faults, and their requests."""

import json
from pathlib import Path

import numpy as np
import torch

from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.series import SeriesContract, SeriesInput
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.bundle import export_bundle
from seqserve.model_export.models.series import SeriesClassifier, SeriesConfig

LABELS = ("sine", "square")
STEPS = 64
SMALL = EncoderConfig(width=64, heads=4, ff_width=256, layers=2)
COMPUTE_BOUND = EncoderConfig(width=512, heads=8, ff_width=2048, layers=8)


def body(items: int) -> bytes:
    """Noisy sines, with four decimals."""
    rng = np.random.default_rng(items)
    waves = np.sin(np.arange(STEPS) * np.pi / 8 + rng.uniform(0, 2 * np.pi, (items, 1)))
    noisy = waves + rng.normal(0, 0.2, waves.shape)
    return json.dumps({"sequences": noisy.round(4).tolist()}).encode()


def export(models: Path, encoder: EncoderConfig = SMALL) -> None:
    """Writes `models/waves/1`."""
    torch.manual_seed(0)
    config = SeriesConfig(
        channels=1, classes=len(LABELS), stem="step", pooling="mean", encoder=encoder
    )
    contract = SeriesContract(
        **dict.fromkeys(("std", "amplitude"), (1.0,)),
        **dict.fromkeys(("min_steps", "max_steps", "step_limit"), STEPS),
        mean=(0.0,),
        labels=LABELS,
        channels=("value",),
        token_steps=1,
    )
    network = SeriesClassifier(config).eval()
    export_bundle(network, SeriesInput(contract, CLASSIFY), models / "waves")
