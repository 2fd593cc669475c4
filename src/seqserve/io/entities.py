"""Texts with marked entities: CoNLL files, records with spans, and the tags that stand for them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, check_unicode
from .options import Reading, Source

OUTSIDE = "O"
TAG = re.compile(r"([BIESLU])[-_](.+)")
SPAN_FIELDS = ("entities", "spans", "ner_tags", "tags", "labels", "label")
LABEL_FIELDS = ("label", "type", "entity_group", "tag")
SPAN_FORM = '{"start": 0, "end": 5, "label": "city"}'


class Span(NamedTuple):
    start: int
    end: int  # the character after its last
    label: str


def split_tag(tag: str) -> tuple[str, str]:
    """Splits `B-city` into its prefix and its label. A bare label counts as `I-`."""
    found = TAG.fullmatch(tag)
    return (found[1], found[2]) if found else ("I", tag)


def list_entity_labels(tags: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(split_tag(tag)[1] for tag in tags if tag != OUTSIDE))


def group_tags(tags: Sequence[str], chosen: Array, owners: Array) -> tuple[Array, Array, Array]:
    """Joins tagged words into entities, in the BIO, IO, BIOES or BILOU scheme.

    Each word has a place in `tags`, and the number of its text. Gives each entity's first word, the
    word after its last, and its place in `list_entity_labels(tags)`.
    """
    places = {label: place for place, label in enumerate(list_entity_labels(tags))}
    prefixes, names = zip(*map(split_tag, tags), strict=True)
    labels = np.array([places.get(name, -1) for name in names])[chosen]
    opens, closes = (np.isin(prefixes, list(each))[chosen] for each in ("BSU", "ESLU"))
    breaks = np.ones(len(chosen) + 1, bool)
    breaks[1:-1] = opens[1:] | closes[:-1] | (np.diff(labels) != 0) | (np.diff(owners) != 0)
    edges = np.flatnonzero(breaks)
    named = labels[edges[:-1]] >= 0
    return edges[:-1][named], edges[1:][named], labels[edges[:-1]][named]


def join_words(words: Sequence[str], tags: Sequence[str]) -> tuple[str, list[Span]]:
    """Makes a text of tagged words, with a space between each two."""
    distinct, chosen = np.unique(tags, return_inverse=True)
    names = list_entity_labels(distinct.tolist())
    starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()
    found = zip(*group_tags(distinct.tolist(), chosen, 0 * chosen), strict=True)
    return " ".join(words), [Span(starts[a], starts[b] - 1, names[n]) for a, b, n in found]


def read_marked_texts(source: Source, reading: Reading) -> Corpus:
    """Reads a CoNLL file, or the records of a JSON file, a Parquet file or a data frame.

    Each text's label is the list of its spans, in order.
    """
    from .formats.json import JSON_SUFFIXES, json_values  # serving needs none of these
    from .formats.reading import COLUMNAR, read_table
    from .formats.streams import find_format

    records: Iterable[tuple[int, Any]]
    file = source if isinstance(source, Path) and not source.is_dir() else None
    if file and find_format(file) in JSON_SUFFIXES:
        records = json_values(file, reading.encoding)
    elif file and find_format(file) not in COLUMNAR:
        records, reading = read_conll(file, reading.encoding), Reading()
    else:
        table = read_table(source, reading)
        cells = zip(*(column.to_pylist() for column in table.columns.values()), strict=True)
        records = enumerate((dict(zip(table.names, row, strict=True)) for row in cells), 1)
    name, found = source if isinstance(source, Path) else "the table", []
    for number, record in records:
        try:
            text, spans = parse_record(record, reading)
            check_unicode(text)
        except InputError as error:
            raise InputError(f"Record {number:,} of {name}: {error}") from None
        id = record.get("id")
        if text.strip():
            found.append((text, spans, id if type(id) in (str, int) else None, number))
    if not any(spans for _, spans, _, _ in found):
        raise InputError(f"No text of {name} has an entity marked.")
    texts, labels, ids, rows = (np.fromiter(column, object) for column in zip(*found, strict=True))
    return Corpus(texts, labels, ids, rows)


def is_tag(cell: str) -> bool:
    return cell == OUTSIDE or bool(TAG.fullmatch(cell))


def is_comment(line: str) -> bool:
    """Tells `# text = ...` from a hashtag and its tag."""
    return line.startswith("#") and (" = " in line or not any(map(is_tag, line.split()[1:])))


def read_conll(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Reads a word and its tag from each line. A blank line ends a sentence.

    Of several columns of tags, the last is read. A first column that counts the words is skipped.
    """
    from .formats.streams import open_text

    with open_text(path, encoding) as file:
        lines = [
            (number, [cell.strip() for cell in line.split("\t" if "\t" in line else " ")])
            for number, line in enumerate((each.strip(" \r\n") for each in file), 1)
            if not is_comment(line)
        ]
    lines = [(n, [] if cells[0] == "-DOCSTART-" else cells) for n, cells in lines]
    tagged = next((cells for _, cells in lines if any(map(is_tag, cells[1:]))), None)
    if tagged is None:
        raise InputError(
            f"{path} has no tags such as B-city and O. A CoNLL file has a word and its tag on each "
            f'line, and a .jsonl file has {{"text": ..., "entities": [{SPAN_FORM}]}}.'
        )
    # From the end, since spaces may be doubled to align the columns.
    column = max(place for place, cell in enumerate(tagged) if is_tag(cell)) - len(tagged)
    sentences = [list(run) for filled, run in groupby(lines, lambda line: any(line[1])) if filled]
    counted = all(cells[0] == str(n) for rows in sentences for n, (_, cells) in enumerate(rows, 1))
    for rows in sentences:
        for number, cells in rows:
            if len(cells) <= -column or not cells[column]:
                raise InputError(
                    f"Line {number:,} of {path} has no word or no tag: {quote_value(cells)}."
                )
        words, tags = ([cells[place] for _, cells in rows] for place in (int(counted), column))
        yield rows[0][0], {"tokens": words, "tags": tags}


