"""Every config in examples/series trains, exports and answers."""

from pathlib import Path

import numpy as np
import pytest

import seqserve
from tests import tiny

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "series").glob("*.toml"))


@pytest.mark.parametrize("config", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_works_on_sequences_of_any_length(config, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 18, 150))  # items, channels, steps
    values[0, :, 3:] = values[1, :, 70:] = np.nan
    np.savez(file := tmp_path / "train.npz", X=values, y=[0, 1, 0, 1])
    out = tmp_path / "model"
    tiny.command("train", "classifier", file, "--out", out, "--config", config, "--epochs", 1)

    model = seqserve.load(out, precision="int8")
    limit = model.task.contract.step_limit
    items = [rng.normal(size=(steps, 18)) for steps in (1, 37, limit + 5)]
    together = model.classify(items)["predictions"]
    assert together == [model.classify([item])["predictions"][0] for item in items]
