"""Reads a series model's recordings and labels from any file, folder, body or data frame."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.console import progress
from ..core.errors import InputError, TooLargeError
from ..core.items import Id
from ..core.panel import offsets_of
from ..core.times import Times
from .cells import (
    choose_kept_columns,
    copy_kept_cells,
    encode_ids,
    item_ids,
    join_label_columns,
    row_ids,
    spell_labels,
    unify,
)
from .formats.reading import holds_parts, read_pieces, read_table
from .formats.sequence_files import READERS
from .formats.streams import format_suffix, list_files
from .numbers import holds_numbers, parse_numbers, record_faults
from .options import WINDOWS_A_STEP, Body, Expected, Reading, Source
from .recordings import Recordings, cut_windows, join_alike, join_recordings, split_runs
from .roles import (
    Roles,
    find_label_sets,
    find_list_roles,
    find_recording_roles,
    find_role,
    find_sequence_roles,
    other_columns,
)
from .sequences import MAX_CHANNELS, Series, parse_values
from .table import Table, as_numpy, join_tables, quote_names
from .time_columns import table_times

RECORDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".npy", ".mat", ".wav")
NUMBERED = re.compile(r"(.*?)(\d+)")

WINDOW_BYTES = 512  # what a window takes, besides its values and its id
MAX_WINDOW_VALUES = 500_000_000
DEFAULT_WINDOW = 1024
LONGEST_WHOLE = 4096  # longer recordings in a folder are cut into windows unasked
# For a number that changes at each step:
WINDOW_SHARE, FEWEST_STEPS = 0.25, 8  # of the usual recording; and the least
PLENTY_OF_WINDOWS = 5000


def read_for_training(
    source: Source,
    reading: Reading,
    channels: Sequence[str] = (),
    *,
    numeric: bool = False,
    multi_label: bool = False,
) -> Recordings:
    """Reads labelled items at the first one's rate. The data decide the channels and windows."""
    note = cache(progress.print)
    expected = Expected(
        numeric=numeric, multi_label=multi_label, channels=tuple(channels), on_note=note
    )
    pieces = list(read_recordings(source, reading, expected))
    if not pieces:
        raise InputError(f"{source} has no sequences. Check that it was saved whole.")
    first, rate = pieces[0].channels, pieces[0].sample_rate
    names = [set(piece.names) for piece in pieces if piece.names]
    shared = tuple(name for name in first if all(name in each for each in names)) or first
    if shared != first:
        note(f"Reading the channels that every recording has: {quote_names(shared)}.")
    wanted = reading.target or tuple(channels) or shared
    whole = join_recordings(
        [each.select_channels(wanted).match_rate(rate, note) for each in pieces]
    )
    whole.names = wanted

    per_step = numeric and whole.step_labels is not None
    in_folder = isinstance(source, Path) and source.is_dir()
    window, stride = choose_windows(reading, whole.lengths, per_step=per_step, in_folder=in_folder)
    if window and stride:
        if whole.values.size * window / stride > MAX_WINDOW_VALUES:
            raise InputError(
                f"Windows of {window} every {stride} steps are too many. Raise --stride."
            )
        note(f"Cutting windows of {window:,} steps, one every {stride:,}.")
    found = cut_windows(whole, window, stride, labelled=True, per_step=per_step)
    if numeric or multi_label:
        return found
    return replace(found, labels=np.array(unify(found.labels, note), object))


