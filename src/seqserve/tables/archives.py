"""The text formats of the UCR and UEA archives: `.ts` and `.arff`."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ..data.arrays import Floats
from ..data.errors import InputError, brief
from .delimited import open_text
from .example import Example, Expected, regression_error
from .numbers import is_missing

Lines = Iterator[tuple[int, str]]

STAMPED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")
ATTRIBUTE = re.compile(r"""('[^']*'|"[^"]*"|[^\s{]+)\s*(.*)""")


def content_lines(path: Path) -> Lines:
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, 1):
                if (line := line.strip()) and line[0] not in "#%":
                    yield number, line
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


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
        if name.lower() == "@data":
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
    lines = content_lines(path)
    tags = {name: value.split() for name, value in read_tags(path, lines)}
    on = {name for name, words in tags.items() if words and words[0].lower() == "true"}
    if "targetlabel" in on and expected.labelled:
        raise regression_error(path)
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


def arff_cells(line: str) -> list[str]:
    quote = '"' if '"' in line and "'" not in line else "'"
    if line[0] == quote:  # one long cell, which can pass the csv module's size limit
        block, _, rest = line[1:].partition(quote)
        return [block, *(arff_cells("x" + rest)[1:] if rest.strip() else [])]
    cells = next(csv.reader([line], quotechar=quote, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def read_arff(path: Path, expected: Expected) -> Iterator[Example]:
    """One attribute a step, or one relational attribute with a line for each channel."""
    lines = content_lines(path)
    kinds: list[str] = []  # of the outer attributes
    nested = False
    for name, value in read_tags(path, lines):
        if name == "attribute" and not nested and (found := ATTRIBUTE.fullmatch(value)):
            kinds.append(found[2])
            nested = found[2].lower() == "relational"
        nested &= name != "end"
    nominal = [place for place, kind in enumerate(kinds) if kind.startswith("{")]
    if not nominal and expected.labelled:
        raise regression_error(path)
    relational = [place for place, kind in enumerate(kinds) if kind.lower() == "relational"]
    numeric = [n for n, kind in enumerate(kinds) if kind.lower() in ("numeric", "real", "integer")]
    if not relational and not numeric:
        raise InputError(f"{path} declares no numeric attribute. Declare one for each step.")
    for number, line in lines:
        where = f"Line {number} of {path}"
        try:
            cells = arff_cells(line)
        except csv.Error as error:
            raise InputError(f"{where} cannot be read ({error}). Check its quotes.") from None
        if len(cells) != len(kinds):
            raise InputError(
                f"{where} has {len(cells)} values, and the header has {len(kinds)} attributes. "
                "Write every value, with ? for a missing one."
            )
        if relational:
            channels = [part.split(",") for part in cells[relational[0]].split("\\n")]
        else:
            channels = [[cells[place] for place in numeric]]
        label = cells[nominal[-1]] if nominal and cells[nominal[-1]] != "?" else None
        yield Example(parse_case(channels, where), label)
