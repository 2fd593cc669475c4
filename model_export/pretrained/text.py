"""Imports BERT, DistilBERT, RoBERTa, XLM-R and ModernBERT checkpoints: as a classifier, a
regressor, a sentence-transformers embedder, or the encoder of a new model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import normalizers
from torch import Tensor

from seqserve.core.errors import InputError
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.contract import Target
from seqserve.encoder.embed import EMBED
from seqserve.encoder.regress import REGRESS
from seqserve.encoder.text import TextContract, TextInput
from seqserve.task import Route

from ..models.config import EncoderConfig
from ..models.text import IDENTITY_GAIN, TextClassifier, TextConfig, TextPooling
from .checkpoint import Checkpoint, is_regressor, load_weights, read_labels, read_thresholds, rename
from .tokenizer import read_tokenizer


@dataclass(frozen=True)
class Body:
    """A text checkpoint, read: `TextConfig` fields, and weights under `TextClassifier`'s names."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    head_settings: dict[str, Any]  # these two mean something only for a sequence classifier
    head_weights: dict[str, Tensor]


BERT_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")

BERT_NAMES: dict[str, str | None] = {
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
BERT_HEAD_NAMES: dict[str, str | None] = {
    r"^(pooler\.dense|pre_classifier|classifier\.dense)": "pooler",
    r"^classifier(\.out_proj)?": "head",
}
ANY_HEAD = r"^(pooler|pre_classifier|classifier|cls|lm_head|vocab_\w+|qa_outputs)\."


def read_bert(checkpoint: Checkpoint) -> Body:
    checkpoint.require("position_embedding_type", "absolute")
    checkpoint.require("is_decoder", False)
    checkpoint.require("add_cross_attention", False)
    checkpoint.require("pruned_heads", {})
    config, weights = checkpoint.config, rename(checkpoint.read_weights(), BERT_NAMES)
    if "roberta" in config["model_type"]:  # its positions start after the padding id
        table = weights["encoder.positions.table"]
        weights["encoder.positions.table"] = table[config.get("pad_token_id", 1) + 1 :]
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
    own = rename(weights, {ANY_HEAD: None})
    head = {name: weights[name] for name in weights.keys() - own.keys()}
    if "classifier.dense.weight" in head:  # RoBERTa's head does not read its pooler
        head = rename(head, {r"^pooler\.": None})
    head_settings = {"pooling": "first", "pooler": "relu" if distilled else "tanh"}
    return Body({"encoder": encoder}, own, head_settings, rename(head, BERT_HEAD_NAMES))


FULL, SLIDING = "full_attention", "sliding_attention"

MODERNBERT_NAMES: dict[str, str | None] = {
    r"^decoder\.": None,
    r"^model\.": "",
    r"^embeddings\.tok_embeddings\.weight": "words",
    r"^embeddings\.norm": "encoder.entry",
    r"^final_norm": "encoder.norm",
    r"^layers\.": "encoder.layers.",
    r"attn_norm": "attention.norm",
    r"attn\.Wo": "attention.out",
    r"mlp_norm": "feed_forward.norm",
    r"mlp\.Wo": "feed_forward.down",
    r"^head\.dense": "pooler",
    r"^head\.norm": "norm",
    r"^classifier": "head",
}
FUSED = {
    "attn.Wqkv": ("attention.query", "attention.key", "attention.value"),
    "mlp.Wi": ("feed_forward.gate", "feed_forward.up"),
}


def read_modernbert(checkpoint: Checkpoint) -> Body:
    config = checkpoint.config
    checkpoint.require("classifier_pooling", "cls", "mean")
    layers, every = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [SLIDING if n % every else FULL for n in range(layers)]
    encoder = EncoderConfig(
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        ff_width=config["intermediate_size"],
        layers=layers,
        activation=checkpoint.activation("hidden_activation", "gelu"),
        norm_eps=config.get("norm_eps", 1e-5),
        positions="rotary",
        max_tokens=config.get("max_position_embeddings", 8192),
        rotary_base=read_rotary_base(checkpoint, FULL, "global_rope_theta", 160_000),
        windows=[config.get("local_attention", 128) * (kind == SLIDING) for kind in kinds],
    )
    weights = add_zero_biases(split_fused(rename(checkpoint.read_weights(), MODERNBERT_NAMES)))
    weights["encoder.layers.0.attention.norm.weight"] = torch.full([encoder.width], IDENTITY_GAIN)
    own = rename(weights, {r"^(pooler|norm|head)\.": None})
    local_base = read_rotary_base(checkpoint, SLIDING, "local_rope_theta", 10_000)
    head_settings = {
        "pooling": "mean" if config.get("classifier_pooling") == "mean" else "first",
        "pooler": checkpoint.activation("classifier_activation", "gelu"),
        "pooler_norm": True,
    }
    head = {name: weights[name] for name in weights.keys() - own.keys()}
    return Body({"encoder": encoder, "local_rotary_base": local_base}, own, head_settings, head)


def read_rotary_base(checkpoint: Checkpoint, kind: str, older_option: str, default: float) -> float:
    checkpoint.require("rope_scaling", None)
    given = (checkpoint.config.get("rope_parameters") or {}).get(kind) or {}
    if given.get("rope_type", "default") != "default":
        raise InputError(
            f"{checkpoint.name} has rope_type={given['rope_type']!r}. Only 'default' is supported."
        )
    base = given.get("rope_theta", checkpoint.config.get(older_option, default))
    if base is None:
        raise InputError(f"{checkpoint.name} has {older_option}=None. It takes a number.")
    return float(base)


def split_fused(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits each matrix that holds several layers."""
    for fused, layers in FUSED.items():
        for name in [name for name in weights if fused in name]:
            names = (name.replace(fused, layer) for layer in layers)
            weights.update(zip(names, weights.pop(name).chunk(len(layers)), strict=True))
    return weights


def add_zero_biases(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds zero biases to the layers and norms that have none."""
    zeros = {
        name.removesuffix("weight") + "bias": torch.zeros(len(tensor))
        for name, tensor in weights.items()
        if name.endswith(".weight")
    }
    return zeros | weights


MODULES = "modules.json"
ORDER = ("Transformer", "Pooling", "Dense", "Normalize")  # the last two are optional
POOLINGS = {"cls": "first", "mean": "mean", "max": "max"}
DENSE_ACTIVATIONS = {"Tanh": "tanh", "Identity": "linear", "ReLU": "relu", "GELU": "gelu"}


@dataclass(frozen=True)
class Pipeline:
    """What a checkpoint does around its encoder, such as sentence-transformers' pooling."""

    settings: dict[str, Any]  # fields of a `TextConfig`
    weights: dict[str, Tensor] = field(default_factory=dict)  # of its Dense module
    max_tokens: int | None = None  # replaces the tokenizer's limit
    lower_case: bool = False  # before the tokenizer


def has_pipeline(checkpoint: Checkpoint) -> bool:
    return (checkpoint.folder / MODULES).exists()


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    modules = checkpoint.read_as(list, MODULES)
    kinds = [str(module["type"]).rpartition(".")[2] for module in modules]
    paths = dict(zip(kinds, (module["path"] for module in modules), strict=True))
    expected = [kind for kind in ORDER if kind in kinds or kind in ORDER[:2]]
    foreign = any(not str(each["type"]).startswith("sentence_transformers.") for each in modules)
    if kinds != expected or foreign or paths["Transformer"]:
        raise InputError(
            f"{checkpoint.name} has the modules {', '.join(each['type'] for each in modules)}. "
            "Only a Transformer in the top folder and a Pooling are supported, then at most one "
            "Dense and a Normalize."
        )
    shared = checkpoint.read_json("config_sentence_transformers.json", optional=True)
    prompt = (shared.get("prompts") or {}).get(shared.get("default_prompt_name"))
    unsupported = {"default_prompt_name": prompt, "truncate_dim": shared.get("truncate_dim")}
    for option, value in unsupported.items():
        if value:
            raise InputError(
                f"{checkpoint.name} has {option}={shared[option]!r}, which is not supported. "
                "Remove it from config_sentence_transformers.json, and apply it to your texts or "
                "vectors yourself."
            )
    settings = {"pooling": read_pooling(checkpoint, paths["Pooling"])}
    dense, weights = read_dense(checkpoint, paths["Dense"]) if "Dense" in paths else ({}, {})
    own = checkpoint.read_json("sentence_bert_config.json", optional=True)
    return Pipeline(
        {**settings, **dense, "normalize": "Normalize" in paths},
        weights,
        own.get("max_seq_length"),
        own.get("do_lower_case", False),
    )


def read_pooling(checkpoint: Checkpoint, path: str) -> str:
    config = checkpoint.read_json(f"{path}/config.json")
    flags = (key for key, on in config.items() if key.startswith("pooling_mode_") and on)
    older = [key[len("pooling_mode_") :].removesuffix("s").removesuffix("_token") for key in flags]
    modes = config.get("pooling_mode") or older
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in POOLINGS:
        raise InputError(
            f"{checkpoint.name} has pooling_mode={mode!r}. Only one of {', '.join(POOLINGS)} is "
            "supported."
        )
    return POOLINGS[mode]


def read_dense(checkpoint: Checkpoint, path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.read_json(f"{path}/config.json")
    function = config.get("activation_function", "Tanh")
    if (activation := DENSE_ACTIVATIONS.get(function.rpartition(".")[2])) is None:
        raise InputError(
            f"{checkpoint.name} has activation_function={function!r} in {path}. Only "
            f"{', '.join(DENSE_ACTIVATIONS)} are supported."
        )
    if config.get("use_residual"):
        raise InputError(f"{checkpoint.name} has use_residual=True in {path}: it is not supported.")
    width = config["out_features"]
    weights = rename(checkpoint.read_weights(path), {r"^linear\.": "pooler."})
    return {"pooler": activation, "pooler_width": width}, {
        "pooler.bias": torch.zeros(width)
    } | weights


# By a config.json's `model_type`.
FAMILIES: dict[str, Callable[[Checkpoint], Body]] = {
    **dict.fromkeys(BERT_FAMILIES, read_bert),
    "modernbert": read_modernbert,
}
Imported = tuple[TextClassifier, TextInput]


def import_text_model(checkpoint: Checkpoint) -> Imported:
    if checkpoint.architecture.endswith("ForSequenceClassification"):
        return import_classifier(checkpoint, read_body(checkpoint))
    if has_pipeline(checkpoint):
        pipeline = read_pipeline(checkpoint)
        return assemble_model(checkpoint, read_body(checkpoint), pipeline, EMBED, labels=())
    raise InputError(
        f"{checkpoint.name} is a {checkpoint.architecture}, not a sequence classifier or a "
        "sentence-transformers model. Give it a head with "
        f"`seqserve train classifier FILE --from {checkpoint.name}`."
    )


def import_classifier(checkpoint: Checkpoint, body: Body) -> Imported:
    """Imports a checkpoint with its own head. One output is a number, as a cross-encoder gives."""
    outputs = len(body.head_weights["head.weight"])
    head = Pipeline(body.head_settings, body.head_weights)
    if is_regressor(checkpoint, outputs):
        return assemble_model(checkpoint, body, head, REGRESS, labels=("value",), target=Target())
    labels, thresholds = read_labels(checkpoint, outputs), read_thresholds(checkpoint, outputs)
    return assemble_model(
        checkpoint, body, head, CLASSIFY, labels=labels, thresholds=thresholds, numbered=True
    )


def import_backbone(
    checkpoint: Checkpoint, labels: Sequence[str], pooling: TextPooling | None = None
) -> Imported:
    """Imports a checkpoint's encoder, under an untrained head for these labels."""
    if checkpoint.config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture}. A text classifier starts from one "
            f"of: {', '.join(FAMILIES)}."
        )
    with checkpoint.checking():
        own = default_pooling(checkpoint) if has_pipeline(checkpoint) else "mean"
        # Vectors of length 1 make a better start for a head, and for the novelty detector.
        top = Pipeline({"pooling": pooling or own, "normalize": True})
        return assemble_model(
            checkpoint, read_body(checkpoint), top, CLASSIFY, labels=tuple(labels)
        )


def default_pooling(checkpoint: Checkpoint) -> str:
    try:
        return str(read_pipeline(checkpoint).settings["pooling"])
    except InputError:  # a new head needs only the encoder
        return "mean"


def read_body(checkpoint: Checkpoint) -> Body:
    checkpoint.require("quantization_config", None)
    return FAMILIES[checkpoint.config["model_type"]](checkpoint)


def assemble_model(
    checkpoint: Checkpoint, body: Body, top: Pipeline, head: Route, **contract: Any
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
    return network, TextInput(TextContract.model_validate(contract), head, tokenizer)
