"""JSON Lines, and the ways in which one JSON document holds a table."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import InputError
from ..table import Table, check_padding, column_names
from .frames import from_cells
from .streams import format_suffix, open_text

JSON_LINES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (".json", *JSON_LINES)
REQUEST_LISTS = ("sequences", "texts")
BARE_NAMES: dict[type, str] = {list: "values", str: "text"}  # of the column of bare values
PIECE_RECORDS = 10_000


def json_values(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Gives each record's number and value. JSON Lines are often saved as `.json` too."""
    if format_suffix(path) not in JSON_LINES:
        with open_text(path, encoding) as file:
            text = file.read()
        try:
            return enumerate(find_records(json.loads(text)), 1)
        except (ValueError, RecursionError) as error:
            if getattr(error, "msg", None) != "Extra data":
                fix = "Check that it was saved whole."
                raise InputError(f"{path} is not JSON ({error}). {fix}") from None
    return parse_lines(path, encoding)


def parse_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        for line, text in enumerate(file, 1):
            if text.strip():
                try:
                    yield line, json.loads(text)
                except (ValueError, RecursionError) as error:
                    raise InputError(
                        f"Line {line} of {path} is not JSON ({error}). Put one value on each line."
                    ) from None


def find_records(document: Any) -> list[Any]:
    """Finds the records in a list, a list under a key such as `data`, or pandas' columns."""
    if isinstance(document, list):
        return [
            each if isinstance(each, dict) else {BARE_NAMES.get(type(each), "y"): each}
            for each in document
        ]
    if not isinstance(document, dict) or not document:
        return []
    for name in REQUEST_LISTS:
        if isinstance(document.get(name), list):
            return find_records(document[name])
    lists = [each for each in document.values() if isinstance(each, list)]
    if len(lists) == 1 and all(isinstance(each, dict) for each in lists[0]):
        return list(lists[0])
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list) and {*map(type, rows)} == {list}:
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if len(lists) == len(document) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    if all(isinstance(each, dict) for each in document.values()):
        return join_by_index(document)
    return [document]


def join_by_index(columns: dict[str, dict[str, Any]]) -> list[Any]:
    """Makes records of {column: {index: cell}}. An index that does not count rows holds times."""
    records: dict[str, dict[str, Any]] = {}
    for name, cells in columns.items():
        for index, cell in cells.items():
            records.setdefault(index, {})[name] = cell
    if all(index.isdecimal() and len(index) < 8 for index in records):
        return list(records.values())
    return [{"time": index} | record for index, record in records.items()]


def request_items(source: object, encoding: str | None) -> Iterator[Any] | None:
    """Gives the items of a JSON file that spells them as a request does; None for a table."""
    if not isinstance(source, Path) or format_suffix(source) not in JSON_SUFFIXES:
        return None
    items = (item for _, item in json_values(source, encoding))
    head = list(islice(items, 1))
    is_table = not head or (isinstance(head[0], dict) and "values" not in head[0])
    return None if is_table else chain(head, items)


def read_json(path: Path, encoding: str | None, blank: Table) -> Iterator[Table]:
    lines = json_values(path, encoding)
    while records := dict(islice(lines, PIECE_RECORDS)):
        for line, record in records.items():
            if not isinstance(record, dict):
                raise InputError(f'Line {line} of {path} is not an object. Write {{"name": ...}}.')
        keys = list(dict.fromkeys(key for record in records.values() for key in record))
        check_padding(len(records), len(keys), sum(map(len, records.values())))
        columns = [from_cells([record.get(key) for record in records.values()]) for key in keys]
        if named := dict(zip(column_names(keys), columns, strict=True)):
            yield replace(blank, columns=named, rows=np.array(list(records)))
