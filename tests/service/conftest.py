import shutil

import pytest

from tests.servers import serve


@pytest.fixture(scope="session")
def models(
    tmp_path_factory, series_bundle, channels_bundle, forecaster_bundle, text_bundle, chronos_bundle
):
    folder = tmp_path_factory.mktemp("models")
    for name, bundle in {
        "waves": series_bundle,
        "motion": channels_bundle,
        "sales": forecaster_bundle,
        "zero-shot": chronos_bundle,
        "reviews": text_bundle,
        "sentiment": text_bundle,
    }.items():
        shutil.copytree(bundle, folder / name)
    return folder


@pytest.fixture(scope="session")
def server(models):
    with serve(models, "--max-body-bytes", 8_000_000, "--grpc-port", 0) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def one_model(tmp_path, series_bundle):
    """A models folder of a test's own, with `waves/1`."""
    shutil.copytree(series_bundle, tmp_path / "models/waves")
    return tmp_path / "models"
