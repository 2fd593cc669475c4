"""The two starters that `seqserve demo` trains on generated data."""

import numpy as np
import pytest

import seqserve
from tests import tiny
from tests.classification.test_training import generate_waves, labels_of


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    tiny.command("demo", "--out", folder := tmp_path_factory.mktemp("starters"), "--no-pretrained")
    return folder


def test_the_starter_model_tells_sine_from_square(models):
    bundle, (values, labels) = seqserve.load(models / "waves").bundle, generate_waves(1000, seed=1)
    assert bundle.manifest.precision == "int8"
    assert (labels_of(bundle, values) == labels).mean() >= 0.99


def test_the_starter_continues_cycles_and_trends(models):
    model, steps = seqserve.load(models / "seasonal"), np.arange(120)
    wave = 10 * np.sin(2 * np.pi * steps / 24)
    for values, tolerance in [
        (wave, 0.1),
        (1e9 + wave, 0.1),
        (steps % 7, 0.1),
        (steps + wave, 3),
        (steps, 3),
        (0 * steps + 5, 1e-9),
    ]:
        point = model.forecast([values[:96]], horizon=24)["forecasts"][0]["point"]
        assert np.abs(point - values[96:]).mean() < tolerance
