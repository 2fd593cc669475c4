"""Hugging Face's protocols: text-embeddings-inference's routes, and `InferenceClient`'s calls."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field, NonNegativeInt, PositiveInt, SkipValidation

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, TooLargeError, quote_value
from seqserve.core.record import validate_record
from seqserve.encoder.candidates import normalize, sigmoid, softmax
from seqserve.encoder.tokens import WINDOW_ADVICE
from seqserve.io.answers import Answers, WarningSummary
from seqserve.runtime.plan import BATCH_TOKENS

from ..engine.limits import JSON, Question
from ..engine.loaded import HELPER_THREADS, LoadedModel
from ..engine.registry import Listing, Registry
from ..http.calls import Call, Handler, Reply
from ..http.inference import make_headers
from ..http.messages import Message, decode_object, encode_each, validate
from ..http.pages import Models, Open
from ..settings import JSON_BYTES
from .openai import check_dimensions

SCORERS = ("classifier", "NLI model", "cross-encoder", "regressor")
# The roles of the models that can do each thing, in the order that they are chosen unless named.
ROLES: dict[str, Sequence[Sequence[str]]] = {
    "embed": [["embedder"], SCORERS],
    "similarity": [["embedder"], SCORERS],
    "predict": [["classifier"], SCORERS],
    "rerank": [["cross-encoder"], ["embedder"], ["regressor"]],
    "pipeline": [[*SCORERS, "tagger"], ["embedder"]],
    "info": [["embedder"], [*SCORERS, "tagger"]],
}
DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # the names that sentence-transformers tries
DTYPES = {"int8": "int8", "fp16": "float16", "fp32": "float32"}
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "none": np.asarray,
    "sigmoid": sigmoid,
    "softmax": softmax,
}

# Makes a reply, off the event loop if it is long. Its lists may be iterators or arrays.
Document = Callable[[], object]

router = APIRouter(tags=["Hugging Face"])


# Requests


class Truncation(Message):
    truncate: bool | None = Field(None, description="False refuses a text that is too long.")
    truncation_direction: Literal["right", "Right"] | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Reads only the start of a long text, as Hugging Face's servers do."""
        return {"truncate": self.truncate is not False, "window": False}


class EmbedInputs(Truncation):
    """Give the vector of each text, as text-embeddings-inference does"""

    inputs: SkipValidation[str | list[str]]
    normalize: bool | None = None
    prompt_name: str | None = None
    dimensions: PositiveInt | None = Field(None, description="Only the model's own width.")
    encoding_format: Literal["float"] | None = None


class PredictInputs(Truncation):
    """Classify a text, a pair, or a list of lists, as text-embeddings-inference does"""

    inputs: SkipValidation[str | list[str] | list[list[str]]]
    raw_scores: bool = False


class RerankInputs(Truncation):
    """Order texts by how well they answer a query, as text-embeddings-inference does"""

    query: str
    texts: list[str] = Field(min_length=1)
    raw_scores: bool = False
    return_text: bool = False


class Sentences(Message):
    source_sentence: str
    sentences: list[str] = Field(min_length=1)


class SimilarityParameters(Truncation):
    prompt_name: str | None = None


class SimilarityInputs(Message):
    """Give the cosine of one text with each other, as text-embeddings-inference does"""

    inputs: Sentences
    parameters: SimilarityParameters | None = None


class PipelineRequest(Message):
    """Answer huggingface_hub's InferenceClient"""

    inputs: SkipValidation[Any] = Field(description="A text, or a list of them.")
    parameters: dict[str, Any] | None = Field(None, description="Those of the model's task.")


class LabelParameters(Message):
    top_k: PositiveInt | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class CandidateParameters(Message):
    candidate_labels: SkipValidation[Any]
    hypothesis_template: str | None = None
    multi_label: bool | None = None


class EntityParameters(Message):
    aggregation_strategy: Literal["first", "simple"] | None = None
    ignore_labels: list[str] | None = None
    stride: NonNegativeInt | None = Field(None, description="The tokens that windows share.")


