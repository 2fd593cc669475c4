"""Further versions of a tiny model, made without training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

STORED = Path(__file__).parent / "released/format-2"
WORSE = {"labels": ["square", "sine"]}  # of `series_bundle`: always wrong
MEDIOCRE = {"step_limit": 1}  # it sees too little of a wave


def add_version(model, version, source, **contract):
    """Copies version 1 of `source` in whole, with these changes to its contract."""
    folder = shutil.copytree(source / "1", model / ".copying")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["contract"] |= contract
    (folder / "manifest.json").write_text(json.dumps(manifest))
    folder.rename(model / str(version))


def read_manifest(model, version=1):
    return json.loads((model / str(version) / "manifest.json").read_text())


def make_waves(count, seed, shapes=("sine", "square")):
    """A table like the one that `series_bundle` learned. The shape `flat` is a third class."""
    rng, labels = np.random.default_rng(seed), np.resize(shapes, count).repeat(64)
    waves = np.sin(2 * np.pi * (np.arange(64) / 16 + rng.random((count, 1)))).ravel()
    waves = np.select([labels == "sine", labels == "square"], [waves, np.sign(waves)])
    values = (waves + rng.normal(0, 0.1, len(waves))).round(3)
    return pd.DataFrame({"id": np.arange(count).repeat(64), "value": values, "label": labels})


def write_new_waves(folder):
    make_waves(40, seed=1).to_csv(file := folder / "new.csv", index=False)
    return file
