"""Which column is for what: a flag's choice, else the model's, else one with a usual name."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations
from statistics import mode

import numpy as np
import pyarrow.compute as pc

from ..core.errors import InputError
from .cells import (
    SEPARATORS,
    count_distinct,
    encode_ids,
    is_unique,
    label_text,
    list_strings,
    normalize_label,
    read_ticks,
    row_codes,
)
from .numbers import holds_numbers, is_empty, is_missing, parse_numbers
from .options import Expected, Reading
from .table import Table, as_arrow, as_numpy, is_nested, is_text, quote_names, simplify_name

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
SEQUENCE_NAMES = {"label": SEQUENCE_LABELS, "id": SEQUENCE_IDS, "time": SEQUENCE_TIMES}
DIGIT = re.compile(r"\d")
NUMBERED = re.compile(r"(\D*)(\d{1,9})")
BACKWARDS = re.compile(r"-$|lag", re.IGNORECASE)  # t-3, t-2, t-1 is already the order of time
COUNTERS = ("no", "nr", "index", "id", "row", "record", "#", "1", "unnamed:0")
OWN_ID = re.compile(r"(?i:(^|[ _.-])(id|uuid|key))$|[a-z](Id|ID)$")  # ticket_id, Order ID, caseId
LABEL_ID = re.compile(f"({'|'.join(TEXT_LABELS)})[.-]?id$")  # label_id, Category ID
PROSE_LENGTH = 12  # mean characters, for a column with no telling name
SAMPLED_TIMES = 12  # all the rows of a few times show what tells the series apart
SAMPLED_ROWS = 20_000  # a smaller table is looked at whole


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What the columns of a table of sequences or texts are for."""

    values: Names = ()
    text: Names = ()
    pair: Names = ()
    label: Names = ()
    id: Names = ()
    time: Names = ()

    def describe(self) -> str:
        roles = (each for each in vars(self).items() if each[1])
        return "; ".join(f"{role}: {quote_names(names, 6)}" for role, names in roles)


def role_columns(
    table: Table, flag: str | None, trained: Sequence[str] = (), usual: Iterable[str] = ()
) -> Names:
    """Finds one role's columns: by its flag, else as in training, else by a usual name."""
    if flag:
        return table.find_all(flag)
    if found := known_columns(table, trained):
        return found
    name = table.match(*usual)
    return (name,) if name else ()


def find_id_column(
    table: Table, taken: Iterable[str | None] = (), *, labelled: bool = False
) -> Names:
    """Finds the column that is named as an id and has the most distinct values.

    In a `labelled` table, one that mostly repeats may hold the labels, and is no id.
    """
    if not table.header or len(table.columns) < 2:
        return ()
    counts = {}
    for name in filter(OWN_ID.search, other_columns(table, taken)):
        count = 0 if is_nested(table[name]) else count_distinct(table, name)
        may_label = labelled or LABEL_ID.match(simplify_name(name))
        if count > (len(table) / 2 if may_label else 0):
            counts[name] = count
    return (max(counts, key=counts.__getitem__),) if counts else ()


def known_columns(table: Table, names: Iterable[str]) -> Names:
    """Gives all of these columns if the table has them, else none."""
    found = [table.match(name) for name in names]
    return tuple(filter(None, found)) if all(found) else ()


def other_columns(table: Table, taken: Iterable[str | None]) -> list[str]:
    skipped = set(taken)
    return [name for name in table.names if name not in skipped]


def drop_columns(table: Table, taken: Iterable[str | None]) -> Table:
    return table.select(other_columns(table, taken))


def is_counter(table: Table, name: str) -> bool:
    """Whether a column only numbers the rows, up or down."""
    if simplify_name(name) not in COUNTERS or len(table) < 2 or not holds_numbers(table[name]):
        return False
    steps = np.diff(parse_numbers(table, [name])[:, 0])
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


def find_series_id(table: Table, time: Names, taken: Sequence[str]) -> Names:
    """Finds the columns that tell apart the rows that share a time."""
    usual = table.match(*SERIES_IDS)
    if usual and usual not in (*time, *taken) and not is_unique(table, usual):
        return (usual,)
    free = other_columns(table, (*time, *taken))
    words = [name for name in free if not holds_numbers(table[name])]
    numeric = other_columns(table, (*time, *taken, *words))
    spare = numeric if len(numeric) > 1 or taken else []  # one must be left to forecast
    if not time or not (words or spare):
        return ()
    if len(table) > SAMPLED_ROWS:
        some = np.random.default_rng(0).integers(len(table), size=SAMPLED_TIMES)
        column = table[time[0]]
        table = table.take(np.flatnonzero(as_numpy(pc.is_in(column, column.take(as_arrow(some))))))
    counts = np.bincount(row_codes(table, time))
    if len(counts) > 0.8 * len(table):
        return ()
    most = min(2 * counts.max(), len(table) / 2)  # series, going by the fullest time
    few = [name for name in spare if count_distinct(table, name) <= most]
    for candidates in (words[:8], [*words, *few][:8]):
        for count in (1, 2):
            fitting = [
                chosen
                for chosen in combinations(candidates, count)
                if count_distinct(table, *chosen, *time) > 0.95 * len(table)
            ]
            if len(fitting) > 1:  # an order number fits too, and names no series
                fitting = [each for each in fitting if not is_unique(table, *each)] or fitting
            if len(fitting) > 1:
                raise InputError(
                    f"Times repeat, and any of {quote_names(map(','.join, fitting))} could name "
                    "the series. Choose with --id."
                )
            if fitting:
                return fitting[0]
    return ()


