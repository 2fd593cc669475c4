"""Weka's ARFF: one attribute a step, or one relational attribute with a line for each channel."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import InputError, brief
from .archives import content_lines, parse_case, read_tags
from .example import Example, Expected, check_classes

QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
ATTRIBUTE = re.compile(rf"({QUOTED}|[^\s{{]+)\s*(.*)")
BEFORE_COMMENT = re.compile(rf"(?:{QUOTED}|[^%])*+")
CELL = re.compile(rf"(?:^|,)((?:{QUOTED}|[^,])*+)")
NUMERIC = re.compile(r"(numeric|real|integer)\b", re.IGNORECASE)  # a range may follow
WEIGHT = re.compile(r",\s*\{[^{}]*\}$")  # of an instance, which is not used
ESCAPED = re.compile(r"""\\(['"%\\])""")


def uncommented(line: str) -> str:
    found = BEFORE_COMMENT.match(line) if "%" in line else None
    return found[0].rstrip() if found else line


def split_cells(line: str) -> list[str]:
    """The cells between commas, still in their quotes."""
    if "'" not in line and '"' not in line:
        return line.split(",")
    return CELL.findall(" " + line)


def unquoted(cell: str) -> str:
    cell = cell.strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\""
    return ESCAPED.sub(r"\1", cell[1:-1]) if is_quoted else cell


def attribute_kinds(tags: list[tuple[str, str]]) -> list[str]:
    """The type of each outer attribute."""
    kinds = []
    nested = False
    for name, value in tags:
        if (
            name == "attribute"
            and not nested
            and (found := ATTRIBUTE.fullmatch(uncommented(value)))
        ):
            kinds.append(found[2])
            nested = found[2].lower() == "relational"
        nested &= name != "end"
    return kinds


def sparse_cells(line: str, zeros: list[str], where: str) -> list[str]:
    """`{1 0.5, 4 up}` gives only the cells that differ from `zeros`, by their index."""
    cells = zeros.copy()
    for entry in filter(str.strip, split_cells(line[1:].removesuffix("}"))):
        index, *value = entry.split(None, 1)
        if not (value and index.isdecimal() and len(index) < 10 and int(index) < len(cells)):
            raise InputError(
                f"{where} holds {brief(entry.strip())}. In a sparse line, write an attribute's "
                f"index, from 0 to {len(cells) - 1}, and then its value."
            )
        cells[int(index)] = value[0]
    return cells


def read_arff(path: Path, expected: Expected) -> Iterator[Example]:
    lines = content_lines(path, expected.encoding)
    kinds = attribute_kinds(read_tags(path, lines))
    nominal = [place for place, kind in enumerate(kinds) if kind.startswith("{")]
    relational = [place for place, kind in enumerate(kinds) if kind.lower() == "relational"]
    numeric = [place for place, kind in enumerate(kinds) if NUMERIC.match(kind)]
    if not nominal:
        check_classes(path, expected)
    targets = [numeric.pop()] if expected.numeric and expected.labelled and numeric else nominal
    if not relational and not numeric:
        raise InputError(f"{path} declares no numeric attribute. Declare one for each step.")
    # What a sparse line leaves out is 0, or a nominal attribute's first value.
    zeros = [split_cells(kind.strip("{}"))[0] if kind[:1] == "{" else "0" for kind in kinds]
    for number, line in lines:
        where, line = f"Line {number} of {path}", WEIGHT.sub("", uncommented(line))
        cells = sparse_cells(line, zeros, where) if line.startswith("{") else split_cells(line)
        if len(cells) != len(kinds):
            raise InputError(
                f"{where} has {len(cells)} values, and the header has {len(kinds)} attributes. "
                "Write every value, with ? for a missing one."
            )
        if relational:
            channels = [part.split(",") for part in unquoted(cells[relational[0]]).split("\\n")]
        else:
            channels = [[cells[place].strip(" '\"") for place in numeric]]
        label = unquoted(cells[targets[-1]]) if targets else "?"
        yield Example(parse_case(channels, where), None if label == "?" else label)