@dataclass
class Session:
    """One request's runs of its model, and their warnings."""

    listing: Listing
    loaded: LoadedModel
    call: Call
    size: int  # of the body
    warnings: WarningSummary = field(default_factory=WarningSummary)

    async def ask(
        self, name: str, items: Sequence[object], noun: str, **options: Any
    ) -> tuple[Any, slice]:
        """Gives a route's group of answers, and these items' rows. Messages call them `noun`."""
        route = self.loaded.model.routes[name]
        given = validate_record(route.options, {k: v for k, v in options.items() if v is not None})
        try:
            outcome = await self.call.answer(Question.of(route, given), items, self.size)
        except InputError as error:
            message = re.sub("^texts", noun, str(error))
            raise type(error)(message.replace("`prompt`", "`prompt_name`")) from None
        notices = [  # these protocols have no `window`
            replace(each, texts=[text.removesuffix(WINDOW_ADVICE) for text in each.texts])
            for each in outcome.roster.notices
        ]
        self.warnings.add(Answers(replace(outcome.roster, list_name=noun, notices=notices), []))
        return outcome.find_groups()[0]

    async def embed(self, texts: Sequence[object], noun: str, **options: Any) -> Array:
        group, rows = await self.ask("embed", texts, noun, **options)
        return np.asarray(group.vectors[rows])


def list_entries(entries: Iterator[object], bare: bool = False) -> Document:
    """Replies with a list, or if `bare`, with its only entry."""
    return lambda: next(entries) if bare else encode_each(entries)


def is_normalized(listing: Listing) -> bool:
    return bool(listing.manifest.architecture["config"].get("normalize"))


def asks_similarity(fields: dict[str, Any]) -> bool:
    return isinstance(inputs := fields.get("inputs"), dict) and "source_sentence" in inputs


def list_texts(inputs: object) -> list[Any]:
    texts = inputs if isinstance(inputs, list) else [inputs]
    if set(map(type, texts)) != {str}:
        raise InputError(
            f"inputs: got {quote_value(inputs)}. It takes a string, or a list of one or more. "
            "Token ids are not supported."
        )
    return texts


def pair_texts(text: object, pair: object = None) -> dict[str, object]:
    """Makes an item. An empty second text is still a second text, which a space says."""
    return {"text": text, "pair": " " if pair == "" else pair}


def rank_labels(labels: Sequence[str], scores: Array, top_k: int | None) -> list[dict[str, Any]]:
    order = np.argsort(-scores, kind="stable")[:top_k]
    ranked = zip(order.tolist(), scores[order].tolist(), strict=True)
    return [{"label": labels[place], "score": score} for place, score in ranked]


# text-embeddings-inference


async def embed(session: Session, request: EmbedInputs) -> Document:
    listing, texts = session.listing, list_texts(request.inputs)
    check_dimensions(session.loaded, request.dimensions)
    is_unit = is_normalized(listing)
    if request.normalize is False and is_unit:
        raise InputError(
            f"normalize: false is not supported by {listing.name}, whose last layer normalizes."
        )
    options = request.options | {"prompt": request.prompt_name}
    vectors = await session.embed(texts, "inputs", **options)
    kept = is_unit or request.normalize is False
    return lambda: vectors if kept else normalize(vectors)


async def score_labels(
    session: Session, items: Sequence[object], asked: LabelParameters, **options: Any
) -> Iterator[object]:
    """Ranks each item's labels. A cross-encoder's one number goes through a sigmoid."""
    listing, transform = session.listing, asked.function_to_apply
    group, rows = await session.ask(listing.main_route, items, "inputs", **options)
    if listing.main_route == "classify":
        labels, logits, own = group.labels, group.logits[rows], group.probabilities[rows]
    else:
        labels, logits = listing.manifest.contract["labels"], group.values[rows, None]
        own = logits
        if listing.role == "cross-encoder":
            labels, own = ["LABEL_0"], sigmoid(logits)

    def rank_each() -> Iterator[object]:
        for scores in TRANSFORMS[transform](logits.astype(np.float64)) if transform else own:
            yield rank_labels(labels, scores, asked.top_k)

    return rank_each()


async def predict(session: Session, request: PredictInputs) -> Document:
    inputs: Any = request.inputs
    is_batch = bool(isinstance(inputs, list) and inputs and isinstance(inputs[0], list))
    rows = inputs if is_batch else [inputs if isinstance(inputs, list) else [inputs]]
    if not all(type(row) is list and len(row) in (1, 2) and None not in row for row in rows):
        raise InputError(
            f'inputs: got {quote_value(inputs)}. It takes a string, a pair ["a", "b"], or a '
            'batch of texts and pairs, as in [["a"], ["b", "c"]].'
        )
    asked = LabelParameters(function_to_apply="none" if request.raw_scores else None)
    items = [pair_texts(*row) for row in rows]
    return list_entries(await score_labels(session, items, asked, **request.options), not is_batch)


