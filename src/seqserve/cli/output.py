"""Where `--output` and `--plot` go: checks their paths, and writes answers as they come."""

import sys
import warnings
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec
import pyarrow as pa

from ..core.errors import InputError
from ..io.answers import Answers, answer_tables
from ..io.writing import BY_SUFFIX, replace_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUFFIXES = (*BY_SUFFIX, ".jsonl", ".json")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
RECORDS_AT_ONCE = 1024


def check_output(path: Path | None, *inputs: Path | None, takes: Collection[str] = SUFFIXES) -> str:
    """Refuses an output of an unknown kind, or one that is an input too. Gives its suffix."""
    suffix = (path and path.suffix.lower()) or ".csv"
    if suffix not in takes:
        raise InputError(f"--output cannot write {suffix} files. Use {', '.join(takes)}.")
    if path and path.resolve() in (each.resolve() for each in inputs if each):
        raise InputError(f"--output would replace the input {path}. Choose another name.")
    return suffix


def open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    return nullcontext(sys.stdout.buffer) if path is None else replace_file(path)


def write_rows(path: Path, tables: Iterable[pa.Table]) -> None:
    with replace_file(path) as stream:
        BY_SUFFIX[check_output(path)].write(stream, tables)


def write_answers(
    stream: BinaryIO, suffix: str, reply: dict[str, Any], pieces: Iterable[Answers]
) -> None:
    """Writes a table, JSON Lines, or the service's `reply`, whose last field is an empty list."""
    records = (
        msgspec.json.encode(record)
        for answers in pieces
        for start in range(0, len(answers), RECORDS_AT_ONCE)
        for record in answers.records(start, start + RECORDS_AT_ONCE)
    )
    if format := BY_SUFFIX.get(suffix):
        format.write(stream, answer_tables(pieces, format.spelled))
    elif suffix == ".jsonl":
        stream.writelines(record + b"\n" for record in records)
    else:
        stream.write(msgspec.json.encode(reply).removesuffix(b"]}"))
        for place, record in enumerate(records):
            stream.write((b",\n" if place else b"\n") + record)
        stream.write(b"\n]}\n")


def save_figure(path: Path, figure: "Figure") -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot cannot write {path.name}. Use {', '.join(PLOT_SUFFIXES)}.")
    with warnings.catch_warnings(), replace_file(path) as file:
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
