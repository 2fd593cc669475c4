import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("SEQSERVE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set SEQSERVE_DATA")
    return Path(folder)
