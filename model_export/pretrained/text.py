"""Text checkpoints: as a classifier, a regressor, an embedder, or the start of a new model."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import normalizers

from seqserve.core.errors import InputError
from seqserve.encoder.classify.text.task import TextTask
from seqserve.encoder.embed.text import TextEmbedderTask
from seqserve.encoder.regress.text import TextRegressorTask

from ..models.text_classifier import TextClassifier, TextConfig, TextPooling
from . import bert, modernbert
from .body import Body
from .checkpoint import Checkpoint, load_weights
from .heads import is_regressor, read_labels, read_thresholds
from .sentence import Pipeline, has_pipeline, read_pipeline
from .tokenizer import read_tokenizer

# By a config.json's `model_type`.
FAMILIES: dict[str, Callable[[Checkpoint], Body]] = {
    **dict.fromkeys(bert.FAMILIES, bert.read_body),
    modernbert.FAMILY: modernbert.read_body,
}
Imported = tuple[TextClassifier, TextTask]


def import_text_model(checkpoint: Checkpoint) -> Imported:
    if checkpoint.architecture.endswith("ForSequenceClassification"):
        return import_classifier(checkpoint, read_body(checkpoint))
    if has_pipeline(checkpoint):
        pipeline = read_pipeline(checkpoint)
        return assemble(checkpoint, read_body(checkpoint), pipeline, TextEmbedderTask, labels=())
    raise InputError(
        f"{checkpoint.name} is a {checkpoint.architecture}, not a sequence classifier or a "
        "sentence-transformers model. Give it a head with "
        f"`seqserve train classifier FILE --from {checkpoint.name}`."
    )


def import_classifier(checkpoint: Checkpoint, body: Body) -> Imported:
    """With its own head and label names. One output is a number, as a cross-encoder gives."""
    outputs = len(body.head_weights["head.weight"])
    head = Pipeline(body.head_settings, body.head_weights)
    if is_regressor(checkpoint, outputs):
        return assemble(checkpoint, body, head, TextRegressorTask, labels=("value",))
    labels, thresholds = read_labels(checkpoint, outputs), read_thresholds(checkpoint, outputs)
    return assemble(
        checkpoint, body, head, TextTask, labels=labels, thresholds=thresholds, numbered=True
    )


def import_backbone(
    checkpoint: Checkpoint, labels: Sequence[str], pooling: TextPooling | None = None
) -> Imported:
    """The encoder of any such checkpoint, under an untrained head for these labels."""
    if checkpoint.config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture}. A text classifier starts from one "
            f"of: {', '.join(FAMILIES)}."
        )
    with checkpoint.checking():
        own = own_pooling(checkpoint) if has_pipeline(checkpoint) else "mean"
        # Vectors of length 1 make a better start for a head, and for the novelty detector.
        top = Pipeline({"pooling": pooling or own, "normalize": True})
        return assemble(checkpoint, read_body(checkpoint), top, TextTask, labels=tuple(labels))


def own_pooling(checkpoint: Checkpoint) -> str:
    try:
        return str(read_pipeline(checkpoint).settings["pooling"])
    except InputError:  # a new head needs only the encoder
        return "mean"


def read_body(checkpoint: Checkpoint) -> Body:
    checkpoint.require("quantization_config", None)
    return FAMILIES[checkpoint.config["model_type"]](checkpoint)


def assemble(
    checkpoint: Checkpoint, body: Body, top: Pipeline, task: type[TextTask], **contract: Any
) -> Imported:
    weights, found = body.weights | top.weights, read_tokenizer(checkpoint)
    if "types" in weights and (len(weights["types"]) == 1 or not found.types):
        first_type = weights.pop("types")[0].float()  # it is then a constant
        weights["encoder.positions.table"] = weights["encoder.positions.table"] + first_type
    config = TextConfig(
        vocabulary=len(weights["words"]),
        classes=len(contract["labels"]),
        token_types=len(weights.get("types", ())),
        **body.settings,
        **top.settings,
    )
    network = TextClassifier(config)
    fresh = ["unit"] if "head.weight" in weights else ["unit", "head"]
    load_weights(network, weights, checkpoint.name, fresh)
    tokenizer = found.tokenizer
    if tokenizer.get_vocab_size() > config.vocabulary:
        raise InputError(
            f"{checkpoint.name}: its tokenizer has {tokenizer.get_vocab_size()} tokens, and its "
            f"weights know {config.vocabulary}."
        )
    if top.lower_case:
        steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    contract["max_tokens"] = int(min(config.encoder.max_tokens, top.max_tokens or found.max_tokens))
    contract["types"] = config.token_types > 0
    return network, task(task.Contract.model_validate(contract), tokenizer=tokenizer)
