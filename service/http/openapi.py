"""The OpenAPI document: FastAPI's own, plus the routes of the lean path and live examples."""

from copy import deepcopy
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ..protocols.tensors import InferReply, InferRequest
from .inference import ITEM_FIELDS, SCHEMAS
from .problems import MEDIA_TYPE
from .schemas import ClassifyReply, ForecastReply, Problem
from .tables import TableQuery

REFERENCE = "#/components/schemas/{model}"
REPLIES: dict[str, type[BaseModel]] = {"classify": ClassifyReply, "forecast": ForecastReply}
SUMMARIES = {"classify": "Classify sequences, texts or images", "forecast": "Forecast sequences"}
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
OPEN_PATHS = ("/health/", "/v2/health/", "/metrics")


def describe(api: FastAPI) -> dict[str, Any]:
    document = deepcopy(api.openapi())
    paths, components = document["paths"], document["components"]
    bodies: list[type[BaseModel]] = [*SCHEMAS.values(), *REPLIES.values()]
    bodies += [InferRequest, InferReply, Problem]
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=REFERENCE
    )
    components["schemas"] |= schemas["$defs"]
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)

    for path, operations in paths.items():
        responses = operations["get"]["responses"]
        responses.pop("422", None)
        responses |= problems(503) if path.startswith(OPEN_PATHS) else problems(401, 404, 503)
    for path in ("/v2/models/{name}/infer", "/v2/models/{name}/versions/{version}/infer"):
        paths[path] = {"post": infer_operation(path)}
    document["paths"] = paths = {
        f"/{route}": {"post": model_operation(route, schemas["$defs"])} for route in SCHEMAS
    } | paths

    if api.state.settings.api_key:  # examples come from training data, and this document is open
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in paths.items():
            for operation in operations.values():
                operation["security"] = [] if path.startswith(OPEN_PATHS) else [{"key": []}]
    else:
        for name, served in api.state.registry.current.items():
            body = paths[f"/{served.route}"]["post"]["requestBody"]["content"]["application/json"]
            body.setdefault("examples", {})[name] = {"value": served.example()}
    return document


def content(schema: type[BaseModel], media: str = "application/json") -> dict[str, Any]:
    return {media: {"schema": {"$ref": REFERENCE.format(model=schema.__name__)}}}


def problems(*statuses: int) -> dict[str, Any]:
    return {
        str(status): {"description": PROBLEMS[status], "content": content(Problem, MEDIA_TYPE)}
        for status in statuses
    }


def model_operation(route: str, schemas: dict[str, Any]) -> dict[str, Any]:
    options = schemas[SCHEMAS[route].__name__]["properties"]
    columns = TableQuery.model_json_schema()["properties"]
    parameters = [
        query_parameter(name, schema, "As in a JSON body, which takes precedence.")
        for name, schema in options.items()
        if name not in ITEM_FIELDS
    ] + [
        query_parameter(name, schema, f"For a CSV body. {schema['description']}")
        for name, schema in columns.items()
    ]
    csv = {"text/csv": {"schema": {"type": "string"}}}
    return {
        "tags": ["Inference"],
        "summary": SUMMARIES[route],
        "operationId": route,
        "parameters": parameters,
        "requestBody": {"required": True, "content": content(SCHEMAS[route]) | csv},
        "responses": {
            "200": {"description": "An answer for each item.", "content": content(REPLIES[route])},
            **problems(*PROBLEMS),
        },
    }


def query_parameter(name: str, schema: dict[str, Any], description: str) -> dict[str, Any]:
    plain = {
        key: value for key, value in schema.get("anyOf", [schema])[0].items() if key != "default"
    }
    return {"name": name, "in": "query", "description": description, "schema": plain}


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
