"""Which columns of a classifier's table hold the labels, ids, times and values."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError
from ..arrow import is_nested
from ..cells import (
    count_distinct,
    is_unique,
    keys,
    label_text,
    labels,
    loose,
    strings,
)
from ..numbers import holds_numbers, is_missing, numbers
from ..options import Reading
from ..roles import (
    SEQUENCE_IDS,
    SEQUENCE_LABELS,
    SEQUENCE_TIMES,
    Names,
    other_columns,
    role_columns,
)
from ..table import Table, listed
from .example import Expected

USUAL_NAMES = {"label": SEQUENCE_LABELS, "id": SEQUENCE_IDS, "time": SEQUENCE_TIMES}
DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class SequenceColumns:
    label: Names
    id: Names
    time: Names
    values: list[str]
    numeric: bool = False  # the label column holds numbers to predict

    def labels(self, table: Table, *, unified: bool = False) -> Array:
        """[rows] of str or None. A number is read as values are, and then spelled plainly."""
        if not (self.numeric and self.label):
            return labels(table, self.label, unified=unified)
        targets = numbers(table, self.label)[:, 0]
        return np.where(np.isnan(targets), np.array(None), targets.astype(str).astype(object))

    def describe(self) -> str:
        roles = ((role, getattr(self, role)) for role in USUAL_NAMES)
        others = "".join(f"; {role}: {listed(names)}" for role, names in roles if names)
        return f"values: {listed(self.values, 6)}{others}"


def pick(table: Table, role: str, reading: Reading, expected: Expected) -> Names:
    """The columns that a flag names; else those named in training; else one with a usual name."""
    trained = expected.columns.get(role, "")
    parts = [trained] if table.match(trained) else trained.split(",")
    channels = {table.match(name) for name in expected.channels}
    usual = (name for name in USUAL_NAMES[role] if table.match(name) not in channels)
    return role_columns(table, getattr(reading, role), parts, usual)


def row_numbers(table: Table) -> Names:
    """The unnamed first column that pandas and R write."""
    name, *others = table.names
    if table.header and name in ("1", "Unnamed: 0", "index") and others:
        cells = strings(table[name][:100])
        if all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells):
            return (name,) if name != "1" or others[0] != "2" else ()
    return ()


def value_columns(table: Table, skipped: Iterable[str], expected: Expected) -> list[str]:
    others = other_columns(table, skipped)
    values = [name for name in others if holds_numbers(table[name])]
    if not values:
        raise InputError(
            f"No column of {listed(table.names)} holds a sequence's numbers. "
            "Give one sequence a row, or one step a row with an id column."
        )
    if len(values) < len(others):
        expected.tell(f"Leaving out {listed(sorted(set(others) - set(values)))}: not numbers.")
    return values


def step_columns(names: list[str], expected: Expected) -> list[str]:
    """In a row of t1, t2, ..., a column such as `subject` is no step."""
    steps = [name for name in names if DIGIT.search(name)]
    if len(steps) == len(names) or len(steps) < 0.75 * len(names):
        return names
    expected.tell(f"Leaving out {listed(sorted(set(names) - set(steps)))}: not numbered as steps.")
    return steps


def choose_columns(table: Table, reading: Reading, expected: Expected) -> SequenceColumns:
    found = {role: pick(table, role, reading, expected) for role in USUAL_NAMES}
    taken: set[str] = set()
    for role in sorted(found, key=lambda role: not getattr(reading, role)):  # flags come first
        found[role] = tuple(name for name in found[role] if name not in taken)
        taken.update(found[role])
    taken.update(row_numbers(table))
    if not found["label"]:
        free = other_columns(table, {*taken, *expected.channels, *reading.target})
        guess = None if expected.numeric else guess_label(table, free, expected)
        if expected.numeric and expected.labelled:
            raise InputError(
                f"No column of {listed(table.names)} is clearly the number to predict. "
                "Name it with --target."
            )
        if guess is None and expected.labelled:
            raise InputError(
                f"No column of {listed(table.names)} is clearly the label. Name it with --label."
            )
        found["label"] = (guess,) if guess else ()
    values = value_columns(table, {*taken, *found["label"]}, expected)
    return SequenceColumns(**found, values=values, numeric=expected.numeric and expected.labelled)


def guess_label(table: Table, free: list[str], expected: Expected) -> str | None:
    """The first or the last column, where just one of them looks like classes."""
    if not free or len(table.columns) == 1:
        return None
    none_spare = not expected.labelled and len(free) in (expected.steps, len(expected.channels))
    if none_spare and holds_numbers(table[free[0]]) and holds_numbers(table[free[-1]]):
        return None
    known = set(map(loose, expected.labels))

    def fits(name: str) -> bool:
        cells = [] if is_nested(table[name]) else keys(table, [name])[1]
        texts = (label_text(cell) for cell in cells if cell is not None)
        seen = {loose(text) for text in texts if not is_missing(text)}
        if known and not expected.labelled:
            return bool(seen) and seen <= known and None not in cells
        if known:
            return 2 * len(seen & known) > len(seen)
        whole = all(text or number.is_integer() for number, text in seen)
        return whole and 1 < len(seen) <= max(2, 0.8 * len(table))

    found = [name for name in dict.fromkeys([free[0], free[-1]]) if fits(name)]
    words = [name for name in found if not holds_numbers(table[name])]
    if len(found) == 2 and not words and not table.header:
        # Whole numbers throughout. Classes are far fewer than values; the archive puts them first.
        first, last = (count_distinct(table, name) for name in found)
        return found[0] if first <= last else found[1] if 2 * last <= first else None
    found = words or found
    return found[0] if len(found) == 1 else None


def is_stepwise(
    table: Table, columns: SequenceColumns, reading: Reading, expected: Expected
) -> bool:
    names, count = columns.values, len(expected.channels)
    named = bool(count) and all(map(table.match, expected.channels))
    if named or len(names) == 1:
        return True
    numbered = sum(bool(DIGIT.search(name)) for name in names) >= 0.75 * len(names)
    if columns.id and not is_unique(table, *columns.id):
        # A long run of numbered columns is a sequence, and then the id names a group of them.
        return bool(reading.id or columns.time) or not numbered or len(names) <= max(count, 16)
    if count:
        return len(names) == count
    if reading.window:
        return len(names) < reading.window or not numbered
    if not numbered and not columns.id and (columns.time or len(names) <= 6):
        raise InputError(
            f"Each row seems to be one step of {listed(names)}. Name the column that tells the "
            "sequences apart with --id, or cut the rows into sequences with --window STEPS."
        )
    return False
