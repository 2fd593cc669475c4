"""`POST /classify` and `POST /forecast`."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgspec

from seqserve.plan import Answer
from seqserve.readers.options import Reading
from seqserve.sequences import brief
from seqserve.task import Options

from .bodies import decode_object, decode_query, validate
from .exchange import JSON_HEADERS, SMALL_BODY_BYTES, Exchange, Reply
from .problems import HttpError
from .registry import Registry
from .schemas import ClassifyRequest, ForecastRequest, ModelRequest
from .served import Served
from .settings import MAX_EXPLAINED_ITEMS, MAX_FORECAST_STEPS, Settings

SCHEMAS: dict[str, type[ModelRequest]] = {"classify": ClassifyRequest, "forecast": ForecastRequest}
READING_PARAMETERS = ("id", "time", "target", "future", "label", "text", "pair", "stride")
CSV_TYPES = (b"text/csv", b"text/tab-separated-values")
LIGHT_ITEMS = 64
LIGHT_FORECAST_STEPS = 4096

encode = msgspec.json.Encoder().encode


class Inference:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry

    async def handle(self, call: Exchange) -> Reply:
        media = call.headers.get(b"content-type", b"application/json")
        if media != b"application/json":
            media = media.partition(b";")[0].strip().lower()
        if media == b"application/json":
            served, items, options = await self._read_json(call)
        elif media in CSV_TYPES:
            served, items, options = await self._read_csv(call)
        else:
            shown = brief(media.decode("latin-1"))
            raise HttpError(415, f"Content-Type is {shown}. Send application/json or text/csv.")
        # Tokenizing, dates and bulk take too long for the event loop.
        light = (
            media == b"application/json"
            and is_light(call, served, len(items), options)
            and b'"timestamps"' not in call.body
        )
        reply = served.model.reply(await self.answer(call, served, items, options, light=light))
        return encode(reply) if light else await served.off_loop(encode, reply), JSON_HEADERS

    async def answer(
        self, call: Exchange, served: Served, items: Sequence[Any], options: Options, *, light: bool
    ) -> list[Answer]:
        call.items = len(items)
        limit, why = self._settings.max_items, ""
        if options.explain and limit > MAX_EXPLAINED_ITEMS:
            limit, why = MAX_EXPLAINED_ITEMS, " with `explain`"
        if options.horizon and limit * options.horizon > MAX_FORECAST_STEPS:
            limit, why = MAX_FORECAST_STEPS // options.horizon, f" at horizon {options.horizon}"
        if not 0 < len(items) <= limit:
            count = f"over {limit:,}" if len(items) else "no"
            detail = f"{served.field}: got {count} items. A request{why} takes 1 to {limit:,}."
            raise HttpError(413 if len(items) else 422, detail)
        answers, call.timing = await served.answer(items, options, light=light)
        return answers

    async def _read_json(self, call: Exchange) -> tuple[Served, Sequence[Any], Options]:
        schema = SCHEMAS[call.route]
        if len(call.body) <= SMALL_BODY_BYTES:
            fields = decode_object(call.body)
        else:
            fields = await asyncio.to_thread(decode_object, call.body)
        if query := call.scope["query_string"]:
            given = validate(schema, decode_query(query), strict=False)
            fields = given.model_dump(exclude_unset=True) | fields
        request = validate(schema, fields)
        field = "sequences" if fields.get("texts") is None else "texts"
        if fields.get(field) is None or (field == "texts" and request.sequences):
            either = "`sequences` or `texts`" if call.route == "classify" else "`sequences`"
            raise HttpError(422, f"The body takes one list of items, as {either}.")
        return await self._choose(call, request, field), fields[field], request.options()

    async def _read_csv(self, call: Exchange) -> tuple[Served, Sequence[Any], Options]:
        query = decode_query(call.scope["query_string"])
        columns = {name: query.pop(name) for name in READING_PARAMETERS if name in query}
        request = validate(SCHEMAS[call.route], query, strict=False)
        options = request.options()
        reading = validate(Reading, columns | {"horizon": options.horizon}, strict=False)
        served = await self._choose(call, request, None)
        body, enough = call.body, self._settings.max_items + 1

        def read() -> list[object]:
            return list(islice(served.model.task.read_items(body, reading), enough))

        return served, await served.off_loop(read), options

    async def _choose(self, call: Exchange, request: ModelRequest, field: str | None) -> Served:
        if request.model is None:
            served = self._registry.fitting(call.route, field)
        else:
            served = self._registry.named(request.model)
        if request.version is not None:
            served = await self._registry.at_version(served, str(request.version))
        call.served = served
        if served.route != call.route or field not in (None, served.field):
            raise HttpError(422, f"model: {served.name} takes `{served.field}` on /{served.route}.")
        served.check_room()
        return served


def is_light(call: Exchange, served: Served, items: int, options: Options) -> bool:
    return (
        served.field == "sequences"
        and items <= LIGHT_ITEMS
        and len(call.body) <= SMALL_BODY_BYTES
        and items * (options.horizon or 0) <= LIGHT_FORECAST_STEPS
        and not options.explain
    )
