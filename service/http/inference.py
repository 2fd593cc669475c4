"""`POST /classify`, `POST /forecast` and every other route of the library, with their replies."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import quote

from pydantic import BaseModel, Field, SkipValidation, create_model

from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Inputs
from seqserve.io.answers import WarningSummary, answer_tables, skip_empty
from seqserve.io.options import ARROW, CSV, TABLE_TYPES, Body, Reading
from seqserve.model import Model
from seqserve.task import Route

from ..engine.limits import JSON, MAX_REPLY_BYTES, Outcome, Question
from ..engine.loaded import LoadedModel
from ..settings import HttpSettings
from .calls import JSON_HEADERS, Call, Headers, Reply
from .gateway import HttpError, choose_table_type, encode_headers
from .messages import (
    Message,
    ReplyBuffer,
    decode_object,
    decode_query,
    encode,
    encode_entries,
    encode_in_parts,
    validate,
    validate_parameters,
)

UNPACKED_TABLE = 4  # Parquet, Arrow and Excel may hold this many times the limit on a body
KEPT_BYTES = 1024  # of the options of a request, that are validated only the first time
MAX_ECHOED_ITEMS = 1_000_000  # the page lists every text of a file; a reply's bytes have a limit


# Requests. Items are only described here: the library checks them.


Channel = list[float | None]
Columns = dict[str, Channel | list[str | None]]
Values = Channel | list[Channel] | Columns


class SequenceItem(Message):
    values: Values = Field(description="One channel, steps of channels, or named channels.")
    id: str | int | None = Field(None, description="Echoed in the answer.")
    timestamps: list[str] | list[float] | None = Field(None, description="One for each step.")
    future: Columns | None = Field(None, description="Covariates known over the horizon.")
    static: dict[str, float | str | None] | None = Field(
        None, description="Columns that are fixed for the series, such as its store."
    )
    holidays: str | None = Field(None, description="For /forecast: this series' own country.")
    state: str | None = Field(None, description="For /anomalies: from the series' last answer.")


class TextItem(Message):
    text: str
    pair: str | None = None
    id: str | int | None = None


class ImageItem(Message):
    image: str = Field(description="A file in base64.")
    id: str | int | None = None


Sequences = Annotated[
    list[SkipValidation[Channel | list[Channel] | SequenceItem]], Field(min_length=1)
]
Texts = Annotated[list[SkipValidation[str | TextItem]], Field(min_length=1)]
Images = Annotated[list[SkipValidation[str | ImageItem]], Field(min_length=1)]
ITEM_FIELDS = {
    "sequences": (Sequences | None, None),
    "texts": (Texts | None, None),
    "images": (Images | None, Field(None, description="Files in base64, never URLs.")),
}


class ModelRequest(BaseModel, defer_build=True):
    model: str | None = Field(None, description="Optional when one model fits or is the default.")
    version: str | int | None = Field(None, description="By default the one being served.")


@cache
def make_request_schema(route: Route) -> type[Any]:
    """Makes a subclass of the route's options, with the model's name and the items."""
    items: dict[str, Any] = {field: ITEM_FIELDS[field] for field in route.item_fields}
    name = f"{route.name.title()}Request"
    return create_model(name, __base__=(route.options, ModelRequest), **items)


# A request may never name a file of the server's.
READING_FIELDS: dict[str, Any] = {
    name: Annotated[field.annotation, field]
    for name, field in Reading.model_fields.items()
    if Path not in (field.annotation, *get_args(field.annotation))
}
TableQuery: type[Any] = create_model(
    "TableQuery",
    __base__=Message,
    **READING_FIELDS,
    future_bytes=(
        int,
        Field(0, ge=0, description="This many bytes at the body's end are `--future-file`."),
    ),
    echo=(
        int,
        Field(
            0, ge=0, le=MAX_ECHOED_ITEMS, description="Return this many items as they were read."
        ),
    ),
    echo_from=(int, Field(0, ge=0, le=10**9, description="The first item to echo, from 0.")),
)


class Inference:
    """The handler of one route."""

    def __init__(self, route: Route, settings: HttpSettings) -> None:
        self._route = route
        self._schema = make_request_schema(route)
        self._schema.model_rebuild()  # so that the first request does not wait for it
        self._recall_question = lru_cache(256)(self._read_question)
        self._table_limit = UNPACKED_TABLE * settings.body_limit(table=True)

    async def __call__(self, call: Call) -> Reply:
        echo, table_type = range(0), choose_table_type(call.headers.get(b"accept", b""))
        if call.media_type == JSON:
            loaded, outcome = await self._answer_json(call, table_type or JSON)
        elif call.media_type in TABLE_TYPES:
            loaded, outcome, echo = await self._answer_table(call, table_type or JSON)
        else:
            known = ", ".join((JSON, *TABLE_TYPES))
            raise HttpError(
                415, f"Content-Type is {quote_value(call.media_type)}. Send one of: {known}."
            )
        if table_type:
            write = partial(write_table_reply, outcome, loaded.model, table_type)
        elif outcome.light:
            return encode(loaded.model.reply(self._route, outcome.list_records())), JSON_HEADERS
        else:
            write = partial(write_long_reply, outcome, loaded.model, self._route, echo)
        return await loaded.write_reply(outcome, write)

    async def _answer_json(self, call: Call, reply_type: str) -> tuple[LoadedModel, Outcome]:
        fields, items = decode_object(call.body), []
        for field in self._route.item_fields:
            if (given := fields.get(field)) and type(given) is list:
                items, fields[field] = given, [None]  # the library checks the items
        rest = encode(fields)
        is_short = len(rest) + len(call.query) <= KEPT_BYTES
        read = self._recall_question if is_short else self._read_question
        question, field = read(rest, call.query)
        loaded = await self._load(call, question.options, field, items[0])
        return loaded, await call.answer(question, items, call.size, reply_type)

    def _read_question(self, body: bytes, query: bytes) -> tuple[Question, str]:
        """Validates a JSON request's options. Also gives the field that holds its items."""
        route, fields = self._route, decode_object(body)
        lists = [field for field in route.item_fields if fields.get(field)]
        if query:
            given = validate_parameters(self._schema, decode_query(query))
            fields = given.model_dump(exclude_unset=True) | fields
        request = validate(self._schema, fields)
        if len(lists) != 1:
            known = " or ".join(f"`{field}`" for field in route.item_fields)
            raise InputError(f"The body takes one list of items, as {known}.")
        return Question.of(route, request), lists[0]

    async def _answer_table(
        self, call: Call, reply_type: str
    ) -> tuple[LoadedModel, Outcome, range]:
        given: dict[str, Any] = decode_query(call.query)
        flags = {name: given.pop(name) for name in TableQuery.model_fields if name in given}
        if flags.get("window") in (["true"], ["false"]):  # as in JSON: an answer for each item
            given["window"] = flags.pop("window") == ["true"]
        query: Any = validate_parameters(TableQuery, flags)
        request = validate_parameters(self._schema, given)
        reading = validate(
            Reading, query.model_dump(include=set(Reading.model_fields)), strict=False
        )
        request, reading = request.share_flags(reading)
        loaded = await self._load(call, request, "texts" if reading.text else None)
        if not loaded.model.task.reads_tables:
            raise HttpError(415, f"{loaded.name} takes `{loaded.field}` in a JSON body.")
        table = Body(call.body, call.media_type, call.charset, self._table_limit)
        if size := query.future_bytes:
            if size >= len(call.body):
                raise InputError(f"future_bytes: got {size}, and the body has {len(call.body)}.")
            future = replace(table, data=call.body[-size:], name="`future_file`")
            table = replace(table, data=call.body[:-size])
            reading = reading.model_copy(update={"future_file": future})
        question = Question.of(self._route, request)
        call.outcome = outcome = await loaded.answer_table(question, table, reading, reply_type)
        return loaded, outcome, range(query.echo_from, query.echo_from + query.echo)

    async def _load(
        self, call: Call, request: Any, field: str | None, first_item: object = None
    ) -> LoadedModel:
        registry, route, name = call.registry, self._route.name, request.model
        if name is None and vars(request).get("candidate_labels"):
            name = registry.find_for_candidates().name
        if request.version is None:
            return await call.load(registry.choose(route, field, name), None, first_item)
        # Another version's route may differ from the current one's.
        listing = registry.find_fitting(route, field) if name is None else registry.find_named(name)
        loaded = await call.load(listing, str(request.version))
        if route not in loaded.model.routes or field not in (None, loaded.field):
            takes = f"`{loaded.field}` on /{loaded.model.task.route}"
            raise InputError(f"version: version {request.version} of {loaded.name} takes {takes}.")
        return loaded


