import shutil

import pytest

import seqserve
from tests.versions import WORSE, add_version


@pytest.fixture(scope="module")
def make_models(tmp_path_factory, series_bundle, forecaster_bundle, text_bundle, chronos_bundle):
    """Makes a models folder, in which half of the requests to `waves` get wrong answers."""

    def make(*names):
        folder = tmp_path_factory.mktemp("models")
        bundles = {"waves": series_bundle, "sales": forecaster_bundle, "reviews": text_bundle}
        for name in names:
            shutil.copytree(bundles.get(name, chronos_bundle), folder / name)
        if "waves" in names:
            add_version(folder / "waves", 2, series_bundle, **WORSE)
            seqserve.promote(folder / "waves", 2, canary=0.5)
        return folder

    return make
