"""Texts and their labels, from a table or from a file with one text a line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeGuard

import numpy as np

from ..core.arrays import Array
from ..core.console import progress
from ..core.errors import InputError
from ..core.items import Corpus, Roster, Texts
from .cells import (
    choose_kept_columns,
    copy_kept_cells,
    item_ids,
    join_label_columns,
    join_labels,
    list_strings,
    spell_labels,
    split_labels,
    unify,
)
from .formats.delimited import COMMENT
from .formats.header import SAMPLE_ROWS, TITLE_ROWS
from .formats.reading import TABLE_SUFFIXES, holds_parts, read_pieces, read_table
from .formats.streams import find_format, format_suffix, open_text
from .numbers import holds_numbers
from .options import Body, Reading, Source
from .roles import (
    PROSE_LENGTH,
    TEXT_PAIRS,
    TEXTS,
    Roles,
    find_label_sets,
    find_prose,
    find_text_label,
    find_text_roles,
)
from .table import Remarks, Table, quote_names, simplify_name

PIECE_TEXTS = 4096
HEADER_LENGTH = 500  # characters of a line that show whether it holds names
SEPARATOR = re.compile(r"\t|[,;|](?=\S)|[,;|]$")  # in a sentence, a space follows
TEXT_NAME = re.compile(
    rf"(?i)(\w+[ _]){{0,2}}({'|'.join(TEXTS)}|feedback|body|description|question|answer|response"
    r"|title|subject|note|query|headline)s?|\w+"
)


def holds_text(source: Source, reading: Reading) -> bool:
    """Whether a classifier's data is texts, and not sequences."""
    if reading.text:
        return True
    if isinstance(source, Path) and not (
        holds_parts(source) if source.is_dir() else format_suffix(source) in TABLE_SUFFIXES
    ):
        return False
    table = next(read_pieces(source, reading))
    named = table.match(*TEXTS, *(first for first, _ in TEXT_PAIRS))
    if named and not holds_numbers(table[named]):
        return True
    # Recordings may carry a description, beside many more columns of numbers.
    numeric = sum(holds_numbers(table[name]) for name in table.names[:50])
    return bool(find_prose(table)) and numeric <= 3


def read_texts(source: Source, reading: Reading) -> Iterator[Texts]:
    """Yields the texts in pieces of bounded size. A file's warnings go to a piece's first text."""
    if not reading.text and holds_lines(source, reading.encoding):
        pieces = read_lines(source, reading.encoding)
    else:
        pieces = read_text_columns(source, reading)
    done, warned = 0, set[str]()
    for piece, remarks in pieces:
        if not done and isinstance(source, Path) and remarks.choices.keys() & {"sheet", "encoding"}:
            progress.print(piece.roster.layout)
        for kind in remarks.warnings.keys() - warned:
            piece.warn(kind, piece.places == 0, remarks.warnings[kind])
            warned.add(kind)
        piece.roster.first, done = done, done + len(piece)
        yield piece


def holds_lines(source: Source, encoding: str | None) -> TypeGuard[Path | Body]:
    """Whether a file or body has one text a line and no header, whatever it is called."""
    if not isinstance(source, Path | Body) or (isinstance(source, Path) and source.is_dir()):
        return False
    if (suffix := find_format(source)) not in (".txt", ".csv", ""):
        return False
    with open_text(source, encoding) as file:
        lines = list(filter(None, map(str.strip, islice(file, SAMPLE_ROWS))))
    if not lines:
        return False
    if suffix != ".txt":
        return not looks_like_table(lines)
    if isinstance(source, Body) and re.match(r'\{\s*("|$)', lines[0]):
        raise InputError("The body looks like JSON. Send `Content-Type: application/json`.")
    return not has_text_name(SEPARATOR.split(lines[0][:HEADER_LENGTH]))


def has_text_name(cells: Sequence[str]) -> bool:
    return any(simplify_name(cell.strip('"')) in TEXTS for cell in cells)


def looks_like_table(lines: Sequence[str]) -> bool:
    """Whether these lines have separators, quoting or a header, unlike a plain list of texts."""
    first = lines[0][:HEADER_LENGTH]
    spaced = re.split("[,;|] ", first)  # as in `text, label`
    quoted = (line for line in lines if line[0] == '"')
    return bool(
        2 * sum(bool(SEPARATOR.search(line)) for line in lines) >= len(lines)
        or any(has_text_name(SEPARATOR.split(line[:HEADER_LENGTH])) for line in lines[:TITLE_ROWS])
        or (has_text_name(spaced) and all(map(TEXT_NAME.fullmatch, spaced)))
        or TEXT_NAME.fullmatch(first)
        or COMMENT.match(first)
        or first.endswith("?")  # it may be a survey's question
        or any(line[-1] == '"' or line.count('"') % 2 for line in quoted)
    )


