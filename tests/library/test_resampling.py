"""Signals that are too long for one transform."""

import numpy as np
import pytest

from seqserve.core.signals import resample


def tones(steps):
    return np.sin(np.arange(steps)[:, None] / steps * np.pi * [1000, 2000])


@pytest.mark.parametrize(("given", "wanted"), [(600_000, 40_001), (40_001, 600_000)])
def test_blocks_join_into_the_signal(given, wanted):
    np.testing.assert_allclose(
        resample(tones(given), wanted)[9:-99], tones(wanted)[9:-99], atol=0.01
    )
