"""The benchmark's data sets, each as a training file and a test file."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from seqserve.core.errors import InputError
from seqserve.model_export.training.starters import generate_waves

from .generated import modulated_waves, shapes, two_events

SEVEN = (
    *("GunPoint", "ItalyPowerDemand", "OSULeaf", "ECG200", "Coffee"),
    *("BasicMotions", "RacketSports"),
)
NINETEEN = (
    *("BME", "BeetleFly", "CBF", "Chinatown", "DiatomSizeReduction", "DistalPhalanxOutlineCorrect"),
    *("MiddlePhalanxTW", "Earthquakes", "FiftyWords", "WordSynonyms", "OliveOil", "Plane"),
    *("ShapeletSim", "SmoothSubspace", "Strawberry", "SyntheticControl", "TwoLeadECG", "UMD"),
    "Worms",
)
TEST_ITEMS = 1000
# A generator, and how many items it gives for training.
GENERATED: dict[str, tuple[Callable[[int, int], tuple[object, object]], int]] = {
    "waves": (generate_waves, 200),
    "modulated-waves": (modulated_waves, 300),
    "two-events": (two_events, 400),
    "few-examples": (partial(shapes, classes=3, steps=128), 9),
    "many-classes": (partial(shapes, classes=50, steps=128), 400),
    "long": (partial(shapes, classes=5, steps=3000), 60),
    "unequal-lengths": (partial(shapes, classes=5, steps=400, shortest=40), 100),
}
SETS = (*SEVEN, "JapaneseVowels", "PLAID", "CWRU", *NINETEEN, *GENERATED)
READING = {"CWRU": {"target": ("DE_time",)}}  # the drive-end sensor alone


def public_folder(kind: str, name: str) -> Path:
    folder = Path(os.environ.get("SEQSERVE_DATA", ""), kind, name).absolute()
    if not folder.is_dir():
        raise InputError(f"{folder} is missing. Set SEQSERVE_DATA to the folder of public data.")
    return folder


def files(name: str, work: Path) -> tuple[Path, Path]:
    if name in GENERATED:
        generate, count = GENERATED[name]
        train, test = work / "train.npz", work / "test.npz"
        for path, size, seed in ((train, count, 1), (test, TEST_ITEMS, 2)):
            values, labels = generate(size, seed)
            np.savez(path, X=np.asarray(values), y=np.asarray(labels))
        return train, test
    folder = public_folder("series", name)
    if name != "CWRU":
        return next(folder.glob("*_TRAIN.*")), next(folder.glob("*_TEST.*"))
    for recording in folder.glob("*.mat"):  # FAULT_LOAD.mat
        fault, load = recording.stem.split("_")
        link = work / f"load-{load}" / fault / recording.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(recording)
    return work / "load-0", work / "load-1"
