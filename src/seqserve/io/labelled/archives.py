"""The `.ts` format of the UCR and UEA archives, and what ARFF shares with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...core.arrays import Floats
from ...core.errors import InputError, brief
from ..formats.streams import open_text
from ..numbers import is_missing
from .example import Example, Expected, check_classes

Lines = Iterator[tuple[int, str]]

STAMPED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")


def content_lines(path: Path, encoding: str | None) -> Lines:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if (line := line.strip()) and line[0] not in "#%":
                yield number, line


def read_tags(path: Path, lines: Lines) -> list[tuple[str, str]]:
    """The header's `@name value` lines. Leaves `lines` at the data."""
    tags: list[tuple[str, str]] = []
    for number, line in lines:
        if not line.startswith("@"):
            raise InputError(
                f"Line {number} of {path} is {brief(line)}, and comes before `@data`. "
                "Start a comment with %, or add the header."
            )
        name, *value = line.split(None, 1)
        if name.lower().partition("%")[0] == "@data":
            return tags
        tags.append((name[1:].lower(), "".join(value)))
    raise InputError(f"{path} has no `@data` line. Check that it was saved whole.")


def parse_cells(cells: Sequence[str]) -> Floats:
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([np.nan if is_missing(cell.strip()) else float(cell) for cell in cells])
    if np.isinf(values).any():
        raise ValueError("a value is infinite")
    return values


def parse_case(channels: Sequence[Sequence[str]], where: str) -> Floats:
    """[steps, channels]. Trailing missing values are padding."""
    try:
        columns = [parse_cells(cells) for cells in channels]
    except ValueError as error:
        raise InputError(f"{where}: {str(error)[:100]}. Write a number, or ? if missing.") from None
    values = np.full((max(map(len, columns)), len(columns)), np.nan)
    for place, column in enumerate(columns):
        values[: len(column), place] = column
    return without_padding(values)


def without_padding(values: Floats) -> Floats:
    filled = np.flatnonzero(~np.isnan(values).all(1))
    return values[: filled[-1] + 1] if len(filled) else values


def declared_label(label: str, declared: Sequence[str], where: str) -> str:
    if label in declared or not declared:
        return label
    for each in declared:
        if each.casefold() == label.casefold():
            return each
    raise InputError(
        f"{where} ends in {brief(label)}, and the header's labels are {brief(list(declared))}. "
        "End the line with one of them."
    )


def read_ts(path: Path, expected: Expected) -> Iterator[Example]:
    lines = content_lines(path, expected.encoding)
    tags = {name: value.split() for name, value in read_tags(path, lines)}
    on = {name for name, words in tags.items() if words and words[0].lower() == "true"}
    if "targetlabel" in on:
        check_classes(path, expected)
    for number, line in lines:
        where, label = f"Line {number} of {path}", None
        if "timestamps" in on:
            line = STAMPED_VALUE.sub(r"\1", line)
        parts = line.split(":")
        if on & {"classlabel", "targetlabel"}:
            if len(parts) < 2:
                raise InputError(f"{where} has no label. End it with a colon and the label.")
            label = declared_label(parts.pop().strip(), tags.get("classlabel", [])[1:], where)
        yield Example(parse_case([part.split(",") for part in parts], where), label)
