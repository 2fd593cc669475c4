"""Texts and their labels, from a table or from a file with one text a line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from ..core.items import Roster, Texts
from .arrow import as_numpy, is_text
from .cells import labels, row_ids, strings, unify
from .formats.reading import TABLE_SUFFIXES, read_pieces, read_table
from .formats.streams import format_suffix, open_text
from .label_sets import join_labels, split_labels, with_label_sets
from .numbers import holds_numbers, is_empty
from .options import Body, Reading, Source
from .passthrough import carried_names, carry
from .roles import (
    TEXT_IDS,
    TEXT_LABELS,
    TEXT_PAIRS,
    TEXTS,
    Names,
    known_columns,
    other_columns,
    own_id,
    role_columns,
)
from .table import Table, listed, simple

PROSE_LENGTH = 12  # mean characters, for a column with no telling name
PIECE_TEXTS = 4096


@dataclass(frozen=True)
class TextColumns:
    text: str
    pair: str | None
    id: Names

    def describe(self) -> str:
        roles = {"text": [self.text], "pair": [self.pair] if self.pair else [], "id": self.id}
        parts = (f"{role}: {listed(names)}" for role, names in roles.items() if names)
        return f"Layout: {'; '.join(parts)}."


@dataclass(frozen=True)
class LabelledTexts:
    items: list[dict[str, str]]
    labels: list[str]
    notes: list[str]  # the columns chosen, and the rows left out
    rows: Sequence[int] = ()  # each item's number in the file


def prose_columns(table: Table) -> list[str]:
    """Columns of varied words, unlike numbers, dates, ids and labels."""
    found = []
    sample = table.select(name for name in table.names[:50] if is_text(table[name]))
    sample = sample.take(np.arange(0, len(table), max(1, len(table) // 200)))
    for name, column in sample.columns.items():
        cells = [cell[:200] for cell in strings(column) if cell]
        letters, size = sum(map(str.isalpha, "".join(cells))), sum(map(len, cells))
        worded = sum(" " in cell or not cell.isascii() for cell in cells) > len(cells) / 2
        varied = len(set(cells)) > len(cells) / 2 or size > PROSE_LENGTH * 2 * len(cells)
        if worded and varied and letters > size / 2:
            found.append(name)
    return found


def holds_text(source: Source, reading: Reading) -> bool:
    """Whether a classifier's data is texts, and not sequences."""
    if reading.text:
        return True
    if isinstance(source, Path) and not (
        source.is_file() and format_suffix(source) in TABLE_SUFFIXES
    ):
        return False
    table = next(read_pieces(source, reading))
    named = table.match(*TEXTS, *(first for first, _ in TEXT_PAIRS))
    if named and not holds_numbers(table[named]):
        return True
    # Recordings may carry a description, beside many more columns of numbers.
    numeric = sum(holds_numbers(table[name]) for name in table.names[:50])
    return bool(prose_columns(table)) and numeric <= 3


def choose_columns(table: Table, reading: Reading, *, labelled: bool = False) -> TextColumns:
    id = role_columns(table, reading.id, usual=TEXT_IDS)
    named_columns = filter(None, (reading.text, reading.pair, reading.label))
    id = id or own_id(table, map(table.match, named_columns), labelled=labelled)
    pair = reading.pair and table.find(reading.pair)
    if reading.text:
        return TextColumns(table.find(reading.text), pair, id)
    for names in TEXT_PAIRS:
        if found := known_columns(table, names):
            return TextColumns(found[0], pair or found[1], id)
    if named := table.match(*TEXTS):
        return TextColumns(named, pair, id)
    others = other_columns(table, (pair, *id, *role_columns(table, reading.label)))
    prose = [name for name in prose_columns(table) if name in others]
    if not prose and len(others) == 1:
        column = table[others[0]]
        if simple(others[0]) in TEXT_LABELS or (holds_numbers(column) and not is_empty(column)):
            raise InputError(
                f"None of {listed(table.names)} seems to hold texts. Add the column of texts, "
                "or name it with --text."
            )
        prose = others
    if len(prose) != 1:
        raise InputError(
            f"It is unclear which of {listed(prose or table.names)} holds the texts. "
            "Name it with --text, and the second sentence of a pair with --pair."
        )
    return TextColumns(prose[0], pair, id)