def find_role(table: Table, role: str, reading: Reading, expected: Expected) -> Names:
    """Finds the `label`, `id` or `time` of a table of sequences."""
    trained = expected.columns.get(role, "")
    parts = [trained] if table.match(trained) else trained.split(",")
    channels = {table.match(name) for name in expected.channels}
    usual = (name for name in SEQUENCE_NAMES[role] if table.match(name) not in channels)
    return role_columns(table, getattr(reading, role), parts, usual)


def find_row_counter(table: Table) -> Names:
    """Finds the unnamed first column that pandas and R write."""
    name, *others = table.names
    if table.header and name in ("1", "Unnamed: 0", "index") and others:
        cells = list_strings(table[name][:100])
        if all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells):
            return (name,) if name != "1" or others[0] != "2" else ()
    return ()


def find_values(table: Table, skipped: Iterable[str], expected: Expected) -> Names:
    others = other_columns(table, skipped)
    values = [name for name in others if holds_numbers(table[name])]
    if not values:
        raise InputError(
            f"No column of {quote_names(table.names)} holds a sequence's numbers. "
            "Give one sequence a row, or one step a row with an id column."
        )
    if len(values) < len(others):
        expected.on_note(
            f"Leaving out {quote_names(sorted(set(others) - set(values)))}: not numbers."
        )
    return tuple(values)


def keep_steps(names: list[str], expected: Expected) -> list[str]:
    """Leaves out a column such as `subject` from a row of t1, t2, ..."""
    steps = [name for name in names if DIGIT.search(name)]
    if len(steps) == len(names) or len(steps) < 0.75 * len(names):
        return names
    expected.on_note(
        f"Leaving out {quote_names(sorted(set(names) - set(steps)))}: not numbered as steps."
    )
    return steps


def find_sequence_roles(table: Table, reading: Reading, expected: Expected) -> tuple[Roles, bool]:
    """Finds the roles in a table of sequences, and whether a row is a step or a whole one."""
    found = {role: find_role(table, role, reading, expected) for role in SEQUENCE_NAMES}
    taken: set[str] = set()
    for role in sorted(found, key=lambda role: not getattr(reading, role)):  # flags come first
        found[role] = tuple(name for name in found[role] if name not in taken)
        taken.update(found[role])
    taken.update(find_row_counter(table))
    if not found["label"]:
        free = other_columns(table, {*taken, *expected.channels, *reading.target})
        guess = None if expected.numeric else guess_label(table, free, expected)
        if guess is None and expected.labelled:
            role, flag = ("number to predict", "target") if expected.numeric else ("label", "label")
            raise InputError(
                f"No column of {quote_names(table.names)} is clearly the {role}. "
                f"Name it with --{flag}."
            )
        found["label"] = (guess,) if guess else ()
    values = find_values(table, {*taken, *found["label"]}, expected)
    roles = Roles(**found, values=values)
    if is_stepwise(table, roles, reading, expected):
        return roles, True
    id = roles.id or find_id_column(table, roles.label, labelled=expected.labelled)
    steps = keep_steps([name for name in values if name not in id], expected)
    return replace(roles, id=id, values=tuple(in_step_order(steps))), False


def find_list_roles(table: Table, reading: Reading, expected: Expected) -> Roles | None:
    """Finds the roles in a table that has a whole sequence in a cell. None for any other."""
    if not (nested := [name for name in table.names if is_nested(table[name])]):
        return None
    label, id = (find_role(table, role, reading, expected) for role in ("label", "id"))
    id = id or find_id_column(table, label, labelled=expected.labelled)
    return Roles(label=label, id=id, values=("values" if "values" in nested else nested[0],))


def find_recording_roles(table: Table, reading: Reading, expected: Expected) -> Roles:
    """Finds the roles in a file that is one recording, whose folder gives its label."""
    found = {role: find_role(table, role, reading, expected) for role in SEQUENCE_NAMES}
    skipped = {*chain(*found.values()), *find_row_counter(table)}
    return Roles(time=found["time"], values=find_values(table, skipped, expected))