async def find_cosines(
    session: Session, query: str, texts: list[str], prompts: Sequence[str | None], **options: Any
) -> Array:
    """Embeds the query with the first of two prompts, and the texts with the second."""
    asked = await session.embed([query], "query", prompt=prompts[0], **options)
    found = await session.embed(texts, "texts", prompt=prompts[1], **options)
    cosines = await session.loaded.off_loop(lambda: (normalize(found) * normalize(asked)).sum(1))
    return np.asarray(cosines)


async def rerank(session: Session, request: RerankInputs) -> Document:
    query, texts = request.query, request.texts
    if session.listing.role == "embedder":
        known = session.listing.manifest.contract.get("prompts", {})
        prompts = [next(filter(known.get, each), None) for each in (["query"], DOCUMENT_PROMPTS)]
        scores = await find_cosines(session, query, texts, prompts, **request.options)
    else:
        if (characters := len(query) * len(texts)) > JSON_BYTES:
            raise TooLargeError(
                f"query: it is read with each text, which makes {characters:,} characters. "
                f"The limit is {JSON_BYTES:,}. Shorten it, or send fewer texts."
            )
        items = [pair_texts(query, text) for text in texts]
        session.size += characters
        group, rows = await session.ask("regress", items, "texts", **request.options)
        scores = group.values[rows] if request.raw_scores else sigmoid(group.values[rows])

    def describe(index: int) -> dict[str, object]:
        text = {"text": texts[index]} if request.return_text else {}
        return {"index": index, **text, "score": float(scores[index])}

    return lambda: encode_each(map(describe, np.argsort(-scores, kind="stable").tolist()))


async def compare(session: Session, request: SimilarityInputs) -> Document:
    given, asked = request.inputs, request.parameters or SimilarityParameters()
    prompts = [asked.prompt_name] * 2
    cosines = await find_cosines(
        session, given.source_sentence, given.sentences, prompts, **asked.options
    )
    return cosines.tolist


ACTIONS: dict[str, tuple[type[Message], Callable[[Session, Any], Awaitable[Document]]]] = {
    "embed": (EmbedInputs, embed),
    "predict": (PredictInputs, predict),
    "rerank": (RerankInputs, rerank),
    "similarity": (SimilarityInputs, compare),
}


@router.get("/health", name="tei_health")
async def check_ready(gateway: Open) -> None:
    """Ready, as text-embeddings-inference says it."""
    gateway.registry.check_ready()


@router.get("/models/{name}/health", include_in_schema=False)
async def check_model(name: str, registry: Models) -> None:
    registry.check_ready()
    await registry.load(registry.find_named(name))


@router.get("/info", name="tei_info")
@router.get("/models/{name}/info", include_in_schema=False)
async def describe_model(request: Request, registry: Models, gateway: Open) -> dict[str, Any]:
    """A text model, as text-embeddings-inference describes it. An embedder comes first."""
    listing = choose_model(registry, "info", request.path_params.get("name"))
    manifest, is_reranker = listing.manifest, listing.role == "cross-encoder"
    labels = ["LABEL_0"] if is_reranker else manifest.contract["labels"]
    numbers = {label: number for number, label in enumerate(labels)}
    classes = {"id2label": {str(n): label for label, n in numbers.items()}, "label2id": numbers}
    kind: dict[str, Any] = {"reranker" if is_reranker else "classifier": classes}
    if listing.role == "embedder":
        pooling = manifest.architecture["config"]["pooling"]
        kind = {"embedding": {"pooling": "cls" if pooling == "first" else pooling}}
    source = (manifest.source if listing.is_imported else None) or {}
    return {
        "model_id": source["name"] if source.get("revision") else listing.name,
        "model_sha": source.get("revision"),
        "served_model_name": listing.name,
        "model_dtype": DTYPES[listing.summarize()["precision"]],
        "model_type": kind,
        "max_concurrent_requests": gateway.settings.max_queue,
        "max_input_length": manifest.contract["max_tokens"],
        "max_batch_tokens": gateway.settings.batch_tokens or BATCH_TOKENS,
        "max_batch_requests": None,
        "max_client_batch_size": gateway.settings.max_items,
        "auto_truncate": True,
        "tokenization_workers": HELPER_THREADS,
        "version": version("seqserve"),
        "sha": None,
        "docker_label": None,
    }


# InferenceClient. It never says which task it means, so the model and the body decide.


