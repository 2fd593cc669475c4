"""Which columns of a classifier's table hold the labels, ids, times and values."""

import re
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from ..data.errors import InputError
from ..routes.classify.holdout import loose
from .example import Expected, label_text
from .layouts import known_columns, named_columns
from .numbers import holds_numbers, is_missing
from .options import Reading
from .table import listed, match_column

USUAL_NAMES = {
    "label": ("label", "class", "target", "activity", "category", "class_label", "labels"),
    "id": (
        *("id", "unique_id", "series_id", "sequence_id", "sample_id", "item_id", "case_id"),
        *("series", "sequence", "recording", "recording_id", "case"),
    ),
    "time": ("time", "timestamp", "t", "step", "time_step", "ds", "date", "datetime"),
}
DIGIT = re.compile(r"\d")

Names = tuple[str, ...]


@dataclass(frozen=True)
class Columns:
    label: Names  # several columns together may make one label, id or time
    id: Names
    time: Names
    values: list[str]

    def describe(self) -> str:
        roles = ((role, getattr(self, role)) for role in USUAL_NAMES)
        others = "".join(f"; {role}: {listed(names)}" for role, names in roles if names)
        return f"values: {listed(self.values, 6)}{others}"


def pick(table: pd.DataFrame, role: str, reading: Reading, expected: Expected) -> Names:
    """The columns that a flag names; else those named in training; else one with a usual name."""
    if given := getattr(reading, role):
        return named_columns(table, given)
    trained = expected.columns.get(role, "")
    if trained and (
        found := known_columns(table, [trained]) or known_columns(table, trained.split(","))
    ):
        return found
    usual = match_column(
        table, *(name for name in USUAL_NAMES[role] if name not in expected.channels)
    )
    return (usual,) if usual and usual not in expected.channels else ()


def row_numbers(table: pd.DataFrame) -> Names:
    """The unnamed first column that pandas and R write."""
    name = str(table.columns[0])
    if table.attrs["header"] and name in ("1", "Unnamed: 0", "index") and table.shape[1] > 1:
        cells = [str(cell) for cell in table[name].head(100)]
        if all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells):
            return (name,) if name != "1" or table.columns[1] != "2" else ()
    return ()


def value_columns(table: pd.DataFrame, skipped: Collection[str], expected: Expected) -> list[str]:
    others = [str(name) for name in table.columns if name not in skipped]
    values = [name for name in others if holds_numbers(table[name])]
    if not values:
        raise InputError(
            f"No column of {listed(table.columns)} holds a sequence's numbers. "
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


def choose_columns(table: pd.DataFrame, reading: Reading, expected: Expected) -> Columns:
    found = {role: pick(table, role, reading, expected) for role in USUAL_NAMES}
    taken: set[str] = set()
    for role in sorted(found, key=lambda role: not getattr(reading, role)):  # flags come first
        found[role] = tuple(name for name in found[role] if name not in taken)
        taken.update(found[role])
    taken.update(row_numbers(table))
    if not found["label"]:
        skipped = {*taken, *expected.channels, *reading.target}
        guess = guess_label(table, [str(n) for n in table.columns if n not in skipped], expected)
        if guess is None and expected.labelled:
            raise InputError(
                f"No column of {listed(table.columns)} is clearly the label. Name it with --label."
            )
        found["label"] = (guess,) if guess else ()
    return Columns(**found, values=value_columns(table, {*taken, *found["label"]}, expected))


def guess_label(table: pd.DataFrame, free: list[str], expected: Expected) -> str | None:
    """The first or the last column, where just one of them looks like classes."""
    if not free or table.shape[1] == 1:
        return None
    none_spare = not expected.labelled and len(free) in (expected.steps, len(expected.channels))
    if none_spare and holds_numbers(table[free[0]]) and holds_numbers(table[free[-1]]):
        return None
    known = set(map(loose, expected.labels))

    def fits(name: str) -> bool:
        column = table[name]
        seen = {loose(label_text(cell)) for cell in column.unique() if not is_missing(cell)}
        if known and not expected.labelled:
            return bool(seen) and seen <= known and not column.isna().any()
        if known:
            return 2 * len(seen & known) > len(seen)
        whole = all(text or number.is_integer() for number, text in seen)
        return whole and 1 < len(seen) <= max(2, 0.8 * len(table))

    found = [name for name in dict.fromkeys([free[0], free[-1]]) if fits(name)]
    words = [name for name in found if not holds_numbers(table[name])]
    if len(found) == 2 and not words and not table.attrs["header"]:
        # Whole numbers throughout. Classes are far fewer than values; the archive puts them first.
        first, last = (table[name].nunique() for name in found)
        return found[0] if first <= last else found[1] if 2 * last <= first else None
    found = words or found
    return found[0] if len(found) == 1 else None


def is_stepwise(
    table: pd.DataFrame, columns: Columns, reading: Reading, expected: Expected
) -> bool:
    names, count = columns.values, len(expected.channels)
    named = bool(count) and all(match_column(table, name) for name in expected.channels)
    if named or len(names) == 1:
        return True
    numbered = sum(bool(DIGIT.search(name)) for name in names) >= 0.75 * len(names)
    if columns.id and table.duplicated(columns.id).any():
        # A long run of numbered columns is a sequence, and then the id names a group of them.
        return bool(reading.id or columns.time) or not numbered or len(names) <= max(count, 16)
    if count:
        return len(names) == count
    if reading.window:
        return len(names) < reading.window or not numbered
    if not numbered and not columns.id and (columns.time or len(names) <= 6):
        raise no_sequences(names)
    return False


def no_sequences(names: list[str]) -> InputError:
    return InputError(
        f"Each row seems to be one step of {listed(names)}. Name the column that tells the "
        "sequences apart with --id, or cut the rows into sequences with --window STEPS."
    )
