"""The OpenAPI document. FastAPI describes its own routes, and this adds those that bypass it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, create_model

from seqserve.io.options import CSV, TABLE_TYPES, TEXT, TSV
from seqserve.kinds import ROUTES
from seqserve.task import AnswerSchema, Route

from .engine.limits import JSON
from .http import feedback
from .http.gateway import MEDIA_TYPE, HttpError
from .http.inference import TableQuery, make_request_schema
from .http.messages import Message
from .http.pages import Open
from .protocols import huggingface, oip, openai

Fields = dict[str, Any]
Schema = type[BaseModel]

REFERENCE = "#/components/schemas/{model}"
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


router = APIRouter()


class ModelReply(Message):
    model: str
    version: str
    inputs: list[Any] | None = Field(None, description="With `echo`: items as they were read.")
    layout: str | None = Field(None, description="With `echo`: which column was taken for what.")


class Skipped(Message):
    """With `on_error` set to skip, it takes the place of an answer."""

    id: str | int | None = None
    error: str


def make_reply_schema(route: Route) -> type[ModelReply]:
    entry: Any = route.answer_schema | Skipped
    answers: dict[str, Any] = {route.reply_field: list[entry]}
    if route.bare:
        entry = route.answer_schema.model_fields[route.reply_field].annotation
        rest = Field(None, description="Each item's id, warnings or error, if any item has one.")
        details = list[Skipped | AnswerSchema] | None, rest
        answers = {route.reply_field: list[entry | None], "details": details}
    return create_model(f"{route.name.title()}Reply", __base__=ModelReply, **answers)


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


@router.get("/openapi.json", include_in_schema=False)
def describe_service(request: Request, gateway: Open) -> Fields:
    document: Fields = deepcopy(request.app.openapi())
    if root_path := request.scope.get("root_path"):
        document["servers"] = [{"url": root_path}]
    operations = Operations(document["components"]["schemas"])
    for route in ROUTES.values():
        operations.add_route(route)
    for path, methods in document["paths"].items():
        operations.add_get(path, methods["get"])
    operations.add_protocols()
    paths = document["paths"] = operations.paths

    if gateway.keys.required:
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, methods in paths.items():
            for operation in methods.values():
                operation["security"] = [] if path.startswith(OPEN_PATHS) else [{"key": []}]
    with suppress(HttpError):  # the document is open to all, but not the models' names and columns
        gateway.keys.check(dict(request.headers.raw))
        for name, listing in gateway.registry.current.items():
            for served in listing.routes:
                body = paths[f"/{served}"]["post"]["requestBody"]["content"][JSON]
                body.setdefault("examples", {})[name] = {"value": listing.make_request(served)}
    return document


class Operations:
    """Collects the document's `paths`, and adds each schema that they refer to to `schemas`."""

    def __init__(self, schemas: Fields) -> None:
        self.paths: dict[str, Fields] = defaultdict(dict)
        self._schemas = schemas
        for unused in ("HTTPValidationError", "ValidationError"):
            schemas.pop(unused, None)

    def add_get(self, path: str, operation: Fields) -> None:
        """Takes one of FastAPI's operations, with problem documents in place of its own errors."""
        statuses = [503] if path.startswith(OPEN_PATHS) else [401, 404, 503]
        responses = {"200": operation["responses"]["200"]} | self._describe_problems(statuses)
        query = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
        if parameters := [*describe_path(path), *query]:
            operation["parameters"] = parameters
        self.paths[path]["get"] = operation | {"responses": responses}

    def add_route(self, route: Route) -> None:
        request = make_request_schema(route)
        table = describe_query(TableQuery, "For a table. {}")
        options = describe_query(request, "As in a JSON body, which takes precedence.")
        taken = {*route.item_fields, *TableQuery.model_fields}
        replies = describe_tables(each for each in TABLE_TYPES if each not in (TSV, TEXT))
        self._add_post(
            f"/{route.name}",
            "Inference",
            route.name,
            route.summary,
            self._refer_to(request) | describe_tables(TABLE_TYPES),
            self._refer_to(make_reply_schema(route)) | replies,
            [each for each in options if each["name"] not in taken] + table,
        )

    def add_protocols(self) -> None:
        tensors: Fields = self._refer_to(oip.InferReply) | {"application/octet-stream": {}}
        for by, path in (("name", "{name}"), ("version", "{name}/versions/{version}")):
            self._add_post(
                f"/v2/models/{path}/infer",
                "Open Inference Protocol",
                f"infer_by_{by}",
                "Infer",
                self._refer_to(oip.InferRequest),
                tensors,
            )
        self._add_post(
            "/v1/embeddings",
            "OpenAI",
            "openai_embeddings",
            "Give the vector of each text, for OpenAI's clients",
            self._refer_to(openai.EmbeddingsRequest),
            self._refer_to(openai.EmbeddingsReply),
        )
        tables = describe_tables(each for each in feedback.BODY_TYPES if each != JSON)
        self._add_post(
            feedback.PATH,
            "Models",
            "feedback",
            "Add actuals to the record, for live scores",
            self._refer_to(feedback.FeedbackRequest) | tables,
            self._refer_to(feedback.FeedbackReply),
            describe_query(feedback.FeedbackQuery, "{}"),
        )
        requests = {action: schema for action, (schema, _) in huggingface.ACTIONS.items()}
        for action, schema in (requests | {"pipeline": huggingface.PipelineRequest}).items():
            path = "/models/{name}" if action == "pipeline" else f"/{action}"
            body, summary = self._refer_to(schema), str(schema.__doc__)
            if action not in ROUTES:  # `/embed` is described as our own
                self._add_post(
                    path, "Hugging Face", f"hugging_face_{action}", summary, body, {JSON: {}}
                )

    def _add_post(
        self,
        path: str,
        tag: str,
        id: str,
        summary: str,
        body: Fields,
        reply: Fields,
        query: Iterable[Fields] = (),
    ) -> None:
        operation: Fields = {"tags": [tag], "summary": summary, "operationId": id}
        if parameters := [*describe_path(path), *query]:
            operation["parameters"] = parameters
        operation["requestBody"] = {"required": True, "content": body}
        success = {"200": {"description": "Successful Response", "content": reply}}
        operation["responses"] = success | self._describe_problems(PROBLEMS)
        self.paths[path]["post"] = operation

    def _describe_problems(self, statuses: Iterable[int]) -> Fields:
        content = self._refer_to(Problem, MEDIA_TYPE)
        return {str(each): {"description": PROBLEMS[each], "content": content} for each in statuses}

    def _refer_to(self, schema: Schema, media_type: str = JSON) -> Fields:
        """Describes content of this schema."""
        if (name := schema.__name__) not in self._schemas:
            self._schemas[name] = described = describe_schema(schema)
            self._schemas |= described.pop("$defs", {})
        return {media_type: {"schema": {"$ref": REFERENCE.format(model=name)}}}


def describe_schema(schema: Schema) -> Fields:
    described = schema.model_json_schema(ref_template=REFERENCE)
    for field in described["properties"].values():
        for setting in ("metavar", "flag"):  # how the command line spells an option
            field.pop(setting, None)
    return described


def describe_tables(media_types: Iterable[str]) -> Fields:
    text = {"schema": {"type": "string"}}
    return {each: text if each in (CSV, TSV, TEXT) else {} for each in media_types}


def describe_path(path: str) -> list[Fields]:
    common = {"in": "path", "required": True}
    return [
        {"name": name, **common, "schema": {"type": "string", "title": name.title()}}
        for name in re.findall(r"\{(\w+)}", path)
    ]


def describe_query(schema: Schema, template: str) -> list[Fields]:
    """Makes a parameter of each field. `template` may hold the field's own description."""
    parameters = []
    for name, field in describe_schema(schema)["properties"].items():
        form = {k: v for k, v in field.get("anyOf", [field])[0].items() if k != "default"}
        description = template.format(field.get("description"))
        parameters.append({"name": name, "in": "query", "description": description, "schema": form})
    return parameters
