"""The schemas of requests and replies, and the OpenAPI document that describes the routes.

Items are described here and validated by the library, which also serves Python and the commands.
"""

from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from fastapi import FastAPI
from pydantic import BaseModel, Field, SkipValidation, create_model
from pydantic.json_schema import models_json_schema

from seqserve.io.options import CSV, TABLE_TYPES, TEXT, TSV, Reading
from seqserve.kinds import ROUTES
from seqserve.task import AnswerSchema, Route

from ..protocols import huggingface, openai
from ..protocols.decoding import Message
from ..protocols.oip import InferReply, InferRequest
from .feedback import BODY_TYPES, PATH, FeedbackQuery, FeedbackReply, FeedbackRequest
from .gateway import MEDIA_TYPE

MAX_ECHOED_ITEMS = 1_000_000  # the page lists every text of a file; a reply's bytes have a limit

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
    if route.bare:
        entry = route.answer_schema.model_fields[route.reply_field].annotation
        rest = Field(None, description="Each item's id, warnings or error, if any item has one.")
        details = list[Skipped | AnswerSchema] | None, rest
        answers = {route.reply_field: list[entry | None], "details": details}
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
    live: dict[str, dict[str, Any]] | None = Field(
        description="With --record, by version: the live scores, the `pairs` of answers and "
        "actuals behind them, `baselines`, `validation`, and a forecaster's `by_step`."
    )
    limits: dict[str, int] = Field(description="The most `items` and bytes in one request.")


class Health(Message):
    status: Literal["live", "ready"]


class Problem(Message):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    error: str | dict[str, Any] | None = Field(
        None,
        description="Repeats `detail` for Triton's and Hugging Face's clients. "
        "Under /v1 it is OpenAI's error object.",
    )
    error_type: str | None = Field(None, description="As text-embeddings-inference names it.")
    message: str | None = Field(None, description="Repeats `detail` under /v1.")


# The document


REFERENCE = "#/components/schemas/{model}"
TABLES = {
    media_type: {"schema": {"type": "string"}} if media_type in (CSV, TSV, TEXT) else {}
    for media_type in TABLE_TYPES
}
PROBLEMS = {
    400: "The body is malformed.",
    401: "The API key is missing or wrong.",
    404: "No such model or version.",
    413: "Too many bytes or items.",
    415: "An unknown content type or encoding.",
    422: "A field or an item does not fit.",
    429: "The queue is full. Retry after `Retry-After` seconds.",
    503: "Not ready.",
    504: "The deadline passed.",
}
OPEN_PATHS = ("/health", "/v2/health/", "/metrics")


def describe(api: FastAPI, root_path: str, *, examples: bool) -> dict[str, Any]:
    """Makes the document. `examples` adds a request for each model, which names its columns."""
    document = deepcopy(api.openapi())
    paths, components = document["paths"], document["components"]
    if root_path:
        document["servers"] = [{"url": root_path}]
    bodies = [
        schema(route) for route in ROUTES.values() for schema in (request_schema, reply_schema)
    ]
    bodies += [InferRequest, InferReply, openai.EmbeddingsRequest, openai.EmbeddingsReply, Problem]
    bodies += [FeedbackRequest, FeedbackReply]
    bodies += [huggingface.PipelineRequest, *(schema for schema, _ in huggingface.ACTIONS.values())]
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=REFERENCE
    )
    components["schemas"] |= schemas["$defs"]
    for schema in components["schemas"].values():
        for field in schema.get("properties", {}).values():
            drop_flag_settings(field)
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)

    for path, operations in paths.items():
        responses = operations["get"]["responses"]
        responses.pop("422", None)
        responses |= problems(503) if path.startswith(OPEN_PATHS) else problems(401, 404, 503)
    for path in ("/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"):
        paths[path] = {"post": infer_operation(path)}
    paths[openai.PATH] = {"post": embeddings_operation()}
    paths[PATH] = {"post": feedback_operation()}
    for action, (schema, _) in huggingface.ACTIONS.items():
        if action not in ROUTES:
            paths[f"/{action}"] = {"post": hub_operation(action, schema)}
    paths["/models/{name}"]["post"] = hub_operation("pipeline", huggingface.PipelineRequest)
    paths["/models/{name}"]["post"]["parameters"] = paths["/models/{name}"]["get"]["parameters"]
    document["paths"] = paths = {
        f"/{name}": {"post": model_operation(route, schemas["$defs"])}
        for name, route in ROUTES.items()
    } | paths

    if api.state.keys.required:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in paths.items():
            for operation in operations.values():
                operation["security"] = [] if path.startswith(OPEN_PATHS) else [{"key": []}]
    if examples:
        for name, listing in api.state.registry.current.items():
            for route in listing.routes:
                body = paths[f"/{route}"]["post"]["requestBody"]["content"]["application/json"]
                body.setdefault("examples", {})[name] = {"value": listing.example(route)}
    return document


