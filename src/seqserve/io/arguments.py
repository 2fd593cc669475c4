"""The arguments of Python's functions, as the sources and records that the commands have."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, cast

from ..core.errors import InputError, brief
from ..core.record import SomeRecord, validated
from .options import Frame, Reading, Source, is_table

SECOND_FILES = ("test", "future_file")
Data: TypeAlias = str | PathLike[str] | Frame | tuple[Any, Any]


def as_source(data: Data, answers: str = "label") -> Source:
    """From a path, a table or `(X, y)`, whose y becomes the column `answers`."""
    if isinstance(data, str | PathLike):
        return Path(data)
    if isinstance(data, tuple) and len(data) == 2:
        from .formats.frames import labelled_table

        return cast(Frame, labelled_table(*data, answers))
    if not is_table(data):
        raise InputError(f"The data is {brief(data)}. It takes a path, a data frame, or (X, y).")
    return data


def split_keywords(
    keywords: Mapping[str, Any], record: type[SomeRecord]
) -> tuple[SomeRecord, Reading]:
    """A caller's keywords as this record and the reading flags. None leaves one out."""
    given = {name: value for name, value in keywords.items() if value is not None}
    flags = {name: given.pop(name) for name in Reading.model_fields if name in given}
    return with_tables(record, given), with_tables(Reading, flags)


def with_tables(record: type[SomeRecord], given: dict[str, Any]) -> SomeRecord:
    """As `validated`, but a second file, such as `test`, may be a table too."""
    names = [name for name in SECOND_FILES if is_table(given.get(name))]
    if not names:
        return validated(record, given)
    from .formats.frames import as_body

    checked = validated(record, given | dict.fromkeys(names))
    return checked.model_copy(update={name: as_body(given[name], name) for name in names})
