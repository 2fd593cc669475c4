"""`POST /classify` and `POST /forecast`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from seqserve.data.errors import brief

from ..engine.registry import Registry
from ..engine.served import Served
from ..process.settings import MAX_IMAGE_BYTES, Settings
from .bodies import decode_object, decode_query, validate
from .exchange import JSON_HEADERS, SMALL_BODY_BYTES, Exchange, Reply
from .problems import HttpError
from .schemas import ClassifyRequest, ForecastRequest, ModelRequest
from .tables import TableQuery, as_read, read_table

SCHEMAS: dict[str, type[ModelRequest]] = {"classify": ClassifyRequest, "forecast": ForecastRequest}
ITEM_FIELDS = ("sequences", "texts", "images")
JSON_TYPE = b"application/json"
CSV_TYPES = (b"text/csv", b"text/tab-separated-values")

encode = msgspec.json.Encoder().encode


class Inference:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry

    async def handle(self, call: Exchange) -> Reply:
        media = call.headers.get(b"content-type", JSON_TYPE)
        if media != JSON_TYPE:
            media = media.partition(b";")[0].strip().lower()
        if media == JSON_TYPE:
            return encode(await self._answer_json(call)), JSON_HEADERS
        if media in CSV_TYPES:
            return encode(await self._answer_table(call)), JSON_HEADERS
        shown = brief(media.decode("latin-1"))
        raise HttpError(415, f"Content-Type is {shown}. Send application/json or text/csv.")

    async def _answer_json(self, call: Exchange) -> dict[str, Any]:
        schema, fields = SCHEMAS[call.route], decode_object(call.body)
        if query := call.scope["query_string"]:
            given = validate(schema, decode_query(query), strict=False)
            fields = given.model_dump(exclude_unset=True) | fields
        request = validate(schema, fields)
        lists = [field for field in ITEM_FIELDS if fields.get(field)]
        if len(lists) != 1:
            known = " or ".join(f"`{name}`" for name in ITEM_FIELDS if name in schema.model_fields)
            raise HttpError(422, f"The body takes one list of items, as {known}.")
        served, items = await self._choose(call, request, lists[0]), fields[lists[0]]
        call.items = len(items)
        if served.field == "images":
            check_images(items)
        plain = len(call.body) <= SMALL_BODY_BYTES and b'"timestamps"' not in call.body
        answers, call.timing = await served.answer(items, request.options(), plain=plain)
        return served.model.reply(answers)

    async def _answer_table(self, call: Exchange) -> dict[str, Any]:
        given = decode_query(call.scope["query_string"])
        own = {name: given.pop(name) for name in TableQuery.model_fields if name in given}
        query = validate(TableQuery, own, strict=False)
        request = validate(SCHEMAS[call.route], given, strict=False)
        served = await self._choose(call, request, "texts" if query.text else None)
        if served.field == "images":
            raise HttpError(415, f"{served.name} takes `images` in a JSON body.")
        served.check_room()
        options, enough = request.options(), self._settings.max_items + 1
        task = served.model.task
        items = await served.off_loop(read_table, call.body, task, query, options, enough)
        call.items = len(items)
        answers, call.timing = await served.answer(items, options, plain=False)
        echo = {"inputs": list(map(as_read, items[: query.echo]))} if query.echo else {}
        return served.model.reply(answers) | echo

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
        return served


def check_images(items: Sequence[object]) -> None:
    """Limits each file's bytes. The model's task decodes it, and limits its pixels."""
    for place, item in enumerate(items):
        file = item.get("image") if isinstance(item, dict) else item
        if isinstance(file, str | bytes):
            size = len(file) * 3 // 4 if isinstance(file, str) else len(file)
            if size > MAX_IMAGE_BYTES:
                limit = f"The limit is {MAX_IMAGE_BYTES:,}. Scale it down."
                raise HttpError(413, f"images[{place}]: the file has {size:,} bytes. {limit}")