async def run_pipeline(session: Session, fields: dict[str, Any]) -> Document:
    role, inputs = session.listing.role, fields.get("inputs")
    if asks_similarity(fields) and role != "tagger":
        return await compare(session, validate(SimilarityInputs, fields))
    if role == "embedder" and not has_candidates(fields):
        if isinstance(fields.get("parameters"), dict | None):  # they may be here or at the top
            fields |= fields.pop("parameters", None) or {}
        request = validate(EmbedInputs, fields)
        if request.normalize is None and not is_normalized(session.listing):
            request.normalize = False  # a pipeline gives what the model's own modules give
        return await embed(session, request)
    parameters, is_lone = validate(PipelineRequest, fields).parameters or {}, type(inputs) is str
    if role == "tagger":
        return await find_entities(session, inputs, validate(EntityParameters, parameters))
    if has_candidates(fields) and "classify" in session.listing.routes:
        options = dict(validate(CandidateParameters, parameters))
        group, rows = await session.ask("classify", list_texts(inputs), "inputs", **options)
        entries = (rank_labels(group.labels, shares, None) for shares in group.probabilities[rows])
        return list_entries(entries, is_lone)
    items = [
        pair_texts(each["text"], each.get("text_pair"))
        if isinstance(each, dict) and {"text"} <= each.keys() <= {"text", "text_pair"}
        else each
        for each in (inputs if isinstance(inputs, list) else [inputs])
    ]
    return list_entries(await score_labels(session, items, validate(LabelParameters, parameters)))


def has_candidates(fields: dict[str, Any]) -> bool:
    parameters = fields.get("parameters")
    return isinstance(parameters, dict) and parameters.get("candidate_labels") is not None


async def find_entities(session: Session, inputs: object, asked: EntityParameters) -> Document:
    stride, ignored = None, set(asked.ignore_labels or ())
    if asked.stride is not None:
        room = session.listing.manifest.contract["max_tokens"] - 2  # without the special tokens
        if (stride := room - asked.stride) < 1:
            raise InputError(f"stride: got {asked.stride}. Windows may share {room - 1} tokens.")
    group, rows = await session.ask("entities", list_texts(inputs), "inputs", stride=stride)

    def translate(index: int) -> list[dict[str, Any]]:
        (record,) = group.records(slice(index, index + 1))
        return [
            {"entity_group": each["label"], "score": each["confidence"], "word": each["text"]}
            | {"start": each["start"], "end": each["end"]}
            for each in record["entities"]
            if each["label"] not in ignored
        ]

    return list_entries(map(translate, range(rows.start, rows.stop)), type(inputs) is str)


# Routes


def choose_model(registry: Registry, action: str, name: object) -> Listing:
    if name is None:
        return registry.find_by_role(f"/{action}", *ROLES[action])
    listing = registry.find_named(str(name))
    if listing.field != "texts" or not any(listing.role in roles for roles in ROLES[action]):
        raise InputError(
            f"model: {listing.name} cannot answer this. It takes `{listing.field}` on "
            f"/{listing.main_route}."
        )
    return listing


async def answer(name: str | None, action: str | None, call: Call) -> Reply:
    """Answers one of the `ACTIONS`, or with None a call of `InferenceClient`.

    A model is named by the path, or else by the body's `model`.
    """
    if call.query:
        raise InputError("This route takes its options in the body, and no query string.")
    registry, fields = call.registry, decode_object(call.body)
    name = name or fields.pop("model", None)
    if name is None and action is None:  # a server with one model, which the body must suit
        if has_candidates(fields):
            name = registry.find_for_candidates().name
        elif "parameters" not in fields or asks_similarity(fields):
            name = choose_model(registry, "info", None).name
    listing = choose_model(registry, action or "pipeline", name)
    loaded = await call.load(listing)
    session = Session(listing.find(loaded.version) or listing, loaded, call, call.size)
    if action is None:
        document = await run_pipeline(session, fields)
    else:
        schema, act = ACTIONS[action]
        document = await act(session, validate(schema, fields))
    return await call.write_json(document), make_headers(JSON, loaded.model, session.warnings)


async def answer_either_embed(own: Handler, call: Call) -> Reply:
    """Answers `/embed`, which is text-embeddings-inference's route if the body has `inputs`."""
    may_be = call.media_type == JSON and b'"inputs"' in call.body
    is_theirs = may_be and "inputs" in decode_object(call.body)
    return await (answer(None, "embed", call) if is_theirs else own(call))


HANDLERS = {f"/{action}": partial(answer, None, action) for action in ACTIONS}
# `/models/NAME` stands for a server that has only that model.
MODEL_PATH = re.compile(rf"/|/models/(.+?)(?:/({'|'.join(ACTIONS)}))?/?")
