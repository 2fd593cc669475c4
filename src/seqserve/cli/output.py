"""Writes answers as they come: as a table, as JSON Lines, or as the service's reply."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, TypeVar

import msgspec
from typer import Option

from ..core.errors import InputError
from ..io.answers import Answers, answer_tables, replace_file
from ..io.writing import FORMATS, TableFormat

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Takes a stream, a reply whose list is empty, and the answers.
Writer = Callable[[BinaryIO, dict[str, Any], Iterable[Answers]], None]
Choice = TypeVar("Choice")

RECORDS_AT_ONCE = 1024
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdout.buffer) if path is None else replace_file(path)


def write_table(
    format: TableFormat, stream: BinaryIO, _: dict[str, Any], pieces: Iterable[Answers]
) -> None:
    format.write(stream, answer_tables(pieces, format.spelled))


def json_records(pieces: Iterable[Answers]) -> Iterator[bytes]:
    for answers in pieces:
        for start in range(0, len(answers), RECORDS_AT_ONCE):
            yield from map(msgspec.json.encode, answers.records(start, start + RECORDS_AT_ONCE))


def write_json_lines(stream: BinaryIO, _: dict[str, Any], pieces: Iterable[Answers]) -> None:
    stream.writelines(record + b"\n" for record in json_records(pieces))


def write_reply(stream: BinaryIO, reply: dict[str, Any], pieces: Iterable[Answers]) -> None:
    stream.write(msgspec.json.encode(reply).removesuffix(b"]}"))
    for place, record in enumerate(json_records(pieces)):
        stream.write((b",\n" if place else b"\n") + record)
    stream.write(b"\n]}\n")


WRITERS: dict[str, Writer] = {
    **{format.suffix: partial(write_table, format) for format in FORMATS},
    ".jsonl": write_json_lines,
    ".json": write_reply,
}


Output = Annotated[
    Path | None, Option(metavar="FILE", help=f"Takes {', '.join(WRITERS)}. By default, prints CSV.")
]


def choose_by_suffix(path: Path | None, choices: Mapping[str, Choice]) -> Choice:
    suffix = (path and path.suffix.lower()) or ".csv"
    if suffix not in choices:
        raise InputError(f"--output cannot write {suffix} files. Use {', '.join(choices)}.")
    return choices[suffix]


def choose_writer(path: Path | None) -> Writer:
    return choose_by_suffix(path, WRITERS)


def choose_format(path: Path) -> TableFormat:
    return choose_by_suffix(path, {format.suffix: format for format in FORMATS})


def check_apart(output: Path | None, *inputs: Path | None) -> None:
    if output and output.resolve() in (each.resolve() for each in inputs if each):
        raise InputError(f"--output would replace the input {output}. Choose another name.")


def save_figure(path: Path, figure: "Figure") -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot cannot write {path.name}. Use {', '.join(PLOT_SUFFIXES)}.")
    with warnings.catch_warnings(), replace_file(path) as file:
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
