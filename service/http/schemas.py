"""The bodies of requests and replies, for validation and for OpenAPI.

Items are described here and validated by the library, which also serves Python and the commands.
"""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, SkipValidation, create_model

from seqserve.io.options import Reading
from seqserve.routes.route import Route

from ..protocols.decoding import Message

MAX_ECHOED_ITEMS = 100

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


class ModelReply(Message):
    model: str
    version: str
    inputs: list[Any] | None = Field(None, description="With `echo`: items as they were read.")
    layout: str | None = Field(None, description="With `echo`: which column was taken for what.")


class Skipped(Message):
    """With `on_error` set to skip, it takes the place of an answer."""

    id: str | int | None = None
    error: str


@cache
def request_schema(route: Route) -> type[Any]:
    """A subclass of the route's options, with the model's name and the items."""
    items: dict[str, Any] = {field: ITEM_FIELDS[field] for field in route.item_fields}
    name = f"{route.name.title()}Request"
    return create_model(name, __base__=(route.options, ModelRequest), **items)


@cache
def reply_schema(route: Route) -> type[ModelReply]:
    entry: Any = route.answer_schema | Skipped
    answers: dict[str, Any] = {route.reply_field: list[entry]}
    return create_model(f"{route.name.title()}Reply", __base__=ModelReply, **answers)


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
    echo=(
        int,
        Field(
            0, ge=0, le=MAX_ECHOED_ITEMS, description="Return this many items as they were read."
        ),
    ),
    echo_from=(int, Field(0, ge=0, le=10**9, description="The first item to echo, from 0.")),
)


class CanarySummary(Message):
    version: str
    share: float = Field(description="Of the requests that name no version.")


class HeldVersion(Message):
    version: str
    reason: str


class ModelSummary(Message):
    name: str
    version: str
    task: str = Field(description="The kind of model, such as classifier or forecaster.")
    route: str = Field(description="Its main route.")
    routes: list[str] = Field(description="Every route that it answers.")
    field: str = Field(description="The request field that holds its items.")
    loaded: bool = Field(description="Whether it is in this worker's memory now.")
    device: str
    precision: str
    reason: str = Field(description="Why it runs on this device at this precision.")
    kernels: bool = Field(description="Whether the native kernels are in use.")
    created: str
    chosen: Literal["newest", "promoted"] = Field(description="Why this version answers.")
    canary: CanarySummary | None
    held: list[HeldVersion] = Field(description="Newer versions that wait for `seqserve promote`.")


class ModelList(Message):
    models: list[ModelSummary]


class ModelDetails(ModelSummary):
    versions: list[str] = Field(description="On disk; a request may name any.")
    contract: dict[str, Any] = Field(description="Its labels or channels, and its lengths.")
    scores: dict[str, Any] | None = Field(description="Of this graph, on validation data.")
    example: dict[str, Any] = Field(description="A made-up request body that it answers.")


class Health(Message):
    status: Literal["live", "ready"]


class Problem(Message):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    error: str | None = Field(None, description="Repeats `detail` under /v2.")
    message: str | None = Field(None, description="Repeats `detail` under /v1.")
