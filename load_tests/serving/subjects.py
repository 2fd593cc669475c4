"""The models under load, and their requests. Weights are random: speed does not depend on them."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

from seqserve.model_export.export.bundle import export_bundle
from seqserve.model_export.models.config import EncoderConfig
from seqserve.model_export.models.series_classifier import SeriesClassifier, SeriesConfig
from seqserve.routes.classify.series import SeriesContract, SeriesTask

from ..stock_export import Parts, write_stock
from ..timing import Job, interleave
from .peers.stock import LABELS, Reply, Setup, StockModel

STEPS = 64
SMALL = EncoderConfig(width=64, heads=4, ff_width=256, layers=2)
COMPUTE_BOUND = EncoderConfig(width=512, heads=8, ff_width=2048, layers=8)


def body(items: int) -> bytes:
    """Noisy sines, with four decimals."""
    rng = np.random.default_rng(items)
    waves = np.sin(np.arange(STEPS) * np.pi / 8 + rng.uniform(0, 2 * np.pi, (items, 1)))
    noisy = waves + rng.normal(0, 0.2, waves.shape)
    return json.dumps({"sequences": noisy.round(4).tolist()}).encode()


def export(models: Path, encoder: EncoderConfig = SMALL) -> SeriesClassifier:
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
    export_bundle(network, SeriesTask(contract), models / "waves")
    return network


def fastest_stock(network: SeriesClassifier, folder: Path) -> Setup:
    """The form of the stock INT8 graph, and the batch size, that are fastest on this machine."""
    stem = network.stem.get_submodule("project")
    assert isinstance(stem, torch.nn.Linear)
    parts = Parts(stem, network.encoder, network.head, before_stem=network.differences.emit)
    graphs = [path for name, path in write_stock(parts, folder).items() if "INT8" in name]
    setups = [Setup(str(path), piece) for path in graphs for piece in (1, 4, 8, 32)]
    request = [json.loads(body(32))["sequences"]]
    jobs: dict[str, Job] = {
        repr(setup): partial(StockModel(setup).answer, request) for setup in setups
    }
    seconds = interleave(jobs, 3)
    return min(setups, key=lambda setup: seconds[repr(setup)])


def difference(reply: Reply, setup: Setup) -> float:
    """The largest gap in a probability between a reply to `body` and the stock graph's."""
    (expected,) = StockModel(setup).answer(
        [json.loads(body(len(reply["predictions"])))["sequences"]]
    )
    pairs = zip(reply["predictions"], expected["predictions"], strict=True)
    return float(
        max(abs(a["probabilities"]["sine"] - b["probabilities"]["sine"]) for a, b in pairs)
    )
