"""`POST /feedback`: actuals for the record, as a table or as JSON."""

import asyncio
from typing import TYPE_CHECKING, Any

from pydantic import Field, SkipValidation, create_model

from seqserve.core.errors import quote_value
from seqserve.io.options import TABLE_TYPES, TEXT, Body, Reading

from ..engine.limits import JSON
from ..engine.registry import Registry
from ..settings import HttpSettings
from .calls import JSON_HEADERS, Call, Reply
from .gateway import HttpError
from .messages import Message, decode_object, decode_query, encode, validate, validate_parameters

if TYPE_CHECKING:
    from ..engine.record import RecordWriter

PATH = "/feedback"
# Any site's page may send text/plain, a form or no type at all, and the browser asks no one first.
BODY_TYPES = (JSON, *(each for each in TABLE_TYPES if each != TEXT))
READING_FLAGS = (
    *("id", "time", "target", "label"),
    *("date_format", "time_zone", "encoding", "decimal", "sheet", "na"),
)

_flags: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in Reading.model_fields.items()
    if name in READING_FLAGS
}
FeedbackQuery: type[Any] = create_model(
    "FeedbackQuery",
    __base__=Message,
    model=(str | None, Field(None, description="Optional when one model fits or is the default.")),
    **_flags,
)


class FeedbackRequest(Message):
    model: str | None = Field(None, description="Optional when one model fits or is the default.")
    actuals: SkipValidation[list[dict[str, Any]]] = Field(
        description="Each has an `id`, and a `label`, a `value`, a `time` and a `value`, or lists "
        "of `timestamps` and `values`."
    )


class FeedbackReply(Message):
    model: str
    stored: int = Field(description="Actuals, without any repeats.")
    matched: int = Field(description="Those of them that have a recorded answer so far.")
    empty: int = Field(description="Cells with no actual in them, which change nothing.")


class Feedback:
    def __init__(
        self, registry: Registry, writer: "RecordWriter | None", settings: HttpSettings
    ) -> None:
        self._registry, self._writer = registry, writer
        self._table_limit = 4 * settings.body_limit(table=True)
        self._turn = asyncio.Semaphore(2)  # a parsed table is several times its body

    async def __call__(self, call: Call) -> Reply:
        if b"content-type" not in call.headers or call.media_type not in BODY_TYPES:
            stated = quote_value(call.media_type) if b"content-type" in call.headers else "missing"
            raise HttpError(415, f"Content-Type is {stated}. Send one of: {', '.join(BODY_TYPES)}.")
        if (writer := self._writer) is None:
            raise HttpError(404, "There is no record to add to. Start the service with --record.")
        from seqserve.io.formats.reading import read_table  # these load Arrow
        from seqserve.live.actuals import Subject, guess_route, tabulate_actuals, tabulate_json
        from seqserve.live.answers import RECORDINGS

        flags = validate_parameters(FeedbackQuery, decode_query(call.query)).model_dump()
        name, loop, registry = flags.pop("model"), asyncio.get_running_loop(), self._registry
        reading = validate(Reading, flags, strict=False)

        def read_body() -> tuple[str | None, Any]:
            if call.media_type != JSON:
                body = Body(call.body, call.media_type, call.charset, self._table_limit)
                return name, read_table(body, reading, header=True)
            request = validate(FeedbackRequest, decode_object(call.body))
            return request.model or name, read_table(tabulate_json(request.actuals), reading)

        def find_channels(id: str) -> dict[str, str]:
            search = writer.find_channels(listing.name, id)
            return asyncio.run_coroutine_threadsafe(search, loop).result()

        async with self._turn:
            name, table = await asyncio.to_thread(read_body)
            if name or len(registry.current) == 1:
                listing = registry.find_named(name or next(iter(registry.current)))
            else:
                listing = registry.find_fitting(guess_route(table, reading), None)
            call.model, call.items = listing.name, len(table)
            # An embedder's recorded answers are those to `candidate_labels`.
            read = RECORDINGS.get(listing.main_route, RECORDINGS["classify"]).read_actuals
            subject = Subject(listing.name, listing.manifest.contract, find_channels)
            rows, empty = await asyncio.to_thread(tabulate_actuals, read, table, reading, subject)
            matched = await writer.add_actuals(rows)
        reply = {"model": listing.name, "stored": len(rows), "matched": matched, "empty": empty}
        return encode(reply), JSON_HEADERS
