"""The starter classifier: sine or square wave, trained on generated data."""

from pathlib import Path

import numpy as np

from seqserve.core.arrays import Floats
from seqserve.io.labelled import Example
from seqserve.runtime.bundle import Bundle

from ..series.data import SeriesData
from ..series.trainer import SeriesTrainer
from ..settings import Settings

PERIOD, STEPS, NOISE = 16, 64, 0.2
ITEMS = 1200
SETTINGS: Settings = {
    "model": {"filters": 0, "patch": 4, "stem_width": 32, "dilations": (1, 2)},
    "encoder": {},
    "training": {"epochs": 8, "refit": False},
}


def generate_waves(count: int, seed: int) -> tuple[Floats, list[str]]:
    """[count, steps] and the labels."""
    rng = np.random.default_rng(seed)
    waves = np.sin(2 * np.pi * (np.arange(STEPS) / PERIOD + rng.random((count, 1))))
    waves[1::2] = np.sign(waves[1::2])
    labels = ["square" if index % 2 else "sine" for index in range(count)]
    return (waves + rng.normal(0, NOISE, waves.shape)).round(2), labels


def make_waves(out: Path) -> Bundle:
    values, labels = generate_waves(ITEMS, seed=0)
    examples = [Example(each[:, None], label) for each, label in zip(values, labels, strict=True)]
    data = SeriesData("generated waves", examples, ("value",))
    return SeriesTrainer(data, SETTINGS).run(out)