def guess_label(table: Table, free: list[str], expected: Expected) -> str | None:
    """Picks the first or the last column, if just one of them looks like classes."""
    if not free or len(table.columns) == 1:
        return None
    none_spare = not expected.labelled and len(free) in (expected.steps, len(expected.channels))
    if none_spare and holds_numbers(table[free[0]]) and holds_numbers(table[free[-1]]):
        return None
    known = set(map(normalize_label, expected.labels))

    def fits(name: str) -> bool:
        cells = [] if is_nested(table[name]) else encode_ids(table, [name])[1]
        texts = (label_text(cell) for cell in cells if cell is not None)
        seen = {normalize_label(text) for text in texts if not is_missing(text)}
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


def is_stepwise(table: Table, columns: Roles, reading: Reading, expected: Expected) -> bool:
    names, count = columns.values, len(expected.channels)
    named = sum(bool(table.match(channel)) for channel in expected.channels)
    lacks_some = count > 1 and 2 * named >= len(names)  # so that the refusal names the channels
    if 0 < named == count or lacks_some or len(names) == 1:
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
            f"Each row seems to be one step of {quote_names(names)}. Name the column that tells "
            "the sequences apart with --id, or cut the rows into sequences with --window STEPS."
        )
    return False


def find_prose(table: Table) -> list[str]:
    """Finds the columns of varied words, unlike numbers, dates, ids and labels."""
    found = []
    sample = table.select(name for name in table.names[:50] if is_text(table[name]))
    sample = sample.take(np.arange(0, len(table), max(1, len(table) // 200)))
    for name, column in sample.columns.items():
        cells = [cell[:200] for cell in list_strings(column) if cell]
        letters, size = sum(map(str.isalpha, "".join(cells))), sum(map(len, cells))
        worded = sum(" " in cell or not cell.isascii() for cell in cells) > len(cells) / 2
        varied = len(set(cells)) > len(cells) / 2 or size > PROSE_LENGTH * 2 * len(cells)
        if worded and varied and letters > size / 2:
            found.append(name)
    return found


def find_text_roles(table: Table, reading: Reading, *, labelled: bool = False) -> Roles:
    id = role_columns(table, reading.id, usual=TEXT_IDS)
    named_columns = filter(None, (reading.text, reading.pair, reading.label))
    id = id or find_id_column(table, map(table.match, named_columns), labelled=labelled)
    pair = (table.find(reading.pair),) if reading.pair else ()
    if reading.text:
        return Roles(text=(table.find(reading.text),), pair=pair, id=id)
    for names in TEXT_PAIRS:
        if found := known_columns(table, names):
            return Roles(text=found[:1], pair=pair or found[1:], id=id)
    if named := table.match(*TEXTS):
        return Roles(text=(named,), pair=pair, id=id)
    others = other_columns(table, (*pair, *id, *role_columns(table, reading.label)))
    prose = [name for name in find_prose(table) if name in others]
    if not prose and len(others) == 1:
        column = table[others[0]]
        if simplify_name(others[0]) in TEXT_LABELS or (
            holds_numbers(column) and not is_empty(column)
        ):
            raise InputError(
                f"None of {quote_names(table.names)} seems to hold texts. Add the column of texts, "
                "or name it with --text."
            )
        prose = others
    if len(prose) != 1:
        raise InputError(
            f"It is unclear which of {quote_names(prose or table.names)} holds the texts. "
            "Name it with --text, and the second sentence of a pair with --pair."
            + table.remarks.explain()
        )
    return Roles(text=(prose[0],), pair=pair, id=id)


def find_text_label(table: Table, reading: Reading, roles: Roles) -> Names:
    if reading.label:
        return role_columns(table, reading.label)
    others = drop_columns(table, (*roles.text, *roles.pair, *roles.id))
    found = role_columns(
        others, None, usual=others.names if len(others.names) == 1 else TEXT_LABELS
    )
    if not found:
        raise InputError(
            f"It is unclear which of {quote_names(table.names)} holds the labels. "
            "Name it with --label."
        )
    return found


def find_label_sets(
    table: Table, flag: str | None, taken: Collection[str | None], known: Sequence[str]
) -> Names:
    """Finds the columns of several labels: by --label, a model's labels, a name, or their cells."""
    free = drop_columns(table, taken)
    if flag:
        return role_columns(table, flag)
    if table.header and len(found := known_columns(free, known)) > 1:
        return found
    if found := role_columns(free, None, usual=(*TEXT_LABELS[:-1], *SEQUENCE_LABELS, "tags")):
        return found
    found = tuple(
        name for name in free.names if table.header and read_ticks(table, name) is not None
    )
    if len(found) > 1:
        return found
    joined = [
        name
        for name in free.names
        if name != "values"
        and (
            is_nested(table[name]) or any(map(SEPARATORS.search, list_strings(table[name][:2000])))
        )
    ]
    if len(found := tuple(joined or free.names)) != 1:
        raise InputError(
            f"It is unclear which of {quote_names(free.names)} holds the labels. Name it with "
            "--label, or name a 0/1 column for each label, as in --label a,b,c."
        )
    return found