def choose_label(table: Table, reading: Reading, columns: TextColumns) -> Names:
    if reading.label:
        return role_columns(table, reading.label)
    others = table.select(other_columns(table, (columns.text, columns.pair, *columns.id)))
    found = (
        tuple(others.names)
        if len(others.names) == 1
        else role_columns(others, None, usual=TEXT_LABELS)
    )
    if not found:
        raise InputError(
            f"It is unclear which of {listed(table.names)} holds the labels. Name it with --label."
        )
    return found


def read_texts(source: Source, reading: Reading) -> Iterator[Texts]:
    """In pieces of bounded size."""
    done = 0
    for texts, pairs, roster in text_columns(source, reading):
        roster.first = done
        yield Texts(
            roster=roster,
            places=np.arange(len(texts)),
            texts=np.array(texts, object),
            pairs=None if pairs is None else np.array(pairs, object),
        )
        done += len(texts)


def text_columns(
    source: Source, reading: Reading
) -> Iterator[tuple[list[str], list[str] | None, Roster]]:
    """The texts, pairs and roster of each piece."""
    if isinstance(source, Path) and format_suffix(source) == ".txt" and not reading.text:
        with open_text(source, reading.encoding) as file:
            lines = filter(None, map(str.strip, file))
            while texts := list(islice(lines, PIECE_TEXTS)):
                yield texts, None, Roster(len(texts))
        return
    columns = names = None
    for table in read_pieces(source, reading):
        columns = columns or choose_columns(table, reading)
        names = names or carried_names(table, reading, columns.id)
        check_header(table, columns.text, reading)
        if len(table.columns) == 1 and isinstance(source, Path | Body):  # blank lines hold no text
            table = table.take(np.flatnonzero(as_numpy(table[columns.text].is_valid())))
        for start in range(0, len(table), PIECE_TEXTS):
            piece = table.take(slice(start, start + PIECE_TEXTS))
            pairs = strings(piece[columns.pair]) if columns.pair else None
            ids = row_ids(piece, columns.id).tolist() if columns.id else None
            roster = Roster(len(piece), ids, layout=columns.describe(), carried=carry(piece, names))
            yield strings(piece[columns.text]), pairs, roster


def check_header(table: Table, name: str, reading: Reading) -> None:
    if table.header and not reading.text and " " in name and len(name) > 2 * PROSE_LENGTH:
        raise InputError(
            f"The first row, {listed([name])}, could be a text or a column's name. "
            "Put a header such as `text` above it, or name the column with --text."
        )


def read_labelled_texts(
    source: Source, reading: Reading, *, multi_label: bool = False, known: Sequence[str] = ()
) -> LabelledTexts:
    """With `multi_label`, each label is a joined set. `known` are a model's labels."""
    for header in (None, False):
        table = read_table(source, reading, header=header)
        columns = choose_columns(table, reading, labelled=True)
        if multi_label:
            taken = (columns.text, columns.pair, *columns.id)
            table, label = with_label_sets(table, reading.label, taken, known)
        else:
            label = choose_label(table, reading, columns)
        given = labels(table, label[:1] if multi_label else label).tolist()
        first = join_labels(split_labels(label[0])) if multi_label else label[0]
        if not table.header or reading.label or len(label) > 1 or first not in given:
            break  # otherwise that "header" is the first example
    paired = f", paired with {columns.pair!r}" if columns.pair else ""
    notes = [f"Texts are in {columns.text!r}{paired}, and labels in {listed(label)}."]
    cells = {"text": strings(table[columns.text])}
    if columns.pair:
        cells["pair"] = strings(table[columns.pair])
    if columns.id:
        cells["id"] = row_ids(table, columns.id).tolist()
    items = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    names = given if multi_label else unify((name and name.strip() for name in given), notes.append)
    usable = np.array(
        [bool(text.strip() and name) for text, name in zip(cells["text"], names, strict=True)]
    )
    if not usable.all():
        rows = table.rows[~usable]
        notes.append(f"Left out {len(rows)} row(s) with no text or no label: {listed(rows)}.")
    kept = list(compress(items, usable)), list(compress(names, usable))
    return LabelledTexts(*kept, notes, table.rows[usable].tolist())
