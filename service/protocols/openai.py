"""OpenAI's `POST /v1/embeddings`, as a translation of `/embed`, and its list of models."""

from base64 import b64encode
from datetime import datetime
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field, PositiveInt, SkipValidation

from seqserve.core.errors import InputError
from seqserve.encoder.embed import EMBED
from seqserve.encoder.tokens import WINDOW_ADVICE

from ..engine.limits import Outcome, Question
from ..engine.loaded import LoadedModel
from ..engine.registry import Listing
from ..http.calls import JSON_HEADERS, Call, Reply
from ..http.messages import Message, decode_object, encode_each, validate
from ..http.pages import Models

router = APIRouter(prefix="/v1", tags=["OpenAI"])


class EmbeddingsRequest(Message):
    input: SkipValidation[str | list[str]]
    model: str | None = Field(None, description="Optional when one model fits or is the default.")
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: PositiveInt | None = Field(None, description="Only the model's own width.")
    user: str | None = Field(None, description="Ignored.")


class EmbeddingsEntry(Message):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64: little-endian float32.")
    warnings: list[str] = Field([], description="What was done to the text, such as truncation.")


class EmbeddingsUsage(Message):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(Message):
    object: Literal["list"]
    model: str
    data: list[EmbeddingsEntry]
    usage: EmbeddingsUsage


@router.get("/models", name="openai_models")
async def list_models(registry: Models) -> dict[str, Any]:
    """The models that /v1/embeddings takes, with the embedders first."""
    usable = (m for m in registry.current.values() if m.field == "texts" and EMBED.name in m.routes)
    ranked = sorted(usable, key=lambda each: each.main_route != EMBED.name)
    return {"object": "list", "data": list(map(describe_model, ranked))}


@router.get("/models/{name:path}", name="openai_model")
async def find_model(name: str, registry: Models) -> dict[str, Any]:
    return describe_model(registry.find_named(name))


def describe_model(listing: Listing) -> dict[str, Any]:
    created = int(datetime.fromisoformat(listing.manifest.created).timestamp())
    return {"id": listing.name, "object": "model", "created": created, "owned_by": "seqserve"}


def check_dimensions(loaded: LoadedModel, dimensions: int | None) -> None:
    width = loaded.model.task.contract.embedding_width
    if width and dimensions not in (None, width):
        raise InputError(
            f"dimensions: got {dimensions}. The vectors of {loaded.name} have {width} "
            "numbers, and cannot be shortened. Leave it out."
        )


async def answer(call: Call) -> Reply:
    request = validate(EmbeddingsRequest, decode_object(call.body))
    texts = [request.input] if isinstance(request.input, str) else request.input
    if not isinstance(texts, list) or set(map(type, texts)) != {str}:
        raise InputError(
            "input: it takes a string, or a list of one or more. Token ids are not supported, "
            "since each model has its own tokenizer. LangChain's OpenAIEmbeddings sends them "
            "unless it is given `check_embedding_ctx_length=False`."
        )
    loaded = await call.load(call.registry.choose(EMBED.name, "texts", request.model))
    check_dimensions(loaded, request.dimensions)
    outcome = await call.answer(Question.of(EMBED, EMBED.options()), texts, call.size)
    packed = request.encoding_format == "base64"
    return await call.write_json(lambda: make_reply(outcome, loaded.name, packed)), JSON_HEADERS


def make_reply(outcome: Outcome, model: str, packed: bool) -> dict[str, Any]:
    ((group, rows),) = outcome.find_groups()  # any refused text has failed the request
    vectors, tokens = group.vectors[rows].astype("<f4"), int(group.tokens[rows].sum())
    warnings = outcome.list_warnings()

    def make_entry(index: int) -> dict[str, Any]:
        vector = b64encode(vectors[index].tobytes()).decode() if packed else vectors[index]
        entry = {"object": "embedding", "index": index, "embedding": vector}
        if index in warnings:
            entry["warnings"] = [text.removesuffix(WINDOW_ADVICE) for text in warnings[index]]
        return entry

    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    data = encode_each(map(make_entry, range(len(vectors))))
    return {"object": "list", "model": model, "data": data, "usage": usage}


HANDLERS = {"/v1/embeddings": answer}