def drop_flag_settings(field: dict[str, Any]) -> dict[str, Any]:
    """Options also say how the command line spells them, which is no part of JSON Schema."""
    field.pop("metavar", None)
    field.pop("flag", None)
    return field


def content(schema: type[BaseModel], media: str = "application/json") -> dict[str, Any]:
    return {media: {"schema": {"$ref": REFERENCE.format(model=schema.__name__)}}}


def problems(*statuses: int) -> dict[str, Any]:
    return {
        str(status): {"description": PROBLEMS[status], "content": content(Problem, MEDIA_TYPE)}
        for status in statuses
    }


def model_operation(route: Route, schemas: dict[str, Any]) -> dict[str, Any]:
    options = schemas[request_schema(route).__name__]["properties"]
    columns = TableQuery.model_json_schema()["properties"]
    parameters = [
        query_parameter(name, schema, "As in a JSON body, which takes precedence.")
        for name, schema in options.items()
        if name not in (*route.item_fields, *columns)
    ] + [
        query_parameter(name, schema, f"For a table. {schema['description']}")
        for name, schema in columns.items()
    ]
    replies = content(reply_schema(route)) | {
        kind: TABLES[kind] for kind in TABLES if kind not in (TSV, TEXT)
    }
    return {
        "tags": ["Inference"],
        "summary": route.summary,
        "operationId": route.name,
        "parameters": parameters,
        "requestBody": {"required": True, "content": content(request_schema(route)) | TABLES},
        "responses": {
            "200": {"description": "An answer for each item.", "content": replies},
            **problems(*PROBLEMS),
        },
    }


def query_parameter(name: str, schema: dict[str, Any], description: str) -> dict[str, Any]:
    form = drop_flag_settings(schema.get("anyOf", [schema])[0])
    plain = {key: value for key, value in form.items() if key != "default"}
    return {"name": name, "in": "query", "description": description, "schema": plain}


def embeddings_operation() -> dict[str, Any]:
    reply = {"description": "A vector for each text.", "content": content(openai.EmbeddingsReply)}
    return {
        "tags": ["OpenAI"],
        "summary": "Give the vector of each text, for OpenAI's clients",
        "operationId": "openai_embeddings",
        "requestBody": {"required": True, "content": content(openai.EmbeddingsRequest)},
        "responses": {"200": reply, **problems(*PROBLEMS)},
    }


def feedback_operation() -> dict[str, Any]:
    flags = FeedbackQuery.model_json_schema()["properties"]
    tables = {kind: TABLES[kind] for kind in BODY_TYPES if kind in TABLES}
    reply = {"description": "The actuals are stored.", "content": content(FeedbackReply)}
    return {
        "tags": ["Models"],
        "summary": "Add actuals to the record, for live scores",
        "operationId": "feedback",
        "parameters": [query_parameter(name, s, s["description"]) for name, s in flags.items()],
        "requestBody": {"required": True, "content": content(FeedbackRequest) | tables},
        "responses": {"200": reply, **problems(*PROBLEMS)},
    }


def hub_operation(name: str, request: type[BaseModel]) -> dict[str, Any]:
    reply = {"description": "As Hugging Face's servers give.", "content": {"application/json": {}}}
    return {
        "tags": ["Hugging Face"],
        "summary": request.__doc__,
        "operationId": f"hugging_face_{name}",
        "requestBody": {"required": True, "content": content(request)},
        "responses": {"200": reply, **problems(*PROBLEMS)},
    }


def infer_operation(path: str) -> dict[str, Any]:
    names = ("name", "version") if "{version}" in path else ("name",)
    binary: dict[str, Any] = {"application/octet-stream": {}}
    return {
        "tags": ["Open Inference Protocol"],
        "summary": "Infer",
        "operationId": "infer_by_" + names[-1],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ],
        "requestBody": {"required": True, "content": content(InferRequest)},
        "responses": {
            "200": {"description": "The output tensors.", "content": content(InferReply) | binary},
            **problems(*PROBLEMS),
        },
    }
