"""Tiny real bundles, made once a run. Each is a `MODELS/NAME` folder: copy it to change it."""

import os
from pathlib import Path

import pytest

import seqserve.model_export  # noqa: F401  before torch, whose threads it configures
from tests import tiny


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("SEQSERVE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set SEQSERVE_DATA")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="session")
def series_bundle(tiny_folder):
    """Tells a `sine` from a `square` wave, in one channel."""
    return tiny.series_classifier(tiny_folder / "waves")


@pytest.fixture(scope="session")
def channels_bundle(tiny_folder):
    """The same, with the channels `x`, `y` and `z`."""
    return tiny.series_classifier(tiny_folder / "motion", channels=("x", "y", "z"))


@pytest.fixture(scope="session")
def forecaster_bundle(tiny_folder):
    """Forecasts 12 steps of the monthly channel `sales`."""
    return tiny.forecaster(tiny_folder / "sales")


@pytest.fixture(scope="session")
def text_bundle(tiny_folder):
    """Tells `praise` from a `complaint`."""
    return tiny.text_classifier(tiny_folder / "reviews")


@pytest.fixture(scope="session")
def chronos_checkpoints(tiny_folder):
    from tests.checkpoints import save_chronos

    return {name: save_chronos(tiny_folder / f"source-{name}", name) for name in ("bolt", "2")}


@pytest.fixture(scope="session")
def chronos_bundle(chronos_checkpoints, tiny_folder):
    """Chronos-Bolt with random weights."""
    return tiny.imported(chronos_checkpoints["bolt"], tiny_folder / "bolt")


@pytest.fixture(scope="session")
def chronos2_bundle(chronos_checkpoints, tiny_folder):
    return tiny.imported(chronos_checkpoints["2"], tiny_folder / "chronos2")


@pytest.fixture(params=["series", "channels", "forecaster", "text", "chronos", "chronos2"])
def any_bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")