def choose_windows(
    reading: Reading, lengths: Array, *, per_step: bool, in_folder: bool
) -> tuple[int | None, int | None]:
    """Chooses the window and the stride for recordings of these lengths; None keeps them whole."""
    window, usual = reading.window, float(np.median(lengths))
    if not window and per_step:
        # One long recording must still give windows that have little in common.
        steps = min(WINDOW_SHARE * usual, np.sqrt(lengths.sum()), DEFAULT_WINDOW)
        window = max(FEWEST_STEPS, round(steps))
    elif not window and in_folder and usual > LONGEST_WHOLE:
        window = DEFAULT_WINDOW
    if not window:
        return None, None
    stride = min(window // 4, int(lengths.sum()) // PLENTY_OF_WINDOWS) if per_step else window // 4
    return window, reading.stride or max(1, stride)


def read_labelled(source: Source, reading: Reading, expected: Expected) -> Recordings:
    """Reads a trained model's labelled items, to score it on."""
    expected = replace(expected, on_note=cache(progress.print))
    pieces = read_recordings(source, reading, expected)
    if not (parts := [cut_for_model(each, source, reading, expected) for each in pieces]):
        raise InputError("There are no labelled items to score. Give a file that has some.")
    return join_recordings(parts)


def read_for_model(
    source: Source, reading: Reading, expected: Expected, *, whole: bool
) -> Iterator[Recordings]:
    """Yields the items to answer, in batches of bounded size.

    Unless the recordings are to stay `whole`, they are cut into windows as the training data was.
    """
    done, notes = 0, list[str]()
    note = progress.print if isinstance(source, Path) else notes.append
    expected = replace(expected, labelled=False, on_note=cache(note))
    for piece in read_recordings(source, reading, expected):
        if whole:
            items = piece.select_channels(expected.channels)
        else:
            items = cut_for_model(piece, source, reading, expected)
        for first, part in items.split():
            batch = part.to_batch(done + first)
            batch.roster.layout = " ".join(notes)
            yield batch
        done += len(items)


def cut_for_model(
    whole: Recordings, source: Source, reading: Reading, expected: Expected
) -> Recordings:
    """Gives recordings a model's channels and rate, and cuts the flags' windows or the model's."""
    whole = whole.select_channels(expected.channels)
    whole = whole.match_rate(expected.sample_rate, expected.on_note)
    window, stride = (
        steps and max(1, round(steps / whole.pace))  # the flags count the source's steps
        for steps in (reading.window, reading.stride)
    )
    window = window or expected.window
    if window and isinstance(source, Body):
        if stride and 16 * stride < window:
            raise InputError(f"`stride` is {stride}. It takes at least a 16th of {window}.")
        check_windows(source, whole, stride or max(1, window // WINDOWS_A_STEP))
    return cut_windows(
        whole, window, stride, labelled=expected.labelled, per_step=expected.per_step
    )


def check_windows(body: Body, whole: Recordings, stride: int) -> None:
    """Refuses a request's windows before they are cut. Each repeats its recording's id."""
    counts = whole.lengths // stride
    if (
        counts @ [WINDOW_BYTES + 4 * len(str(id)) for id in whole.roster.ids or [None] * len(whole)]
        > body.limit
    ):
        raise TooLargeError(
            f"The table makes {counts.sum():,} windows, which is too many with their ids. "
            "Make `window` or `stride` larger, or send less at once."
        )


def read_recordings(source: Source, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    """Yields whole sequences in pieces, with the channels that the source has."""
    expected, done = replace(expected, encoding=reading.encoding), 0
    if isinstance(source, Path) and source.is_dir() and not holds_parts(source):
        pieces = join_alike(read_class_folders(source, reading, expected))
    elif isinstance(source, Path) and (reader := READERS.get(format_suffix(source))):
        pieces = iter(reader(source, expected))
    else:
        pieces = read_tabular(source, reading, expected)
    for piece in pieces:
        piece.roster.first, piece.sample_rate = done, reading.sample_rate or piece.sample_rate
        yield piece
        done += len(piece)


def read_class_folders(folder: Path, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    """Reads each `FOLDER/LABEL/FILE`, except hidden files, READMEs and other kinds of file."""
    files = [file for file in list_files(folder, RECORDINGS) if file.stem.lower() != "readme"]
    if expected.labelled:
        files = [file for file in files if len(file.parts) > 1]
    if not files:
        raise InputError(
            f"{folder} has no recordings in class folders. Put each class's files "
            f"({', '.join(RECORDINGS)}) in a folder named after the class."
        )
    for file in files:
        path, label = folder / file, file.parts[0] if len(file.parts) > 1 else None
        reader = READERS.get(path.suffix.lower())
        for piece in (
            reader(path, expected) if reader else [read_recording(path, reading, expected)]
        ):
            piece.labels[:], piece.roster.ids = label, [file.as_posix()] * len(piece)
            yield piece


def read_recording(path: Path, reading: Reading, expected: Expected) -> Recordings:
    """Reads a table in a class's folder: one step a row, unless it has just one row."""
    try:
        table = read_table(path, reading)
        roles = find_recording_roles(table, reading, expected)
        if len(table) == 1:
            whole = read_rows(table, roles, expected)
        else:
            whole = read_steps(table, roles, reading, expected)
        whole.raise_first()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for remark in table.remarks.sentences():
        expected.on_note(remark)
    return Recordings.from_steps(whole.values, whole.lengths, names=whole.names)


def read_tabular(source: Source, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    """Reads a table with one list of values a cell, one step a row, or one sequence a row."""
    pieces = read_pieces(
        source, reading, lone=len(expected.channels) == 1 and not expected.labelled
    )
    if expected.multi_label:
        pieces, reading = read_label_sets(pieces, reading, expected)
    first = next(pieces)
    if roles := find_list_roles(first, reading, expected):
        names = choose_kept_columns(first, reading, roles.id)
        for piece in chain([first], pieces):
            done = 0
            for part in read_lists(piece, roles):
                part.roster.carried = copy_kept_cells(piece, names, done + part.places)
                yield part
                done += len(part)
        return
    if expected.labelled:  # a file may be sorted by label, so its start says too little
        first = join_tables([first, *pieces])
    roles, stepwise = find_sequence_roles(first, reading, expected)
    expected.on_note(f"Reading one {'step' if stepwise else 'sequence'} a row; {roles.describe()}.")
    names, done = choose_kept_columns(first, reading, roles.id), 0
    for piece in [join_tables([first, *pieces])] if stepwise else chain([first], pieces):
        if stepwise:
            found = read_steps(piece, roles, reading, expected)
        else:
            found, done = read_rows(piece, roles, expected, done), done + len(piece)
            found.roster.carried = copy_kept_cells(piece, names)
        for remark in first.remarks.sentences():
            expected.on_note(remark)
        yield found


def read_label_sets(
    pieces: Iterator[Table], reading: Reading, expected: Expected
) -> tuple[Iterator[Table], Reading]:
    """Gives the pieces with their labels in one column, and a reading that names it."""
    if not expected.labelled:  # a 0/1 column for each label is no channel
        return (each.select(other_columns(each, expected.labels)) for each in pieces), reading
    table = join_tables(list(pieces))
    taken = [*expected.channels, *reading.target]
    taken += chain(*(find_role(table, role, reading, expected) for role in ("id", "time")))
    trained = expected.columns.get("label", "")
    flag = reading.label or table.match(trained)
    names = find_label_sets(table, flag, taken, expected.labels)
    if len(names) > 1:
        expected.on_note(f"Reading a label from each of {quote_names(names)}.")
    return iter([join_label_columns(table, names)]), reading.model_copy(update={"label": names[0]})


def read_labels(table: Table, roles: Roles, expected: Expected, *, unified: bool = False) -> Array:
    """Gives [rows] of str or None. A number is read as values are, and then spelled plainly."""
    if not (expected.numeric and expected.labelled and roles.label):
        return spell_labels(table, roles.label, unified=unified)
    targets = parse_numbers(table, roles.label)[:, 0]
    return np.where(np.isnan(targets), np.array(None), targets.astype(str).astype(object))


def read_lists(table: Table, roles: Roles) -> Iterator[Recordings]:
    """Reads cells that hold what a request's `values` would: from JSON, Parquet or a data frame."""
    column = table[roles.values[0]]
    classes, ids = spell_labels(table, roles.label), row_ids(table, roles.id).tolist()
    if found := read_plain_lists(column, classes, ids):
        yield found
        return
    cells = column.to_pylist()
    cells = list(map(json.loads, cells)) if isinstance(column.type, pa.JsonType) else cells

    def parse_cell(row: int, cell: object) -> Series:
        try:
            series = parse_values(cell)
        except InputError as error:
            raise InputError(f"Row {row}: {error}") from None
        if series.categories:
            raise InputError(
                f"Row {row}: {quote_names(series.categories)} holds text. Give numbers."
            )
        return series

    parsed = zip(map(parse_cell, table.rows, cells), classes, ids, strict=True)
    for run in split_runs(parsed, lambda row: row[0].values, lambda row: row[0].names):
        series, *columns = zip(*run, strict=True)
        arrays = [each.values for each in series]
        yield Recordings.from_arrays(arrays, *columns, names=series[0].names)


def read_plain_lists(column: pa.Array, classes: Array, ids: list[Id]) -> Recordings | None:
    """Reads lists of numbers, or of equally long lists of them, all at once.

    Gives None for any other cells, or if one may be at fault.
    """
    if not hasattr(column, "value_lengths") or column.null_count:
        return None
    flat, lengths, channels = column.flatten(), as_numpy(column.value_lengths()), 1
    if hasattr(flat, "value_lengths") and len(flat) and not flat.null_count:
        if np.ptp(widths := as_numpy(flat.value_lengths())) or not 0 < widths[0] <= MAX_CHANNELS:
            return None
        flat, channels = flat.flatten(), int(widths[0])
    if not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
        return None
    values = as_numpy(flat.cast(pa.float64(), safe=False))
    if not lengths.all() or np.isinf(values).any():
        return None
    return Recordings.from_steps(values.reshape(-1, channels), lengths, classes, ids)


def group_channels(names: Sequence[str]) -> dict[str, list[int]]:
    """Gives the columns of each channel in x_1, x_2, y_1, y_2, or nothing for one channel."""
    groups: dict[str, dict[int, int]] = {}
    for place, name in enumerate(names):
        if not (found := NUMBERED.fullmatch(name)) or not found[1][:1].isalpha():
            return {}
        groups.setdefault(found[1].rstrip("_-. "), {})[int(found[2])] = place
    steps = {tuple(sorted(group)) for group in groups.values()}
    if len(groups) in (1, len(names)) or len(steps) > 1:
        return {}
    return {name: [group[step] for step in sorted(group)] for name, group in groups.items()}


def read_rows(table: Table, roles: Roles, expected: Expected, done: int = 0) -> Recordings:
    """Reads a table with one sequence a row, which follows `done` others."""
    names = list(roles.values)
    if not table.header and names[0] in table.columns:  # a later piece may have longer rows
        later = table.names[table.names.index(names[0]) :]
        names = [name for name in later if name not in roles.label + roles.id]
    faults: dict[int, str] = {}
    grid = parse_numbers(table, names, record_faults(faults, np.arange(len(table))))
    groups = group_channels(names)
    return Recordings.from_grid(
        grid[:, np.array(list(groups.values())).T] if groups else grid[..., None],
        read_labels(table, roles, expected),
        item_ids(table, roles.id, done),
        names=tuple(groups) or None,
        faults=faults,
    )


def read_steps(table: Table, roles: Roles, reading: Reading, expected: Expected) -> Recordings:
    """Reads one step a row. Sequences are in the order of their first rows, and steps by time."""
    codes, ids = encode_ids(table, roles.id)
    if roles.id and None in ids:
        row = table.rows[(codes == ids.index(None)).argmax()]
        raise InputError(f"Row {row} has no {quote_names(roles.id)}. Fill it in.")
    faults: dict[int, str] = {}
    values = parse_numbers(table, roles.values, record_faults(faults, codes))
    times = read_step_times(table.select(roles.time), reading) if roles.time else None
    moments = table.rows if times is None else times.instants
    rising = np.where(codes[1:] == codes[:-1], moments[1:] > moments[:-1], codes[1:] > codes[:-1])
    order = np.arange(len(table)) if rising.all() else np.lexsort((moments, codes))
    codes, moments, rows = codes[order], moments[order], table.rows[order]

    def repeat(row: int) -> str:
        return (
            f"Rows {rows[row]} and {rows[row + 1]} have the same {quote_names(roles.time)}. Delete "
            "one, or name the column that tells the sequences apart with --id."
        )

    repeats = np.flatnonzero((codes[1:] == codes[:-1]) & (moments[1:] == moments[:-1]))
    record_faults(faults, codes)(repeats, repeat)
    step_labels = read_labels(table, roles, expected, unified=True)[order]
    own, changing = find_own_labels(step_labels, codes, len(ids))
    found = Recordings.from_steps(
        values[order],
        np.bincount(codes),
        own,
        ids,
        step_labels=step_labels if changing else None,
        names=roles.values if table.header else None,
        times=times[order] if times is not None and times.dated else None,
        faults=faults,
    )
    found.roster.carried = copy_kept_cells(
        table, choose_kept_columns(table, reading, roles.id), order
    )
    found.carried_offsets = offsets_of(found.lengths)
    return found


def find_own_labels(step_labels: Array, sequences: Array, count: int) -> tuple[Array, bool]:
    """Gives each sequence's one label, or None; and whether any sequence has several."""
    filled = step_labels.astype(bool)
    given, owners = step_labels[filled], sequences[filled]
    own = np.full(count, None)
    own[owners] = given
    several = owners[given != own[owners]]
    own[several] = None
    return own, len(several) > 0


def read_step_times(table: Table, reading: Reading) -> Times:
    """Reads the times. Plain numbers stay as they are, however much they look like dates."""
    name, *others = table.names
    if others or reading.date_format or not holds_numbers(table[name]):
        return table_times(table, reading)
    steps = parse_numbers(table, [name])[:, 0]
    if np.isnan(steps).any():
        raise InputError(f"Row {table.rows[np.isnan(steps).argmax()]} has no {name!r}. Fill it in.")
    return Times.from_naive(steps)