def read_lines(source: Path | Body, encoding: str | None) -> Iterator[tuple[Texts, Remarks]]:
    with open_text(source, encoding, remarks := Remarks()) as file:
        layout = f"Layout: {'; '.join(['one text a line', *remarks.describe()])}."
        lines = strip_lines(file)
        while len(texts := np.fromiter(islice(lines, PIECE_TEXTS), object)):
            yield Texts.from_columns(Roster(len(texts), layout=layout), texts), remarks


def read_text_columns(source: Source, reading: Reading) -> Iterator[tuple[Texts, Remarks]]:
    roles, names, done = None, None, 0
    for table in read_pieces(source, reading):
        roles = roles or find_text_roles(table, reading)
        names = names or choose_kept_columns(table, reading, roles.id)
        if table.header and not reading.text:
            check_header(table, roles.text[0], is_file=isinstance(source, Path | Body))
        table.remarks.choices.pop("decimal mark", None)
        layout = f"Layout: {'; '.join([roles.describe(), *table.remarks.describe()])}."
        for start in range(0, len(table), PIECE_TEXTS):
            piece = table.take(slice(start, start + PIECE_TEXTS))
            ids, done = item_ids(piece, roles.id, done), done + len(piece)
            roster = Roster(len(piece), ids, layout=layout, carried=copy_kept_cells(piece, names))
            yield Texts.from_columns(roster, *take_texts(piece, roles)), table.remarks


def take_texts(table: Table, roles: Roles) -> list[Array]:
    """Takes the column of texts, and that of their pairs if there is one."""
    return [np.array(list_strings(table[name]), object) for name in (*roles.text, *roles.pair)]


def strip_lines(file: Iterable[str]) -> Iterator[str]:
    """Strips each line up to the last with text. Blank ones stay, so an id is a line's number."""
    blanks = 0
    for line in map(str.strip, file):
        if line:
            yield from [""] * blanks + [line]
        blanks = 0 if line else blanks + 1


def check_header(table: Table, name: str, *, is_file: bool) -> None:
    """Refuses a header that may well be the first text, and warns of one that might be."""
    row = f"The first row, {quote_names([name])},"
    if " " in name and len(name) > 2 * PROSE_LENGTH:
        raise InputError(
            f"{row} could be a text or a column's name. "
            "Put a header such as `text` above it, or name the column with --text."
        )
    if is_file and len(table.columns) == 1 and simplify_name(name) not in TEXTS:
        advice = "If it is a text, put `text` above it."
        table.remarks.warn("header", f"{row} was read as a header. {advice}")


def read_labelled_texts(
    source: Source, reading: Reading, *, multi_label: bool = False, known: Sequence[str] = ()
) -> Corpus:
    """Reads texts and their labels, which with `multi_label` are joined sets.

    `known` are a model's labels.
    """
    for header in (None, False):
        table = read_table(source, reading, header=header)
        columns = find_text_roles(table, reading, labelled=True)
        if multi_label:
            taken = (*columns.text, *columns.pair, *columns.id)
            label = find_label_sets(table, reading.label, taken, known)
            table = join_label_columns(table, label)
        else:
            label = find_text_label(table, reading, columns)
        given = spell_labels(table, label[:1] if multi_label else label).tolist()
        first = join_labels(split_labels(label[0])) if multi_label else label[0]
        if not table.header or reading.label or len(label) > 1 or first not in given:
            break  # otherwise that "header" is the first example
    paired = f", paired with {columns.pair[0]!r}" if columns.pair else ""
    notes = [f"Texts are in {columns.text[0]!r}{paired}, and labels in {quote_names(label)}."]
    notes += table.remarks.sentences()
    names = given if multi_label else unify((name and name.strip() for name in given), notes.append)
    back = choose_kept_columns(table, reading, columns.id)
    texts, *pairs = take_texts(table, columns)
    corpus = Corpus(
        texts=texts,
        labels=np.array(names, object),
        ids=np.array(item_ids(table, columns.id, 0) or [None] * len(table), object),
        rows=table.rows,
        pairs=pairs[0] if pairs else None,
        id_type=back and back.id_type,
        notes=notes,
    )
    usable = np.fromiter(map(str.strip, texts), bool) & corpus.labels.astype(bool)
    if len(rows := table.rows[~usable]):
        notes.append(f"Left out {len(rows)} row(s) with no text or no label: {quote_names(rows)}.")
    return corpus.take(usable)
