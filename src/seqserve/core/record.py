"""The base of every typed setting and stored description."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import InputError, quote_value


class Record(BaseModel):
    """An immutable set of typed fields, in which a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def option(description: str, metavar: str, default: Any = None, *, flag: str | None = None) -> Any:
    """Makes a field that is also a flag. `metavar` stands for its value in `--help`."""
    extra: dict[str, Any] = {"metavar": metavar} | ({"flag": flag} if flag else {})
    return Field(default, description=description, json_schema_extra=extra)


SomeRecord = TypeVar("SomeRecord", bound=Record)


def validate_record(record: type[SomeRecord], keywords: Mapping[str, Any]) -> SomeRecord:
    """Makes a record from a caller's keywords. A mistake is an `InputError`."""
    try:
        return record.model_validate(keywords)
    except ValidationError as error:
        finding = error.errors()[0]
    name = finding["loc"][0] if finding["loc"] else record.__name__
    if finding["type"] == "extra_forbidden":
        known = ", ".join(record.model_fields)
        advice = f"The options: {known}." if known else "Leave it out."
        raise InputError(f"`{name}` does not apply here. {advice}")
    raise InputError(f"`{name}` is {quote_value(finding['input'])}. {finding['msg']}.")
