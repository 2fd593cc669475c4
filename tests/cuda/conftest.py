import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def gpu_runtime():
    """A folder made by `pip install --no-deps --target FOLDER onnxruntime-gpu`."""
    folder = os.environ.get("SEQSERVE_GPU_RUNTIME")
    if not folder:
        pytest.skip("needs onnxruntime-gpu in a folder: set SEQSERVE_GPU_RUNTIME")
    return Path(folder).absolute()
