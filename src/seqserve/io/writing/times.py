"""Times as a column of a table."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...core.times import Times
from ..arrow import as_arrow, text_array


def time_column(times: Times, labels: list[Any] | None = None) -> pa.Array:
    """Real dates or numbers; or, given their JSON `labels`, those as strings."""
    if labels is not None:
        return text_array([str(label) for label in labels])
    times = times.as_given()
    if times.dated:
        return as_arrow(times.instants).view(pa.timestamp("us", times.zone))
    numbers = times.instants
    whole = (numbers == np.round(numbers)).all() and np.abs(numbers).max() < 2**63
    return as_arrow(numbers.astype(np.int64) if whole else numbers)