def parse_record(record: object, reading: Reading) -> tuple[str, list[Span]]:
    """Parses a `text` with its spans, or `tokens` with a tag for each."""
    fields = record if isinstance(record, Mapping) else {}
    names = (reading.label,) if reading.label else SPAN_FIELDS
    name = next((each for each in names if each in fields), None)
    marks = [] if fields.get(name) is None else fields[name]
    text, words = fields.get(reading.text or "text"), fields.get(reading.text or "tokens")
    if (
        name is None
        or not isinstance(marks, list)
        or not isinstance(text or words or "", str | list)
    ):
        raise InputError(
            f'it is {quote_value(record)}. It takes {{"text": ..., "entities": [{SPAN_FORM}]}}, or '
            "`tokens` and `tags`. --text and --label name other fields."
        )
    if isinstance(words, list) and marks and not isinstance(marks[0], Mapping | list):
        if len(marks) != len(words) or {*map(type, (*words, *marks))} != {str}:
            raise InputError(f"`{name}` takes a tag such as B-city or O for each of the words.")
        text, spans = join_words(words, marks)
    elif isinstance(text, str) or not marks:
        text = text if isinstance(text, str) else ""
        spans = sorted({parse_span(mark, text) for mark in marks})
    else:
        raise InputError("it has spans, and no `text`. Name the text's field with --text.")
    for one, other in pairwise(spans):
        if other.start < one.end:
            first, second = (quote_value(text[each.start : each.end]) for each in (one, other))
            raise InputError(f"the entities {first} and {second} overlap. Keep one of them.")
    return text, spans


def parse_span(mark: object, text: str) -> Span:
    """Parses an object or `[start, end, label]`, and leaves out the spaces at its ends."""
    if isinstance(mark, list) and len(mark) == 3:
        mark = dict(zip(Span._fields, mark, strict=True))
    fields: Mapping[str, Any] = mark if isinstance(mark, Mapping) else {}
    start, end = fields.get("start"), fields.get("end")
    label = next(filter(None, map(fields.get, LABEL_FIELDS)), None)
    if not (isinstance(start, int) and isinstance(end, int) and isinstance(label, str)):
        raise InputError(f"a span is {quote_value(mark)}. It takes {SPAN_FORM}.")
    covered = text[start:end]
    if not (0 <= start < end <= len(text) and covered.strip()):
        raise InputError(
            f"the span from {start} to {end} covers no word of a text of {len(text):,} characters."
        )
    if (stated := fields.get("text")) and str(stated).strip() != covered.strip():
        raise InputError(
            f"the span from {start} to {end} is {quote_value(covered)}, and not "
            f"{quote_value(stated)}. Count Unicode characters from 0, and end after the last one."
        )
    return Span(end - len(covered.lstrip()), start + len(covered.rstrip()), label)
