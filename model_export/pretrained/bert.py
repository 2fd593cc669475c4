"""BERT, DistilBERT, RoBERTa and XLM-R, as our text classifier."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqserve.data.errors import InputError
from seqserve.routes.classify.text.task import TextContract, TextTask

from ..models.config import EncoderConfig
from ..models.text_classifier import TextClassifier, TextConfig, TextPooling
from .checkpoint import Checkpoint, load_weights, rename
from .tokenizer import read_tokenizer

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")

BODY_NAMES: dict[str, str | None] = {
    r"^(bert|distilbert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.(position_ids|token_type_ids)$": None,
    r"^embeddings\.word_embeddings\.weight": "words",
    r"^embeddings\.token_type_embeddings\.weight": "types",
    r"^embeddings\.position_embeddings\.weight": "encoder.positions.table",
    r"^embeddings\.LayerNorm": "encoder.norm",
    r"^(encoder|transformer)\.layer\.": "encoder.layers.",
    r"attention\.(self\.query|q_lin)": "attention.query",
    r"attention\.(self\.key|k_lin)": "attention.key",
    r"attention\.(self\.value|v_lin)": "attention.value",
    r"attention\.(output\.dense|out_lin)": "attention.out",
    r"attention\.output\.LayerNorm|sa_layer_norm": "attention.norm",
    r"intermediate\.dense|ffn\.lin1": "feed_forward.up",
    r"output\.dense|ffn\.lin2": "feed_forward.down",
    r"output\.LayerNorm|output_layer_norm": "feed_forward.norm",
}
HEAD_NAMES: dict[str, str | None] = {
    r"^(pooler\.dense|pre_classifier|classifier\.dense)": "pooler",
    r"^classifier(\.out_proj)?": "head",
}
ANY_HEAD = r"^(pooler|pre_classifier|classifier|cls|lm_head|vocab_\w+|qa_outputs)\."


def import_classifier(checkpoint: Checkpoint) -> tuple[TextClassifier, TextTask]:
    """A sequence classifier, with its own head and label names."""
    config = checkpoint.config
    if not checkpoint.architecture.endswith("ForSequenceClassification"):
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture}, not a sequence classifier. Give it "
            f"a head with `seqserve train classifier FILE --from {checkpoint.name}`."
        )
    checkpoint.require("problem_type", None, "single_label_classification")
    weights = read_body(checkpoint)
    if "classifier.dense.weight" in weights:  # RoBERTa's head does not read its pooler
        weights = rename(weights, {r"^pooler\.": None})
    weights = rename(weights, HEAD_NAMES)
    classes = len(weights["head.weight"])
    if classes < 2:
        raise InputError(f"{checkpoint.name} has num_labels=1: a regression is not supported.")
    names = config.get("id2label", {})
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(classes)]
    if len(set(labels)) < classes:
        raise InputError(f"{checkpoint.name} gives two classes the same name in id2label.")
    pooler = "relu" if config["model_type"] == "distilbert" else "tanh"
    return assemble(checkpoint, weights, labels, pooling="first", pooler=pooler)


def import_backbone(
    checkpoint: Checkpoint, labels: Sequence[str], pooling: TextPooling
) -> tuple[TextClassifier, TextTask]:
    """The encoder of any such checkpoint, under an untrained head for these labels."""
    if checkpoint.config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture}. A text classifier starts from one "
            f"of: {', '.join(FAMILIES)}."
        )
    weights = rename(read_body(checkpoint), {ANY_HEAD: None})
    return assemble(checkpoint, weights, labels, pooling=pooling or "mean", normalize=True)


def read_body(checkpoint: Checkpoint) -> dict[str, Tensor]:
    checkpoint.require("position_embedding_type", "absolute")
    checkpoint.require("is_decoder", False)
    checkpoint.require("add_cross_attention", False)
    checkpoint.require("pruned_heads", {})
    checkpoint.require("quantization_config", None)
    weights = rename(checkpoint.read_weights(), BODY_NAMES)
    positions = weights["encoder.positions.table"].float()
    if "roberta" in checkpoint.config["model_type"]:  # its positions start after the padding id
        positions = positions[checkpoint.config.get("pad_token_id", 1) + 1 :]
    if len(weights.get("types", ())) == 1:  # one type is a constant
        positions = positions + weights.pop("types")
    return weights | {"encoder.positions.table": positions}


def assemble(
    checkpoint: Checkpoint, weights: dict[str, Tensor], labels: Sequence[str], **head: Any
) -> tuple[TextClassifier, TextTask]:
    config = checkpoint.config
    distilled = config["model_type"] == "distilbert"
    encoder = EncoderConfig(
        width=config["dim" if distilled else "hidden_size"],
        heads=config["n_heads" if distilled else "num_attention_heads"],
        ff_width=config["hidden_dim" if distilled else "intermediate_size"],
        layers=config["n_layers" if distilled else "num_hidden_layers"],
        activation=checkpoint.activation("activation" if distilled else "hidden_act", "gelu"),
        norm_position="post",
        norm_eps=1e-12 if distilled else config.get("layer_norm_eps", 1e-12),
        positions="learned",
        max_tokens=len(weights["encoder.positions.table"]),
    )
    types = len(weights.get("types", ()))
    vocabulary = len(weights["words"])
    network = TextClassifier(
        TextConfig(
            encoder=encoder, vocabulary=vocabulary, classes=len(labels), token_types=types, **head
        )
    )
    has_head = "head.weight" in weights
    load_weights(network, weights, checkpoint.name, fresh=() if has_head else ["head"])
    tokenizer = read_tokenizer(checkpoint)
    if tokenizer.get_vocab_size() > vocabulary:
        raise InputError(
            f"{checkpoint.name}: its tokenizer has {tokenizer.get_vocab_size()} tokens, and its "
            f"weights know {vocabulary}."
        )
    contract = TextContract(
        labels=tuple(labels), max_tokens=encoder.max_tokens, types=types > 0, numbered=has_head
    )
    return network, TextTask(contract, tokenizer=tokenizer)
