"""Which column is for what: a flag's choice, else the model's, else one with a usual name."""

import re
from collections.abc import Iterable, Sequence
from statistics import mode

import numpy as np

from .arrow import is_nested
from .cells import count_distinct
from .numbers import holds_numbers, numbers
from .table import Table, simple

Names = tuple[str, ...]  # several columns together may make one id, time or label

# Usual names, the likeliest first.
SERIES_IDS = ("unique_id", "item_id", "series_id", "series", "id", "ticker", "symbol")
SEQUENCE_IDS = (
    *("id", "unique_id", "series_id", "sequence_id", "sample_id", "item_id", "case_id"),
    *("series", "sequence", "recording", "recording_id", "case"),
)
SEQUENCE_LABELS = ("label", "class", "target", "activity", "category", "class_label", "labels")
SEQUENCE_TIMES = ("time", "timestamp", "t", "step", "time_step", "ds", "date", "datetime")
TEXT_IDS = ("id", "idx", "index")
TEXT_LABELS = ("label", "labels", "class", "category", "target", "sentiment", "intent", "y")
TEXTS = ("text", "sentence", "review", "content", "comment", "message", "utterance", "tweet")
TEXT_PAIRS = (
    ("text", "pair"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
NUMBERED = re.compile(r"(\D*)(\d{1,9})")
BACKWARDS = re.compile(r"-$|lag", re.IGNORECASE)  # t-3, t-2, t-1 is already the order of time
COUNTERS = ("no", "nr", "index", "id", "row", "record", "#", "1", "unnamed:0")
OWN_ID = re.compile(r"(?i:(^|[ _.-])(id|uuid|key))$|[a-z](Id|ID)$")  # ticket_id, Order ID, caseId
LABEL_ID = re.compile(f"({'|'.join(TEXT_LABELS)})[.-]?id$")  # label_id, Category ID


def role_columns(
    table: Table, flag: str | None, trained: Sequence[str] = (), usual: Iterable[str] = ()
) -> Names:
    """A flag holds one name, or several with commas between them."""
    if flag:
        return tuple(map(table.find, [flag] if table.match(flag) else flag.split(",")))
    if found := known_columns(table, trained):
        return found
    name = table.match(*usual)
    return (name,) if name else ()


def own_id(table: Table, taken: Iterable[str | None] = (), *, labelled: bool = False) -> Names:
    """Of the columns that are named as ids, the first with the most distinct values.

    In a `labelled` table, one that mostly repeats may hold the labels, and is no id.
    """
    if not table.header or len(table.columns) < 2:
        return ()
    names = filter(OWN_ID.search, other_columns(table, taken))
    counts = {name: count_distinct(table, name) for name in names if not is_nested(table[name])}
    repeating = (name for name, count in counts.items() if 2 * count <= len(table))
    for name in [name for name in repeating if labelled or LABEL_ID.match(simple(name))]:
        del counts[name]
    return (max(counts, key=counts.__getitem__),) if counts else ()


def known_columns(table: Table, names: Iterable[str]) -> Names:
    """All of these columns if the table has them, else none."""
    found = [table.match(name) for name in names]
    return tuple(filter(None, found)) if all(found) else ()


def other_columns(table: Table, taken: Iterable[str | None]) -> list[str]:
    skipped = set(taken)
    return [name for name in table.names if name not in skipped]


def is_counter(table: Table, name: str) -> bool:
    """Whether a column only numbers the rows, up or down."""
    if simple(name) not in COUNTERS or len(table) < 2 or not holds_numbers(table[name]):
        return False
    steps = np.diff(numbers(table, [name])[:, 0])
    return bool(((steps > 0).all() or (steps < 0).all()) and np.median(np.abs(steps)) == 1)


def in_step_order(names: list[str]) -> list[str]:
    """Puts the columns t1, t2, ... in that order and last, where they are most of the table."""
    found = {name: match for name in names if (match := NUMBERED.fullmatch(name))}
    prefix = mode(each[1] for each in found.values()) if found else ""
    steps = {name: int(each[2]) for name, each in found.items() if each[1] == prefix}
    ordered = sorted(steps, key=steps.__getitem__)
    counted = sorted(steps.values()) in ([*range(n, n + len(steps))] for n in (0, 1))
    if not counted or len(steps) < 0.75 * len(names) or BACKWARDS.search(prefix):
        return names
    return [name for name in names if name not in steps] + ordered
