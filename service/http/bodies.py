"""From bytes to a validated request, with a message that names what is wrong."""

import codecs
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import parse_qs

import msgspec
from pydantic import BaseModel, ValidationError

from seqserve.data.errors import brief

from ..process.settings import MAX_CONTAINERS, MAX_NESTING
from .problems import HttpError

MAX_FINDINGS = 5
MAX_FIELDS = 64
LIST_PARAMETERS = ("quantiles", "target", "future")

Schema = TypeVar("Schema", bound=BaseModel)


def json_within(depth: int) -> Any:
    """A type for any JSON of at most this depth, so that the decoder stops at the limit."""
    scalar = bool | int | float | str | None
    if depth == 0:
        return scalar
    inner = json_within(depth - 1)
    return scalar | list[inner] | dict[str, inner]  # type: ignore[valid-type]


_decode = msgspec.json.Decoder(json_within(MAX_NESTING)).decode
_decode_field = msgspec.json.Decoder(json_within(MAX_NESTING - 1)).decode


def decode_object(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        fix = "Split the request, or send named channels in place of a list for each step."
        raise HttpError(413, f"The body has over {MAX_CONTAINERS:,} lists and objects. {fix}")
    try:
        document = _decode(body)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        if cause.startswith("Expected"):
            cause = f"The JSON is nested more than {MAX_NESTING} levels deep"
        place = place.strip("`").replace("$[...]", failing_field(body), 1)
        raise HttpError(422, f"{place or '$'}: {cause}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "Write a missing value as null, not as NaN or Infinity."
        if b"NaN" not in body and b"Infinity" not in body:
            hint = "Send JSON in UTF-8, or CSV with `Content-Type: text/csv`."
        raise HttpError(400, f"The body is not valid JSON ({error}). {hint}") from None
    if not isinstance(document, dict):
        raise HttpError(422, f"The body is {brief(document)}. It takes an object: see /docs.")
    if len(document) > MAX_FIELDS:
        raise HttpError(422, f"The body has {len(document):,} fields. See /docs for the few known.")
    return document


def failing_field(body: bytes) -> str:
    """msgspec's messages leave out the keys of an object."""
    name = "$"
    with suppress(ValueError, RecursionError):
        for name, value in msgspec.json.decode(body, type=dict[str, msgspec.Raw]).items():  # noqa: B007
            _decode_field(value)
    return name[:60]


def decode_query(query: bytes) -> dict[str, Any]:
    """A list is a repeated parameter; `quantiles` may also be separated by commas."""
    try:
        given = parse_qs(query.decode(errors="replace"), max_num_fields=1000)
    except ValueError:
        raise HttpError(400, "The query string has over 1,000 parameters.") from None
    if "quantiles" in given:
        given["quantiles"] = ",".join(given["quantiles"]).split(",")
    return {name: each if name in LIST_PARAMETERS else each[-1] for name, each in given.items()}


def validate(schema: type[Schema], fields: dict[str, Any], *, strict: bool = True) -> Schema:
    try:
        return schema.model_validate(fields, strict=strict)
    except ValidationError as error:
        findings = error.errors(include_url=False)[:MAX_FINDINGS]
    messages = []
    for finding in findings:
        first, *inner = finding["loc"]
        place = str(first)[:60] + "".join(
            f"[{part}]" if isinstance(part, int) else f".{part[:60]}"
            for part in inner
            if part not in ("str", "int")  # pydantic's names for the sides of a union
        )
        if finding["type"] == "extra_forbidden":
            known = "" if inner else f" The fields: {', '.join(schema.model_fields)}."
            messages.append(f"{place}: unknown field.{known}")
        elif finding["type"] == "missing":
            messages.append(f"{place}: this field is required.")
        else:
            messages.append(f"{place}: got {brief(finding['input'])}. {finding['msg']}.")
    raise HttpError(422, " ".join(messages))
