"""The OpenAPI document: FastAPI's own, plus the routes of the lean path and live examples."""

from copy import deepcopy
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from seqserve.io.options import CSV, TABLE_TYPES, TEXT, TSV
from seqserve.registry import ROUTES
from seqserve.routes.route import Route

from ..protocols import openai
from ..protocols.oip import InferReply, InferRequest
from .gateway import MEDIA_TYPE
from .schemas import Problem, TableQuery, reply_schema, request_schema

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
OPEN_PATHS = ("/health/", "/v2/health/", "/metrics")


def describe(api: FastAPI, root_path: str) -> dict[str, Any]:
    document = deepcopy(api.openapi())
    paths, components = document["paths"], document["components"]
    if root_path:
        document["servers"] = [{"url": root_path}]
    bodies = [
        schema(route) for route in ROUTES.values() for schema in (request_schema, reply_schema)
    ]
    bodies += [InferRequest, InferReply, openai.EmbeddingsRequest, openai.EmbeddingsReply, Problem]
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
    document["paths"] = paths = {
        f"/{name}": {"post": model_operation(route, schemas["$defs"])}
        for name, route in ROUTES.items()
    } | paths

    if api.state.keys.required:  # examples name models and their columns, and this document is open
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in paths.items():
            for operation in operations.values():
                operation["security"] = [] if path.startswith(OPEN_PATHS) else [{"key": []}]
    else:
        for name, listing in api.state.registry.current.items():
            for route in listing.routes:
                body = paths[f"/{route}"]["post"]["requestBody"]["content"]["application/json"]
                body.setdefault("examples", {})[name] = {"value": listing.example()}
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
