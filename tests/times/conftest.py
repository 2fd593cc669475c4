import pytest

import seqserve


@pytest.fixture(scope="session")
def sales_model(forecaster_bundle):
    """Trained on months."""
    return seqserve.load(forecaster_bundle)


@pytest.fixture(scope="session")
def model(chronos_bundle):
    """It expects no frequency and no columns."""
    return seqserve.load(chronos_bundle)
