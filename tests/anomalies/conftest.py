import shutil

import pytest

from tests.servers import serve

KEY = "a-test-key"


@pytest.fixture(scope="session")
def keyed_server(tmp_path_factory, chronos_bundle, chronos2_bundle, forecaster_bundle):
    """Three forecasters behind `server.key`, which its own client sends."""
    folder = tmp_path_factory.mktemp("forecasters")
    named = {"zero-shot": chronos_bundle, "chronos2": chronos2_bundle, "sales": forecaster_bundle}
    for name, bundle in named.items():
        shutil.copytree(bundle, folder / name)
    with serve(folder, env={"SEQSERVE_API_KEY": KEY}) as server:
        server.key = server.client.headers["x-api-key"] = KEY
        yield server
