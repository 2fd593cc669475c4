"""OpenAI's `POST /v1/embeddings`, as a translation of `/embed`, and its list of models."""

from base64 import b64encode
from datetime import datetime
from typing import Any, Literal

import msgspec
from pydantic import Field, PositiveInt, SkipValidation

from seqserve.core.errors import InputError
from seqserve.encoder.embed import EMBED
from seqserve.encoder.text import WINDOW_ADVICE

from ..engine.folder import Listing
from ..engine.limits import Outcome, Question
from ..engine.loaded import LoadedModel
from ..engine.registry import Registry
from ..telemetry.calls import Call
from .decoding import Message, decode_object, validate

PATH = "/v1/embeddings"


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


async def embeddings(registry: Registry, call: Call, body: bytes) -> bytes:
    request = validate(EmbeddingsRequest, decode_object(body))
    texts = read_input(request.input)
    listing = registry.choose(EMBED.name, "texts", request.model)
    call.goes_to(loaded := await registry.load(listing, key=call.routing_key()))
    check_dimensions(loaded, request.dimensions)
    call.items = len(texts)
    outcome = await loaded.answer_items(Question.of(EMBED, EMBED.options()), texts, len(body))
    call.record_outcome(outcome)
    return await loaded.write_reply(
        outcome, write_reply, loaded, request.encoding_format == "base64"
    )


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


def read_input(given: object) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not texts or set(map(type, texts)) != {str}:
        raise InputError(
            "input: it takes a string, or a list of one or more. Token ids are not supported, "
            "since each model has its own tokenizer. LangChain's OpenAIEmbeddings sends them "
            "unless it is given `check_embedding_ctx_length=False`."
        )
    return texts


def write_reply(outcome: Outcome, loaded: LoadedModel, packed: bool) -> bytes:
    ((group, rows),) = outcome.find_groups()  # any refused text has failed the request
    vectors, tokens = group.vectors[rows], int(group.tokens[rows].sum())
    warnings: dict[int, list[str]] = {}
    for notice in outcome.roster.notices:
        for place, text in zip(notice.places.tolist(), notice.texts, strict=True):
            warnings.setdefault(place, []).append(text.removesuffix(WINDOW_ADVICE))

    def entry(index: int) -> msgspec.Raw:
        """Encodes one entry at once, so that only one vector is Python objects at a time."""
        vector = vectors[index].astype("<f4")
        numbers = b64encode(vector.tobytes()).decode() if packed else vector.tolist()
        fields: dict[str, Any] = {"object": "embedding", "index": index, "embedding": numbers}
        if index in warnings:
            fields["warnings"] = warnings[index]
        return msgspec.Raw(msgspec.json.encode(fields))

    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    data = list(map(entry, range(len(vectors))))
    return msgspec.json.encode(
        {"object": "list", "model": loaded.name, "data": data, "usage": usage}
    )
