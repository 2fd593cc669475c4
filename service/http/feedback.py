"""`POST /feedback`: actuals for the record, as a table or as JSON."""

import asyncio
from typing import TYPE_CHECKING, Any

from pydantic import Field, SkipValidation, create_model

from seqserve.core.errors import InputError, quote_value
from seqserve.io.options import TABLE_TYPES, TEXT, Body, Reading

from ..engine.limits import JSON
from ..engine.registry import Listing, Registry
from ..settings import HttpSettings
from .calls import JSON_HEADERS, Call, Reply
from .decoding import Message, decode_object, decode_query, encode, validate, validate_parameters
from .gateway import HttpError

if TYPE_CHECKING:
    import pyarrow as pa

    from seqserve.io.table import Table

    from ..telemetry.record import RecordWriter

PATH = "/feedback"
# Any site's page may send text/plain, a form or no type at all, and the browser asks no one first.
BODY_TYPES = (JSON, *(each for each in TABLE_TYPES if each != TEXT))
READING_FLAGS = (
    *("id", "time", "target", "label"),
    *("date_format", "time_zone", "encoding", "decimal", "sheet", "na"),
)
STEP_LISTS = {"timestamps": "time", "times": "time", "values": "value"}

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
        from seqserve.live.actuals import Subject, read_actuals

        flags = validate_parameters(FeedbackQuery, decode_query(call.query)).model_dump()
        queried, loop = flags.pop("model"), asyncio.get_running_loop()
        reading = validate(Reading, flags, strict=False)
        async with self._turn:
            named, table = await asyncio.to_thread(self._read, call, reading)
            listing = self._choose_model(named or queried, table, reading)
            call.model, call.items = listing.name, len(table)
            route = "classify" if listing.main_route == "embed" else listing.main_route
            subject = Subject(listing.name, route, listing.manifest.contract)

            def find_channels(id: str) -> dict[str, str]:
                search = writer.find_channels(listing.name, id)
                return asyncio.run_coroutine_threadsafe(search, loop).result()

            rows, empty = await asyncio.to_thread(
                read_actuals, table, reading, subject, find_channels
            )
            matched = await writer.add_actuals(rows)
        reply = {"model": listing.name, "stored": len(rows), "matched": matched, "empty": empty}
        return encode(reply), JSON_HEADERS

    def _read(self, call: Call, reading: Reading) -> tuple[str | None, "Table"]:
        from seqserve.io.formats.reading import read_table

        if call.media_type != JSON:
            body = Body(call.body, call.media_type, call.charset, self._table_limit)
            return None, read_table(body, reading, header=True)
        request = validate(FeedbackRequest, decode_object(call.body))
        return request.model, read_table(tabulate_json(request.actuals), reading)

    def _choose_model(self, name: str | None, table: "Table", reading: Reading) -> Listing:
        registry = self._registry
        if name or len(registry.current) == 1:
            return registry.find_named(name or next(iter(registry.current)))
        if reading.label or table.match("label", "labels"):
            return registry.find_fitting("classify", None)
        from seqserve.io.time_finding import find_time

        is_timed = reading.time or find_time(table.columns)
        return registry.find_fitting("forecast" if is_timed else "regress", None)


def tabulate_json(actuals: object) -> "pa.Table":
    """Makes a row of each object, or of each step where it has lists of times and values."""
    import pyarrow as pa

    from seqserve.io.formats.frames import from_cells

    if not isinstance(actuals, list) or not actuals or set(map(type, actuals)) != {dict}:
        raise InputError('actuals: it takes a list of objects, such as {"id": 7, "label": "spam"}.')
    rows = [row for place, each in enumerate(actuals) for row in split_steps(each, place)]
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) > 1000:
        raise InputError("actuals: the objects have over 1,000 different fields. Name them alike.")
    return pa.table({name: from_cells([row.get(name) for row in rows]) for name in names})


def split_steps(entry: dict[str, Any], place: int) -> list[dict[str, Any]]:
    if not entry.keys() & STEP_LISTS.keys():
        return [entry]
    lists = {STEP_LISTS[name]: entry.pop(name) for name in STEP_LISTS if name in entry}
    if isinstance(lists.get("value"), dict):  # named channels
        lists |= lists.pop("value")
    sizes = {len(each) if isinstance(each, list) else -1 for each in lists.values()}
    if "time" not in lists or len(lists) < 2 or len(sizes) > 1 or -1 in sizes or len(entry) > 8:
        raise InputError(
            f"actuals[{place}]: it takes an `id`, and `timestamps` and `values` of one length."
        )
    return [
        entry | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)
    ]
