"""Small bodies that ask for much work, against a worker with 1 GB."""

import resource
import shutil
import sys

import pytest

from tests.servers import serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits another process")


@pytest.fixture(scope="module")
def capped(tmp_path_factory, forecaster_bundle):
    folder = tmp_path_factory.mktemp("capped")
    shutil.copytree(forecaster_bundle, folder / "sales")
    with serve(folder, "--timeout", 3600) as server:
        server.workers()[0].rlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        yield server
        assert server.metric("seqserve_worker_restarts_total") == 0
