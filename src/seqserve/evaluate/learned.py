"""Digests of training items and steps, by which a table's learned rows are recognised.

Bundles store them in `learned.bin`, so they must never change.
"""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, cast

import numpy as np

from ..core.arrays import Array
from ..core.items import Corpus, Examples
from ..core.panel import Panel, ranges
from ..core.windows import last_origins
from ..forecaster.dataset import fingerprint
from ..forecaster.spec import TrainedRows
from ..io.recordings import Recordings
from ..runtime.bundle import DIGEST

DATED_RUN, UNDATED_RUN = 8, 16  # steps in a row, by which a series is recognised
MOST_DIGESTS = 100_000  # a larger table keeps a sample, and the end of each series
MIXER = np.uint64(0x9E3779B97F4A7C15)
OVERLAP = "{} trained on these rows, which flatters the scores. {}"
UNKNOWN = "It cannot be told whether {} trained on these rows."


def digest_items(items: Examples) -> Array:
    """Digests texts and series as a holdout has them. An id or a label changes nothing."""
    if isinstance(items, Recordings):
        contents = map(encode_values, items.arrays)
    else:
        contents = map(encode_text, *cast(Corpus, items).columns.values())
    found = (blake2b(each, digest_size=DIGEST.itemsize).digest() for each in contents)
    return np.frombuffer(b"".join(found), DIGEST)


def encode_values(values: Array) -> bytes:
    """Encodes values in single precision, so that a trip through CSV changes nothing."""
    with np.errstate(over="ignore"):
        return bytes(np.nan_to_num(values.astype("<f4") + 0).tobytes())


def encode_text(text: str, pair: str = "") -> bytes:
    return f"{text.strip()}\0{pair.strip()}".encode()


def digest_runs(panel: Panel) -> tuple[Array, Array]:
    """Digests each run of steps, with its dates. Gives the digests, and each run's last row.

    Without dates, a run that keeps to one or two values could be from anywhere, and is left out.
    """
    with np.errstate(over="ignore"):  # single precision, so that a trip through CSV changes nothing
        cells = np.nan_to_num(panel.values.astype("<f4") + 0).view("<u4").astype(np.uint64)
    dates = panel.times.wall.view(np.uint64) if panel.times and panel.times.dated else None
    steps = mix_digests(cells.T if dates is None else [*cells.T, dates])
    length = UNDATED_RUN if dates is None else DATED_RUN
    rows = ranges(np.minimum(panel.starts + length - 1, panel.stops), panel.stops)
    if dates is None:
        changes = np.cumsum((steps != np.roll(steps, 1)) & (steps != np.roll(steps, 2)))
        rows = rows[changes[rows] - changes[rows - length + 1] >= length // 2]
    return mix_digests(steps[rows - lag] for lag in range(length)), rows


def mix_digests(columns: Iterable[Array]) -> Array:
    digests: Any = np.uint64(1)
    for column in columns:
        digests = (digests ^ column) * MIXER
        digests ^= digests >> np.uint64(29)
    return np.asarray(digests)


def digest_steps(panel: Panel) -> Array:
    """Digests a training table, so that `find_learned_ends` recognises any stretch of it."""
    digests, rows = digest_runs(panel)
    is_last = np.diff(panel.offsets.searchsorted(rows, "right"), append=len(panel) + 1) > 0
    return np.asarray(digests[is_last | (digests % (len(rows) // MOST_DIGESTS + 1) == 0)])


def find_learned_ends(panel: Panel, learned: Array | None, seen: TrainedRows | None) -> Array:
    """[series]: the row after the last that a model has learned, or the series' first row.

    Where the digests cannot tell, `seen` recognises the table by the start of its first series.
    """
    ends, dated = panel.starts.copy(), bool(panel.times and panel.times.dated)
    if learned is not None and len(learned):
        digests, rows = digest_runs(panel)
        rows = rows[np.isin(digests, learned)]
        np.maximum.at(ends, panel.offsets.searchsorted(rows, "right") - 1, rows + 1)
        if dated and not len(rows):  # another table, even if it too starts with zeros
            return ends
    if not seen or seen.fingerprint != fingerprint(panel):
        return ends
    stops = last_origins(panel)
    guessed = stops - max(0, stops[0] - seen.steps)
    return np.where((ends > panel.starts) & dated, ends, np.maximum(ends, guessed))
