"""A bundle's graph is the whole model: stock ONNX Runtime gives the service's answer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import seqserve

# As a share of an answer's scale. INT8 magnifies a last-bit difference between the two runtimes.
TOLERANCES = {"cpu-fp32": 1e-4, "cpu-int8": 0.05, "cuda-fp16": 0.05}


def raw_series(channels, level=0.0):
    """Of several lengths, with gaps."""
    rng, found = np.random.default_rng(0), []
    for steps in (64, 7, 29):
        waves = np.sin(np.arange(steps) / 2.5)[:, None] + rng.normal(0, 0.1, (steps, channels))
        found.append((level + waves).tolist())
        found[-1][3][0] = None
    return found


def in_stock_runtime(model, series):
    """Each graph's tolerance, the model whose answers it should give, and its own answers."""
    folder = seqserve.load(model).bundle.folder
    jobs = [(str(folder / f"{name}.onnx"), series) for name in TOLERANCES]
    command = [sys.executable, "-P", Path(__file__).with_name("stock_runtime.py")]
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    printed = subprocess.check_output(command, input=json.dumps(jobs), text=True, env=quiet)
    for (name, tolerance), found in zip(TOLERANCES.items(), json.loads(printed), strict=True):
        precision = "int8" if name == "cpu-int8" else "fp32"
        yield tolerance, seqserve.load(model, device="cpu", precision=precision), found


def test_the_series_classifier(channels_bundle):
    series = raw_series(3)
    for tolerance, model, found in in_stock_runtime(channels_bundle, series):
        answers = model.classify(series)["predictions"]
        served = [[each["probabilities"][label] for label in found["labels"]] for each in answers]
        np.testing.assert_allclose(found["probabilities"], served, atol=tolerance)


@pytest.mark.parametrize("name", ["chronos", "chronos2"])
def test_chronos(name, request):
    series = raw_series(2, level=1e9)
    for tolerance, model, found in in_stock_runtime(
        request.getfixturevalue(f"{name}_bundle"), series
    ):
        quantiles = np.array(found["quantiles"])  # [batch, levels, horizon, targets]
        answers = model.forecast(series, horizon=quantiles.shape[2], quantiles=found["levels"])
        served = np.array([list(each["quantiles"].values()) for each in answers["forecasts"]])
        np.testing.assert_allclose(quantiles, served, rtol=0, atol=tolerance * np.ptp(served))
