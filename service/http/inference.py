"""`POST /classify`, `POST /forecast` and every other route of the library, with their replies."""

import io
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from seqserve.core.errors import InputError, brief
from seqserve.core.items import Inputs, Items, Texts
from seqserve.core.panel import Panel
from seqserve.core.windows import last_origins
from seqserve.io.options import CSV, TABLE_TYPES, Body, Reading
from seqserve.model import Model
from seqserve.routes.answers import WarningSummary, answer_tables
from seqserve.routes.route import Route

from ..engine.limits import Outcome
from ..engine.loaded import LoadedModel
from ..engine.registry import Registry
from ..protocols.decoding import decode_object, decode_query, validate, validate_parameters
from ..settings import HttpSettings
from .gateway import JSON, JSON_HEADERS, Exchange, HttpError, Reply, accepted_table
from .schemas import TableQuery, request_schema

UNPACKED_TABLE = 4  # Parquet, Arrow and Excel may hold this many times the limit on a body


class Inference:
    """The handler of one route."""

    def __init__(self, route: Route, registry: Registry, settings: HttpSettings) -> None:
        self._route = route
        self._schema = request_schema(route)
        self._schema.model_rebuild()  # so that the first request does not wait for it
        self._registry = registry
        self._table_limit = UNPACKED_TABLE * settings.body_limit(table=True)

    async def __call__(self, call: Exchange) -> Reply:
        echo, table_type = range(0), accepted_table(call.headers.get(b"accept", b""))
        if call.media_type == JSON:
            loaded, outcome = await self._answer_json(call, as_json=not table_type)
        elif call.media_type in TABLE_TYPES:
            loaded, outcome, echo = await self._answer_table(call)
        else:
            known = ", ".join((JSON, *TABLE_TYPES))
            raise HttpError(415, f"Content-Type is {brief(call.media_type)}. Send one of: {known}.")
        call.answered(outcome)
        if table_type:
            outcome.light = False
            return await loaded.written(outcome, table_reply, loaded.model, table_type)
        return await loaded.written(outcome, json_reply, loaded.model, self._route, echo)

    async def _answer_json(self, call: Exchange, *, as_json: bool) -> tuple[LoadedModel, Outcome]:
        route, fields = self._route, decode_object(call.body)
        if call.query:
            given = validate_parameters(self._schema, decode_query(call.query))
            fields = given.model_dump(exclude_unset=True) | fields
        request = validate(self._schema, fields)
        lists = [field for field in route.item_fields if fields.get(field)]
        if len(lists) != 1:
            known = " or ".join(f"`{field}`" for field in route.item_fields)
            raise InputError(f"The body takes one list of items, as {known}.")
        items = fields[lists[0]]
        loaded = await self._load(call, request, lists[0], items[0])
        call.items = len(items)

        def key() -> bytes:
            return encode(fields | {lists[0]: route.name})

        size = len(call.body)
        return loaded, await loaded.answer_items(
            route, items, request, size, key if as_json else None
        )

    async def _answer_table(self, call: Exchange) -> tuple[LoadedModel, Outcome, range]:
        given: dict[str, Any] = decode_query(call.query)
        flags = {name: given.pop(name) for name in TableQuery.model_fields if name in given}
        if flags.get("window") in (["true"], ["false"]):  # as in JSON: an answer for each item
            given["window"] = flags.pop("window") == ["true"]
        query: Any = validate_parameters(TableQuery, flags)
        request = validate_parameters(self._schema, given)
        reading = validate(Reading, query.model_dump(exclude={"echo", "echo_from"}), strict=False)
        request, reading = request.share_flags(reading)
        loaded = await self._load(call, request, "texts" if reading.text else None)
        if loaded.field == "images":
            raise HttpError(415, f"{loaded.name} takes `images` in a JSON body.")
        table = Body(call.body, call.media_type, call.charset, self._table_limit)
        outcome = await loaded.answer_table(self._route, table, reading, request)
        return loaded, outcome, range(query.echo_from, query.echo_from + query.echo)

    async def _load(
        self, call: Exchange, request: Any, field: str | None, first_item: object = None
    ) -> LoadedModel:
        registry, route = self._registry, self._route.name
        if request.version is None:
            listing = registry.choose(route, field, request.model)
            loaded = await registry.load(listing, key=call.routing_key(first_item))
        else:
            loaded = await registry.load_named(route, field, request.model, str(request.version))
        call.goes_to(loaded)
        return loaded


# Replies


MAX_WARNING_BYTES = 3000  # proxies refuse a head of over 4 KiB

encode = msgspec.json.Encoder().encode


def json_reply(outcome: Outcome, model: Model, route: Route, echo: range = range(0)) -> Reply:
    if outcome.light:
        records = outcome.records or outcome.answers[0].records()
        return [encode(model.reply(route, records))], JSON_HEADERS
    opening = encode(model.reply(route, [])).removesuffix(b"]}")
    chunks = [encode(records)[1:-1] + b"," for records in outcome.record_slices()]
    closing = b"]}"
    if echo:
        items = [item for inputs in outcome.inputs for item in as_read(inputs, echo)]
        closing = b"]," + encode({"inputs": items, "layout": outcome.inputs[0].roster.layout})[1:]
    chunks[0] = opening + chunks[0]
    chunks[-1] = chunks[-1][:-1] + closing
    return chunks, JSON_HEADERS


def table_reply(outcome: Outcome, model: Model, media_type: str) -> Reply:
    """A table has no place for the model's name or for warnings, so headers carry them."""
    from seqserve.io.writing import BY_MEDIA_TYPE

    format = BY_MEDIA_TYPE[media_type]
    format.write(stream := io.BytesIO(), answer_tables(outcome.answers, format.spelled))
    body = stream.getvalue()
    summary = WarningSummary()
    for answers in outcome.answers:
        summary.add(answers)
    headers = {
        "content-type": f"{CSV}; charset=utf-8" if media_type == CSV else media_type,
        "seqserve-model": quote(model.bundle.name),
        "seqserve-version": model.bundle.version,
    }
    if lines := summary.lines():
        headers["seqserve-warnings"] = header_list(lines)
    return [body], [(name.encode(), value.encode()) for name, value in headers.items()]


def header_list(lines: list[str]) -> str:
    """A JSON list in ASCII. The longest lines are cut until it fits a header."""
    width = MAX_WARNING_BYTES
    while len(text := json.dumps([line[:width] for line in lines])) > MAX_WARNING_BYTES:
        width = width * 3 // 4
    return text


def as_read(inputs: Inputs[Any], wanted: range) -> Iterator[object]:
    """The wanted items of a table as a JSON request has them; None for one that was not read."""
    found = {
        place: (group, index)
        for group in inputs.groups
        for index, place in enumerate(group.places.tolist())
    }
    first, count = inputs.roster.first, inputs.roster.count
    for place in range(max(0, wanted.start - first), min(count, wanted.stop - first)):
        yield json_item(*found[place]) if place in found else None


def json_item(group: Items, index: int) -> object:
    if isinstance(group, Texts):
        pair = None if group.pairs is None else group.pairs[index]
        return {"text": group.texts[index], "pair": pair} if pair else group.texts[index]
    assert isinstance(group, Panel)
    steps = slice(group.starts[index], last_origins(group)[index])
    item = {"values": group.values[steps].tolist()}  # the encoder writes NaN as null
    if group.times is not None:
        item["timestamps"] = group.times[steps].labels(days=True)
    return item