# Replies


MAX_WARNING_BYTES = 3000  # proxies refuse a head of over 4 KiB


def write_long_reply(outcome: Outcome, model: Model, route: Route, echo: range) -> Reply:
    """Writes JSON, with only a slice of the answers as Python objects at a time."""
    slices = outcome.slice_records()
    if route.bare:
        reply = model.reply(route, [record for some in slices for record in some])
    else:
        entries = (some.pop() if len(some) == 1 else encode_entries(some) for some in slices)
        reply = model.reply(route, []) | {route.reply_field: entries}
    if echo:
        reply["inputs"] = (item for inputs in outcome.inputs for item in echo_items(inputs, echo))
        reply["layout"] = outcome.inputs[0].roster.layout
    return encode_in_parts(reply), JSON_HEADERS


def write_table_reply(outcome: Outcome, model: Model, media_type: str) -> Reply:
    """Writes the answers as a table. Headers name the model, and sum up warnings and skips."""
    from seqserve.io.writing import BY_MEDIA_TYPE

    format = BY_MEDIA_TYPE[media_type]
    summary = WarningSummary()
    for answers in outcome.answers:
        summary.add(answers)
    tables = skip_empty(answer_tables(outcome.answers, format.spelled, MAX_REPLY_BYTES))
    if media_type == ARROW and summary.lines():  # uncut, for `seqserve.connect`
        notes = {summary.KEY: summary.encode()}
        tables = (table.replace_schema_metadata(notes) for table in tables)
    format.writer(body := ReplyBuffer(), tables)  # `write` would drop an empty table's notes
    content_type = f"{CSV}; charset=utf-8" if media_type == CSV else media_type
    return body.getvalue(), make_headers(content_type, model, summary)


def make_headers(content_type: str, model: Model, summary: WarningSummary) -> Headers:
    """Makes the headers of a reply whose body has no place for the model or for warnings."""
    headers = {
        "content-type": content_type,
        "seqserve-model": quote(model.bundle.name),
        "seqserve-version": model.bundle.version,
    }
    if lines := summary.lines():
        headers["seqserve-warnings"] = encode_header_list(lines)
    return encode_headers(headers)


def encode_header_list(lines: list[str]) -> str:
    """Encodes a JSON list in ASCII. The longest lines are cut until it fits a header."""
    width = MAX_WARNING_BYTES
    while len(text := json.dumps([line[:width] for line in lines])) > MAX_WARNING_BYTES:
        width = width * 3 // 4
    return text


def echo_items(inputs: Inputs[Any], wanted: range) -> Iterator[object]:
    """Yields a table's wanted items as a JSON request has them, or None where one was not read."""
    found = {
        place: (group, index)
        for group in inputs.groups
        for index, place in enumerate(group.places.tolist())
    }
    first, count = inputs.roster.first, inputs.roster.count
    for place in range(max(0, wanted.start - first), min(count, wanted.stop - first)):
        yield found[place][0].to_json(found[place][1]) if place in found else None
