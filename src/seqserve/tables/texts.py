"""Texts and their labels, from a table or from a file with one text a line."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ..data.errors import InputError
from .delimited import open_text
from .numbers import holds_numbers
from .options import Reading, Source
from .spellings import unify
from .table import find_column, listed, match_column, read_chunks, read_table

TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "utterance", "tweet")
PAIR_NAMES = (
    ("text", "pair"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
)
LABEL_NAMES = ("label", "labels", "class", "category", "target", "sentiment", "intent", "y")
ID_NAMES = ("id", "idx", "index")
PROSE_LENGTH = 12  # mean characters, for a column with no telling name


@dataclass(frozen=True)
class TextColumns:
    text: str
    pair: str | None
    id: str | None

    def items(self, table: pd.DataFrame) -> list[dict[str, str]]:
        columns = {"text": self.text, "pair": self.pair, "id": self.id}
        cells = {key: spelled(table, name) for key, name in columns.items() if name}
        return [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]


@dataclass(frozen=True)
class LabelledTexts:
    items: list[dict[str, str]]
    labels: list[str]
    notes: list[str]  # the columns chosen, and the rows left out


def spelled(table: pd.DataFrame, name: str) -> list[str]:
    """A column's cells as strings; an empty one is ""."""
    if name not in table.columns:  # a later piece of a JSON Lines file
        return [""] * len(table)
    column = table[name].astype(object)
    return ["" if cell is None else str(cell) for cell in column.where(column.notna(), None)]


def prose_columns(table: pd.DataFrame) -> list[str]:
    """Columns of varied words, unlike numbers, dates, ids and labels."""
    found = []
    sample = table.iloc[:: max(1, len(table) // 200)]
    for name in sample.columns[:50]:
        cells = [cell for cell in sample[name] if isinstance(cell, str)]
        letters = sum(character.isalpha() for cell in cells for character in cell[:200])
        size = sum(len(cell[:200]) for cell in cells)
        worded = sum(" " in cell or not cell.isascii() for cell in cells) > len(cells) / 2
        varied = len(set(cells)) > len(cells) / 2 or size > PROSE_LENGTH * 2 * len(cells)
        if worded and varied and letters > size / 2:
            found.append(str(name))
    return found


def holds_text(table: pd.DataFrame, reading: Reading) -> bool:
    named = match_column(table, *TEXT_NAMES, *(first for first, _ in PAIR_NAMES))
    if reading.text or (named and not holds_numbers(table[named])):
        return True
    # Recordings may carry a description, beside many more columns of numbers.
    numeric = sum(holds_numbers(table[name]) for name in table.columns[:50])
    return bool(prose_columns(table)) and numeric <= 3


def choose_columns(table: pd.DataFrame, reading: Reading) -> TextColumns:
    id = find_column(table, reading.id) if reading.id else match_column(table, *ID_NAMES)
    pair = reading.pair and find_column(table, reading.pair)
    if reading.text:
        return TextColumns(find_column(table, reading.text), pair, id)
    for names in PAIR_NAMES:
        first, second = (match_column(table, name) for name in names)
        if first and second:
            return TextColumns(first, pair or second, id)
    if named := match_column(table, *TEXT_NAMES):
        return TextColumns(named, pair, id)
    taken = (pair, id, reading.label and find_column(table, reading.label))
    others = [str(name) for name in table.columns if name not in taken]
    prose = (
        others if len(others) == 1 else [name for name in prose_columns(table) if name in others]
    )
    if len(prose) != 1:
        raise InputError(
            f"It is unclear which of {listed(prose or table.columns)} holds the texts. "
            "Name it with --text, and the second sentence of a pair with --pair."
        )
    return TextColumns(prose[0], pair, id)


def choose_label(table: pd.DataFrame, reading: Reading, columns: TextColumns) -> str:
    if reading.label:
        return find_column(table, reading.label)
    others = table.drop(columns=[name for name in vars(columns).values() if name])
    if others.shape[1] == 1:
        return str(others.columns[0])
    if named := match_column(others, *LABEL_NAMES):
        return named
    raise InputError(
        f"It is unclear which of {listed(table.columns)} holds the labels. Name it with --label."
    )


def read_texts(source: Source, reading: Reading) -> Iterator[dict[str, str]]:
    if isinstance(source, Path) and source.suffix.lower() == ".txt" and not reading.text:
        try:
            with open_text(source) as lines:
                yield from ({"text": line.strip()} for line in lines if line.strip())
        except UnicodeDecodeError:
            raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
        return
    columns = None
    for chunk in read_chunks(source):
        columns = columns or choose_columns(chunk, reading)
        if chunk.attrs["header"] and " " in columns.text and len(columns.text) > 2 * PROSE_LENGTH:
            check_header(columns.text, reading)
        yield from columns.items(chunk)


def check_header(name: str, reading: Reading) -> None:
    if not reading.text:
        raise InputError(
            f"The first row, {listed([name])}, could be a text or a column's name. "
            "Put a header such as `text` above it, or name the column with --text."
        )


def read_labelled_texts(path: Path, reading: Reading) -> LabelledTexts:
    table = read_table(path, text=True)
    columns = choose_columns(table, reading)
    label = choose_label(table, reading, columns)
    if table.attrs["header"] and not reading.label and label in spelled(table, label):
        table = read_table(path, text=True, header=False)  # that "header" is the first example
        columns = choose_columns(table, reading)
        label = choose_label(table, reading, columns)
    paired = f", paired with {columns.pair!r}" if columns.pair else ""
    notes = [f"Texts are in {columns.text!r}{paired}, and labels in {label!r}."]
    items = columns.items(table)
    labels = unify(map(str.strip, spelled(table, label)), notes.append)
    usable = [bool(item["text"].strip() and name) for item, name in zip(items, labels, strict=True)]
    if not all(usable):
        rows = [row for row, keep in zip(table.index, usable, strict=True) if not keep]
        notes.append(f"Left out {len(rows)} row(s) with no text or no label: {listed(rows)}.")
    return LabelledTexts(
        [item for item, keep in zip(items, usable, strict=True) if keep],
        [name for name, keep in zip(labels, usable, strict=True) if keep],
        notes,
    )
