"""What follows from a model's quantiles: other levels, the mean, and the total over the horizon."""

import numpy as np

from ...data.arrays import Floats


def level_mass(levels: Floats) -> Floats:
    """The share of probability that each level stands for."""
    edges = np.concatenate([[0], levels, [1]])
    widths = edges[2:] - edges[:-2]
    return np.asarray(widths / widths.sum())
