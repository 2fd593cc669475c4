"""`POST /classify`, `POST /forecast` and every other route of the library, with their replies."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Inputs
from seqserve.io.answers import WarningSummary, answer_tables, skip_empty
from seqserve.io.options import ARROW, CSV, TABLE_TYPES, Body, Reading
from seqserve.model import Model
from seqserve.task import Route

from ..engine.limits import JSON, MAX_REPLY_BYTES, Outcome, Question, ReplyBuffer
from ..engine.loaded import LoadedModel
from ..engine.registry import Registry
from ..protocols.decoding import (
    decode_object,
    decode_query,
    encode,
    validate,
    validate_parameters,
    write_json,
)
from ..settings import HttpSettings
from .gateway import JSON_HEADERS, Exchange, Headers, HttpError, Reply, choose_table_type
from .openapi import TableQuery, request_schema

UNPACKED_TABLE = 4  # Parquet, Arrow and Excel may hold this many times the limit on a body
KEPT_BYTES = 1024  # of the options of a request, that are validated only the first time


class Inference:
    """The handler of one route."""

    def __init__(self, route: Route, registry: Registry, settings: HttpSettings) -> None:
        self._route = route
        self._schema = request_schema(route)
        self._schema.model_rebuild()  # so that the first request does not wait for it
        self._recall_question = lru_cache(256)(self._read_question)
        self._registry = registry
        self._table_limit = UNPACKED_TABLE * settings.body_limit(table=True)

    async def __call__(self, call: Exchange) -> Reply:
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
        call.record_outcome(outcome)
        if table_type:
            outcome.light = False
            return await loaded.write_reply(outcome, write_table_reply, loaded.model, table_type)
        return await loaded.write_reply(outcome, write_json_reply, loaded.model, self._route, echo)

    async def _answer_json(self, call: Exchange, reply_type: str) -> tuple[LoadedModel, Outcome]:
        fields, items = decode_object(call.body), []
        for field in self._route.item_fields:
            if (given := fields.get(field)) and type(given) is list:
                items, fields[field] = given, [None]  # the library checks the items
        rest = encode(fields)
        is_short = len(rest) + len(call.query) <= KEPT_BYTES
        read = self._recall_question if is_short else self._read_question
        question, field = read(rest, call.query)
        loaded = await self._load(call, question.options, field, items[0])
        call.items = len(items)
        return loaded, await loaded.answer_items(question, items, len(call.body), reply_type)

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
        self, call: Exchange, reply_type: str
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
        outcome = await loaded.answer_table(question, table, reading, reply_type)
        return loaded, outcome, range(query.echo_from, query.echo_from + query.echo)

    async def _load(
        self, call: Exchange, request: Any, field: str | None, first_item: object = None
    ) -> LoadedModel:
        registry, route, name = self._registry, self._route.name, request.model
        if name is None and vars(request).get("candidate_labels"):
            name = registry.for_candidates().name
        if request.version is None:
            listing = registry.choose(route, field, name)
            key = call.routing_key(first_item) if listing.canary else None
            loaded = await registry.load(listing, key=key)
        else:
            loaded = await registry.load_named(route, field, name, str(request.version))
        call.goes_to(loaded)
        return loaded


# Replies


MAX_WARNING_BYTES = 3000  # proxies refuse a head of over 4 KiB


def write_json_reply(outcome: Outcome, model: Model, route: Route, echo: range = range(0)) -> Reply:
    if outcome.light:
        return [encode(model.reply(route, outcome.list_records()))], JSON_HEADERS
    body = ReplyBuffer()
    if route.bare:
        records = [record for some in outcome.record_slices() for record in some]
        body.write(memoryview(encode(model.reply(route, records)))[:-1])
    else:
        body.write(encode(model.reply(route, [])).removesuffix(b"]}"))
        for place, records in enumerate(outcome.record_slices()):
            body.write(b"," * bool(place))
            if len(records) == 1:
                write_json(body, records.pop())
            else:
                body.write(memoryview(encode(records))[1:-1])
        body.write(b"]")
    if echo:
        body.write(b',"inputs":[')
        items = (item for inputs in outcome.inputs for item in echo_items(inputs, echo))
        for place, item in enumerate(items):
            body.write(b"," * bool(place))
            write_json(body, item)
        body.write(b'],"layout":' + encode(outcome.inputs[0].roster.layout))
    body.write(b"}")
    return [body.getvalue()], JSON_HEADERS


def write_table_reply(outcome: Outcome, model: Model, media_type: str) -> Reply:
    """The answers as a table. Headers name the model, and sum up warnings and skipped items."""
    from seqserve.io.writing import BY_MEDIA_TYPE

    format = BY_MEDIA_TYPE[media_type]
    summary = WarningSummary()
    for answers in outcome.answers:
        summary.add(answers)
    tables = answer_tables(outcome.answers, format.spelled, MAX_REPLY_BYTES)
    if media_type == ARROW and summary.lines():  # uncut, for `seqserve.connect`
        notes = {summary.KEY: summary.encode()}
        tables = (table.replace_schema_metadata(notes) for table in skip_empty(tables))
    format.write(body := ReplyBuffer(), tables)
    content_type = f"{CSV}; charset=utf-8" if media_type == CSV else media_type
    return [body.getvalue()], make_headers(content_type, model, summary)


def make_headers(content_type: str, model: Model, summary: WarningSummary) -> Headers:
    """Makes the headers of a reply whose body has no place for the model or for warnings."""
    headers = {
        "content-type": content_type,
        "seqserve-model": quote(model.bundle.name),
        "seqserve-version": model.bundle.version,
    }
    if lines := summary.lines():
        headers["seqserve-warnings"] = encode_header_list(lines)
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def encode_header_list(lines: list[str]) -> str:
    """A JSON list in ASCII. The longest lines are cut until it fits a header."""
    width = MAX_WARNING_BYTES
    while len(text := json.dumps([line[:width] for line in lines])) > MAX_WARNING_BYTES:
        width = width * 3 // 4
    return text


def echo_items(inputs: Inputs[Any], wanted: range) -> Iterator[object]:
    """The wanted items of a table as a JSON request has them; None for one that was not read."""
    found = {
        place: (group, index)
        for group in inputs.groups
        for index, place in enumerate(group.places.tolist())
    }
    first, count = inputs.roster.first, inputs.roster.count
    for place in range(max(0, wanted.start - first), min(count, wanted.stop - first)):
        yield found[place][0].to_json(found[place][1]) if place in found else None
