"""Resampling, whose values no answer shows."""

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


def test_resampling_keeps_low_tones_and_drops_those_that_would_alias():
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate)[:, None] / rate)

    found = resample(1e9 + tone(5, 4000) + tone(900, 4000), 1000) - 1e9
    np.testing.assert_allclose(found[20:-20], tone(5, 1000)[20:-20], atol=0.02)
    np.testing.assert_allclose(resample(tone(5, 500), 1500)[9:-9], tone(5, 1500)[9:-9], atol=0.01)
