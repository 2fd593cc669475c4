"""A request's answers as the body of a reply: JSON, or a table."""

import io
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from seqserve.core.items import Inputs, Items, Texts
from seqserve.core.panel import Panel
from seqserve.core.windows import last_origins
from seqserve.io.options import CSV
from seqserve.model import Model
from seqserve.routes.answers import WarningSummary, answer_tables
from seqserve.routes.route import Route

from ..engine.outcome import Outcome
from .gateway import JSON_HEADERS, Reply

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
