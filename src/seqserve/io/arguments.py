"""The arguments of commands and of Python's functions, as sources and records."""

import atexit
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeAlias, cast

from ..core.errors import InputError, quote_value
from ..core.record import SomeRecord, validate_record
from .options import Frame, NamedFrame, Reading, Source, is_table

SECOND_FILES = ("test", "future_file")
PIPED_JSON = {".jsonl": rb'\{\s?".*}\r?\n\{', ".json": rb'\s*(\{\s*"|\[\s*[\[{"])'}
Data: TypeAlias = str | PathLike[str] | Frame | tuple[Any, Any]


def as_source(data: Data, answers: str = "label") -> Source:
    """Makes a source of a path, a table or `(X, y)`, whose y becomes the column `answers`."""
    if isinstance(data, str | PathLike):
        return spool_pipe(Path(data))
    if isinstance(data, tuple) and len(data) == 2:
        from .formats.frames import labelled_table

        return cast(Frame, labelled_table(*data, answers))
    if not is_table(data):
        raise InputError(
            f"The data is {quote_value(data)}. It takes a path, a data frame, or (X, y)."
        )
    return data


def spool_pipe(path: Path) -> Path:
    """Copies standard input (`-`) or a pipe to a temporary file, since it is read more than once.

    Any other path comes back as it is.
    """
    if str(path) != "-" and not path.is_fifo():
        return path
    if str(path) == "-" and sys.stdin.isatty():
        raise InputError("`-` stands for standard input, and nothing is piped in. Name a file.")
    folder = mkdtemp(prefix="seqserve-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe:
        start = pipe.read(1 << 20)
        if not start.strip():
            raise InputError("Nothing was piped in. Check the command that writes to the pipe.")
        suffix = next((each for each, magic in PIPED_JSON.items() if re.match(magic, start)), "")
        copy = Path(folder, "stdin" + ("".join(path.suffixes) or suffix or ".csv"))
        with copy.open("wb") as file:
            file.write(start)
            shutil.copyfileobj(pipe, file)
    return copy


def split_keywords(
    keywords: Mapping[str, Any], record: type[SomeRecord]
) -> tuple[SomeRecord, Reading]:
    """Splits a caller's keywords into this record and the reading flags. None leaves one out."""
    given = {name: value for name, value in keywords.items() if value is not None}
    flags = {name: given.pop(name) for name in Reading.model_fields if name in given}
    if isinstance(flags.get("window"), bool):  # the route's option, and not a length
        given["window"] = flags.pop("window")
    return validate_with_tables(record, given), validate_with_tables(Reading, flags)


def validate_with_tables(record: type[SomeRecord], given: dict[str, Any]) -> SomeRecord:
    """Validates a record in which a second file, such as `test`, may be a table."""
    names = [name for name in SECOND_FILES if is_table(given.get(name))]
    if not names:
        return validate_record(record, given)
    checked = validate_record(record, given | dict.fromkeys(names))
    return checked.model_copy(update={name: NamedFrame(given[name], name) for name in names})
