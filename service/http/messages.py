"""The messages of requests and replies: decoding and validating them, and writing JSON."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import parse_qs

import msgspec
import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from seqserve.core.errors import (
    OWN_CHECK,
    InputError,
    TooLargeError,
    quote_value,
    stop_if_abandoned,
)

from ..engine.limits import MAX_REPLY_BYTES, SLICE_NUMBERS

MAX_NESTING = 8  # levels of JSON lists and objects; the deepest valid request has 5
MAX_CONTAINERS = 2_000_000  # lists and objects in one body; each costs far more than its bytes
MAX_FINDINGS = 5
MAX_FIELDS = 64
HALF_PAIR = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.I)  # of UTF-16 surrogates

Schema = TypeVar("Schema", bound=BaseModel)


class Message(BaseModel):
    """The base of each request's and reply's schema."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class MalformedError(InputError):
    """A request whose bytes cannot be decoded: HTTP 400."""


def make_json_type(depth: int) -> Any:
    """Makes a type for any JSON of at most this depth, so that the decoder stops at the limit."""
    scalar = bool | int | float | str | None
    if depth == 0:
        return scalar
    inner = make_json_type(depth - 1)
    return scalar | list[inner] | dict[str, inner]  # type: ignore[valid-type]


_decode = msgspec.json.Decoder(make_json_type(MAX_NESTING)).decode
_decode_field = msgspec.json.Decoder(make_json_type(MAX_NESTING - 1)).decode


def decode_object(body: bytes) -> dict[str, Any]:
    body = body.removeprefix(codecs.BOM_UTF8)
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        fix = "Split the request, or send named channels in place of a list for each step."
        raise TooLargeError(f"The body has over {MAX_CONTAINERS:,} lists and objects. {fix}")
    try:
        document = _decode(body)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        if cause.startswith("Expected"):
            cause = f"The JSON is nested more than {MAX_NESTING} levels deep"
        place = place.strip("`").replace("$[...]", find_failing_field(body), 1)
        raise InputError(f"{place or '$'}: {cause}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = "Send JSON in UTF-8, or CSV with `Content-Type: text/csv`."
        if b"NaN" in body or b"Infinity" in body:
            hint = "Write a missing value as null, not as NaN or Infinity."
        if half := HALF_PAIR.search(body):
            hint = f"{half[0].decode()} is half of a character. Was a text cut within an emoji?"
        raise MalformedError(f"The body is not valid JSON ({error}). {hint}") from None
    if not isinstance(document, dict):
        raise InputError(f"The body is {quote_value(document)}. It takes an object: see /docs.")
    if len(document) > MAX_FIELDS:
        raise InputError(f"The body has {len(document):,} fields. See /docs for the few known.")
    return document


def find_failing_field(body: bytes) -> str:
    """Finds the field that cannot be decoded, which msgspec's messages leave out."""
    name = "$"
    with suppress(ValueError, RecursionError):
        for name, value in msgspec.json.decode(body, type=dict[str, msgspec.Raw]).items():  # noqa: B007
            _decode_field(value)
    return name[:60]


def decode_query(query: bytes) -> dict[str, list[str]]:
    try:
        return parse_qs(query.decode(errors="replace"), max_num_fields=1000)
    except ValueError:
        raise MalformedError("The query string has over 1,000 parameters.") from None


@cache
def find_list_fields(schema: type[BaseModel]) -> dict[str, str | None]:
    """Finds the fields that hold lists, each with the JSON type of its elements."""
    return {
        name: form.get("items", {}).get("type")
        for name, field in schema.model_json_schema()["properties"].items()
        for form in field.get("anyOf", [field])
        if form.get("type") == "array"
    }


def validate_parameters(schema: type[Schema], given: Mapping[str, Any]) -> Schema:
    """Validates values that may come as text, such as a query string's.

    A list is a repeated parameter, and one of numbers may also be separated by commas.
    """
    lists, fields = find_list_fields(schema), {}
    for name, value in given.items():
        values = value if isinstance(value, list) else [value]
        if name not in lists or value is None:
            fields[name] = values[-1] if values else value
        elif values == ["[]"]:
            fields[name] = []
        elif values and lists[name] in ("number", "integer"):
            fields[name] = ",".join(map(str, values)).split(",")
        else:
            fields[name] = values
    return validate(schema, fields, strict=False)


def validate(schema: type[Schema], fields: dict[str, Any], *, strict: bool = True) -> Schema:
    try:
        return schema.model_validate(fields, strict=strict)
    except ValidationError as error:
        findings = error.errors(include_url=False)[:MAX_FINDINGS]
    messages = []
    for finding in findings:
        first, *inner = finding["loc"] or ("$",)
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
            why = finding["msg"].removeprefix(OWN_CHECK)
            why = why[:1].upper() + why[1:]
            messages.append(f"{place}: got {quote_value(finding['input'])}. {why}.")
    raise InputError(" ".join(messages))


# Writing


class ReplyBuffer(io.BytesIO):
    """The body of a reply, which refuses to grow past the limit."""

    refused = False  # a writer that is cleaning up may then write again

    def write(self, data: Any) -> int:
        if self.tell() > MAX_REPLY_BYTES and not self.refused:
            self.refused = True
            raise TooLargeError(
                f"The reply is over {MAX_REPLY_BYTES:,} bytes. Split the request, or ask for "
                "Parquet, which is the smallest."
            )
        return super().write(data)


def to_list(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


encode = msgspec.json.Encoder(enc_hook=to_list).encode  # arrays and iterators become lists


def encode_each(entries: Iterable[object]) -> Iterator[msgspec.Raw]:
    """Encodes small entries whole, which is far quicker than letting `write_parts` open them."""
    return map(msgspec.Raw, map(encode, entries))


def encode_entries(entries: object) -> msgspec.Raw:
    """Encodes a list without its brackets, so that an iterator can yield many entries at once."""
    return msgspec.Raw(memoryview(encode(entries))[1:-1])


def encode_in_parts(value: object) -> bytes:
    """Encodes a large value part by part, since `encode` holds up every other thread."""
    write_parts(body := ReplyBuffer(), value)
    return body.getvalue()


def write_parts(body: ReplyBuffer, value: object, levels: int = 2) -> None:
    """Takes objects apart down to `levels`, slices lists and arrays, and follows iterators."""
    stop_if_abandoned()
    if isinstance(value, msgspec.Raw):
        body.write(value)
    elif isinstance(value, dict) and value and levels:
        for place, (name, inner) in enumerate(value.items()):
            body.write((b"," if place else b"{") + encode(name) + b":")
            write_parts(body, inner, levels - 1)
        body.write(b"}")
    elif isinstance(value, list | np.ndarray) and len(value):
        width = len(value[0]) if isinstance(value[0], list | np.ndarray) else 1
        step = max(1, SLICE_NUMBERS // max(1, width))
        slices = (value[start : start + step] for start in range(0, len(value), step))
        write_parts(body, map(encode_entries, slices))
    elif isinstance(value, Iterator):
        body.write(b"[")
        comma = b""
        for entry in value:
            body.write(comma)
            write_parts(body, entry)
            comma = b","
            del entry  # it may be large, and so may the next
        body.write(b"]")
    else:
        body.write(encode(value))
