"""`--config FILE.toml`: a user's changes to the defaults."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from seqserve.data.errors import InputError, describe_invalid
from seqserve.data.record import Record

TABLES = ("model", "encoder", "training")

Settings = dict[str, dict[str, Any]]
R = TypeVar("R", bound=Record)


def read_settings(path: Path | None) -> Settings:
    """Every name in `TABLES` is a key of the result."""
    try:
        given = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    for name, table in given.items():
        if name not in TABLES or not isinstance(table, dict):
            raise InputError(f"{path}: put `{name}` under [model], [encoder] or [training].")
    return {name: given.get(name, {}) for name in TABLES}


def override(record: R, table: Mapping[str, Any]) -> R:
    """A validated copy with the table's values. None keeps a value as it is."""
    fields = type(record).model_fields
    if unknown := sorted(table.keys() - fields.keys()):
        raise InputError(f"There is no setting `{unknown[0]}`. Choose from: {', '.join(fields)}.")
    changes = {name: value for name, value in table.items() if value is not None}
    try:
        return record.model_validate({**dict(record), **changes})
    except ValidationError as error:
        raise InputError(f"A setting does not fit. {describe_invalid(error)}.") from error
