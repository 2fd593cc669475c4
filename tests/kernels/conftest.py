import os

import pytest
import torch

from seqserve.runtime import kernels

if library := os.environ.get("TESTED_KERNELS"):  # another build, such as one with sanitizers
    kernels.LIBRARY = library


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def each_isa(monkeypatch):
    """A loop over the sets that this CPU has. A session keeps the one it was loaded with."""

    def sets():
        supported = kernels.supported_isas()
        assert supported, "the kernels did not load"
        for name in supported:
            monkeypatch.setenv("SEQSERVE_ISA", name)
            yield name

    return sets
