"""`POST /classify`, `POST /forecast` and every other route of the library."""

from typing import Any

from seqserve.core.errors import InputError, brief
from seqserve.io.options import TABLE_TYPES, Body, Reading
from seqserve.routes.route import Route

from ..engine.loaded import LoadedModel
from ..engine.outcome import Outcome
from ..engine.registry import Registry
from ..protocols.decoding import decode_object, decode_query, validate, validate_parameters
from .gateway import Exchange, Reply
from .media import JSON, accepted_table
from .problems import HttpError
from .replies import encode, json_reply, table_reply
from .schemas import TableQuery, request_schema
from .settings import HttpSettings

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
        given = decode_query(call.query)
        flags = {name: given.pop(name) for name in TableQuery.model_fields if name in given}
        if flags.get("window") in ("true", ["true"]):  # as in JSON: one answer for each recording
            flags["segments"] = flags.pop("window")
        query: Any = validate_parameters(TableQuery, flags)
        request = validate_parameters(self._schema, given)
        reading = validate(Reading, query.model_dump(exclude={"echo", "echo_from"}), strict=False)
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
