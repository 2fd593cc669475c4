"""Tiny real bundles, made once a run. Each is a `MODELS/NAME` folder: copy it to change it."""

import os
from functools import partial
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
    """Shared by pytest's workers, whose own folders lie side by side."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "tiny"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def series_bundle(tiny_folder):
    """Tells a `sine` from a `square` wave, in one channel."""
    return tiny.once(tiny_folder / "waves", tiny.series_classifier)


@pytest.fixture(scope="session")
def channels_bundle(tiny_folder):
    """The same, with the channels `x`, `y` and `z`."""
    return tiny.once(tiny_folder / "motion", tiny.series_classifier, channels=("x", "y", "z"))


@pytest.fixture(scope="session")
def forecaster_bundle(tiny_folder):
    """Forecasts 12 steps of the monthly channel `sales`."""
    return tiny.once(tiny_folder / "sales", tiny.forecaster)


@pytest.fixture(scope="session")
def text_bundle(tiny_folder):
    """Tells `praise` from a `complaint`."""
    return tiny.once(tiny_folder / "reviews", tiny.text_classifier)


@pytest.fixture(scope="session")
def chronos_checkpoints(tiny_folder):
    from tests.checkpoints import save_chronos

    families = ("bolt", "2")
    return {
        name: tiny.once(tiny_folder / f"source-{name}", save_chronos, name) for name in families
    }


@pytest.fixture(scope="session")
def chronos_bundle(chronos_checkpoints, tiny_folder):
    """Chronos-Bolt with random weights."""
    return tiny.once(tiny_folder / "bolt", partial(tiny.imported, chronos_checkpoints["bolt"]))


@pytest.fixture(scope="session")
def chronos2_bundle(chronos_checkpoints, tiny_folder):
    return tiny.once(tiny_folder / "chronos2", partial(tiny.imported, chronos_checkpoints["2"]))


@pytest.fixture(params=["series", "channels", "forecaster", "text", "chronos", "chronos2"])
def any_bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")
