"""Imports BERT and its relatives: as a classifier, a regressor, a tagger, a sentence-transformers
embedder, or the encoder of a new model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.embed import EMBED
from seqserve.encoder.entities import ENTITIES
from seqserve.encoder.input import Target
from seqserve.encoder.regress import REGRESS
from seqserve.encoder.text import TextInput
from seqserve.encoder.tokens import TextContract
from seqserve.task import Route

from ..blocks import EncoderConfig
from ..models.text import IDENTITY_GAIN, DebertaConfig, TextClassifier, TextConfig
from .checkpoint import (
    USUAL_SIZES,
    Checkpoint,
    Renaming,
    Settings,
    Weights,
    is_regressor,
    load_weights,
    read_labels,
    read_thresholds,
    rename,
)
from .tokenizer import add_lower_casing, read_tokenizer


@dataclass(frozen=True)
class Body:
    """What a family makes of a config.json. Each dict has fields of a `TextConfig`."""

    settings: dict[str, Any]
    convert: Callable[[Weights], Weights]  # renames its weights as `TextClassifier`'s, head and all
    sequence_head: dict[str, Any]
    token_head: dict[str, Any] = field(default_factory=dict)


POSITIONS = "encoder.positions.table"
BERT_NAMES: Renaming = {
    r"^(bert|distilbert|roberta|mpnet|deberta)\.": "",
    r"^(cls|lm_head|vocab_\w+|qa_outputs|lm_predictions|mask_predictions)\.": None,
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.(position_ids|token_type_ids)$": None,
    r"^embeddings\.word_embeddings\.weight": "words",
    r"^embeddings\.token_type_embeddings\.weight": "types",
    r"^embeddings\.position_embeddings\.weight": POSITIONS,
    r"^embeddings\.LayerNorm": "encoder.norm",
    r"^encoder\.relative_attention_bias": "encoder.bias",
    r"^(encoder|transformer)\.layer\.": "encoder.layers.",
    r"attention\.(self\.query(_proj)?|q_lin|attn\.q)": "attention.query",
    r"attention\.(self\.key(_proj)?|k_lin|attn\.k)": "attention.key",
    r"attention\.(self\.value(_proj)?|v_lin|attn\.v)": "attention.value",
    r"attention\.(output\.dense|out_lin|attn\.o)": "attention.out",
    r"attention\.(output\.)?LayerNorm|sa_layer_norm": "attention.norm",
    r"intermediate\.dense|ffn\.lin1": "feed_forward.up",
    r"output\.dense|ffn\.lin2": "feed_forward.down",
    r"output\.LayerNorm|output_layer_norm": "feed_forward.norm",
    r"^(pooler\.dense|pre_classifier|classifier\.dense)": "pooler",
    r"^classifier(\.out_proj)?": "head",
}
MPNET_BUCKETS = 32  # `transformers` uses this many, whatever the config says


def read_bert_encoder(config: Settings, **changes: Any) -> EncoderConfig:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    distilled = config["model_type"] == "distilbert"
    fields = {
        "sizes": ("dim", "n_heads", "hidden_dim", "n_layers") if distilled else USUAL_SIZES,
        "activation": config.read_activation("activation" if distilled else "hidden_act"),
        "norm_position": "post",
        "norm_eps": 1e-12 if distilled else config.get("layer_norm_eps", 1e-12),
        "positions": "learned",
        "max_tokens": config.get("max_position_embeddings", 512),
    }
    return config.read_encoder(**fields | changes)


def read_bert(config: Settings) -> Body:
    """Reads BERT, DistilBERT, RoBERTa and XLM-R, and MPNet, which adds T5's score bias."""
    family = config["model_type"]
    config.require("relative_attention_num_buckets", MPNET_BUCKETS)
    # These families count positions from after the padding id.
    unused = config.get("pad_token_id", 1) + 1 if "roberta" in family else 2 * (family == "mpnet")
    tokens = config.get("max_position_embeddings", 512) - unused
    encoder = read_bert_encoder(config, max_tokens=tokens, relative_bias=family == "mpnet")

    def convert(weights: Weights) -> Weights:
        if "classifier.dense.weight" in weights:  # this head does not read the encoder's pooler
            weights = rename(weights, {r"\bpooler\.": None})
        weights = rename(weights, BERT_NAMES)
        return weights | {POSITIONS: weights[POSITIONS][unused:]}

    head = {"pooling": "first", "pooler": "relu" if family == "distilbert" else "tanh"}
    return Body({"encoder": encoder}, convert, head)


DEBERTA_NAMES: Renaming = {
    r"^embeddings\.\w+\._weight$": None,  # left over from pretraining
    r"^encoder\.rel_embeddings\.weight": "encoder.distances",
    r"^encoder\.LayerNorm": "encoder.distance_norm",
    r"^encoder\.conv\.conv": "encoder.convolution",
    r"^encoder\.conv\.LayerNorm": "encoder.convolution_norm",
    r"self\.pos_(key|query)_proj": r"distance_\1",
}


def read_deberta(config: Settings) -> Body:
    """Reads DeBERTa-v2, and v3, which differs only in how it was trained."""
    config.require("embedding_size", config["hidden_size"])
    config.require("conv_groups", 1)
    given = config.get("pos_att_type") or []
    terms = {each.strip() for each in given.lower().split("|")} if isinstance(given, str) else given
    by_key, by_query = "c2p" in terms, "p2c" in terms
    usual = config["hidden_size"] // config["num_attention_heads"]
    head_width = config.get("attention_head_size") or usual
    encoder = read_bert_encoder(
        config,
        head_width=head_width,
        score_scale=(head_width * (1 + by_key + by_query)) ** -0.5,
        norm_eps=config.get("layer_norm_eps", 1e-7),
        positions="learned" if config.get("position_biased_input", True) else "none",
    )
    relative, farthest = config.get("relative_attention"), config.get("max_relative_positions", -1)
    tanh = config.get("conv_act", "tanh") == "tanh"
    deberta = DebertaConfig(
        distance_keys=bool(relative and by_key),
        distance_queries=bool(relative and by_query),
        shared_layers=config.get("share_att_key", False),
        farthest=farthest if farthest > 0 else encoder.max_tokens,
        buckets=max(0, config.get("position_buckets", 0)),
        distance_norm="layer_norm" in config.get("norm_rel_ebd", "").lower(),
        taps=config.get("conv_kernel_size", 0),
        convolution_activation=None if tanh else config.read_activation("conv_act"),
    )

    def convert(weights: Weights) -> Weights:
        weights = rename(weights, BERT_NAMES | DEBERTA_NAMES)
        if encoder.positions == "none":  # older checkpoints store a table that they never read
            weights.pop(POSITIONS, None)
        return {"encoder.distances": torch.zeros(2 * deberta.span, encoder.width)} | weights

    head = {"pooling": "first", "pooler": config.read_activation("pooler_hidden_act")}
    return Body({"encoder": encoder, "deberta": deberta}, convert, head)


FULL, SLIDING = "full_attention", "sliding_attention"

MODERNBERT_NAMES: Renaming = {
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


def read_modernbert(config: Settings) -> Body:
    config.require("classifier_pooling", "cls", "mean")
    layers, every = config["num_hidden_layers"], config.get("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types") or [SLIDING if n % every else FULL for n in range(layers)]
    encoder = config.read_encoder(
        activation=config.read_activation("hidden_activation"),
        norm_eps=config.get("norm_eps", 1e-5),
        positions="rotary",
        max_tokens=config.get("max_position_embeddings", 8192),
        rotary_base=read_rotary_base(config, FULL, "global_rope_theta", 160_000),
        windows=[config.get("local_attention", 128) * (kind == SLIDING) for kind in kinds],
    )
    local_base = read_rotary_base(config, SLIDING, "local_rope_theta", 10_000)

    def convert(weights: Weights) -> Weights:
        weights = add_zero_biases(split_fused(rename(weights, MODERNBERT_NAMES)))
        gain = torch.full([encoder.width], IDENTITY_GAIN)
        return weights | {"encoder.layers.0.attention.norm.weight": gain}

    head = {"pooler": config.read_activation("classifier_activation"), "pooler_norm": True}
    pooling = "mean" if config.get("classifier_pooling") == "mean" else "first"
    settings = {"encoder": encoder, "local_rotary_base": local_base}
    return Body(settings, convert, head | {"pooling": pooling}, head)


def read_rotary_base(config: Settings, kind: str, older_option: str, default: float) -> float:
    config.require("rope_scaling", None)
    given = Settings((config.get("rope_parameters") or {}).get(kind) or {}, config.owner)
    given.require("rope_type", "default")
    if (base := given.get("rope_theta", config.get(older_option, default))) is None:
        raise config.refuse(older_option, "It takes a number.")
    return float(base)


def split_fused(weights: Weights) -> Weights:
    """Splits each matrix that holds several layers."""
    for fused, layers in FUSED.items():
        for name in [name for name in weights if fused in name]:
            names = (name.replace(fused, layer) for layer in layers)
            weights.update(zip(names, weights.pop(name).chunk(len(layers)), strict=True))
    return weights


def add_zero_biases(weights: Weights) -> Weights:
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
    """What is done around the encoder, such as sentence-transformers' pooling."""

    settings: dict[str, Any]  # fields of a `TextConfig`
    dense: str | None = None  # the folder of a Dense module
    max_tokens: int | None = None  # replaces the tokenizer's limit
    lower_case: bool = False  # before the tokenizer
    pools_prompt: bool = True  # a prompt's tokens count in the pooling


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
    pooling = checkpoint.read_json(f"{paths['Pooling']}/config.json")
    settings = {"pooling": read_pooling(pooling), "normalize": "Normalize" in paths}
    if "Dense" in paths:
        dense = checkpoint.read_json(f"{paths['Dense']}/config.json")
        dense.require("use_residual", False, None)
        function = dense.get("activation_function", "Tanh").rpartition(".")[2]
        settings["pooler"] = dense.look_up("activation_function", DENSE_ACTIVATIONS, function)
        settings["pooler_width"] = dense["out_features"]
    own = checkpoint.read_json("sentence_bert_config.json", optional=True)
    return Pipeline(
        settings,
        dense=paths.get("Dense"),
        max_tokens=own.get("max_seq_length"),
        lower_case=own.get("do_lower_case", False),
        pools_prompt=pooling.get("include_prompt", True),
    )


def read_pooling(config: Settings) -> str:
    flags = (key for key, on in config.items() if key.startswith("pooling_mode_") and on)
    older = [key[len("pooling_mode_") :].removesuffix("s").removesuffix("_token") for key in flags]
    modes = config.get("pooling_mode") or older
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    return config.look_up("pooling_mode", POOLINGS, mode)


def read_prompts(checkpoint: Checkpoint, pipeline: Pipeline) -> dict[str, Any]:
    """Reads an embedder's named prompts, as fields of its contract."""
    shared = checkpoint.read_json("config_sentence_transformers.json", optional=True)
    if shared.get("truncate_dim"):
        raise shared.refuse("truncate_dim", "It is not supported. Remove it, and cut the vectors.")
    prompts, default = shared.get("prompts") or {}, shared.get("default_prompt_name")
    if default and default not in prompts:
        raise shared.refuse("default_prompt_name", "There is no such prompt.")
    if pipeline.pools_prompt or not any(prompts.values()):
        return {"prompts": prompts, "default_prompt": default}
    unsupported = f"{checkpoint.name} has include_prompt=False, which is not supported"
    if prompts.get(default):
        raise InputError(f"{unsupported}, and a default prompt.")
    progress.print(f"{unsupported}, so its prompts are left out.")
    return {}


# By a config.json's `model_type`.
FAMILIES: dict[str, Callable[[Settings], Body]] = {
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta", "mpnet"), read_bert),
    "deberta-v2": read_deberta,
    "modernbert": read_modernbert,
}
Imported = tuple[TextClassifier, TextInput]


def is_tagger(checkpoint: Checkpoint) -> bool:
    known = checkpoint.config.get("model_type") in FAMILIES
    return known and checkpoint.architecture.endswith("ForTokenClassification")


def import_text_model(checkpoint: Checkpoint) -> Imported:
    """Imports a checkpoint with its own head. One output is a number, as a cross-encoder gives."""
    if checkpoint.architecture.endswith("ForSequenceClassification"):
        if is_regressor(checkpoint):
            return assemble_model(checkpoint, REGRESS, labels=("value",), target=Target())
        labels, thresholds = read_labels(checkpoint), read_thresholds(checkpoint)
        return assemble_model(
            checkpoint, CLASSIFY, labels=labels, thresholds=thresholds, numbered=True
        )
    if is_tagger(checkpoint):
        return assemble_model(checkpoint, ENTITIES, labels=read_labels(checkpoint))
    if has_pipeline(checkpoint):
        top = read_pipeline(checkpoint)
        return assemble_model(checkpoint, EMBED, top, labels=(), **read_prompts(checkpoint, top))
    raise InputError(
        f"{checkpoint.name} is a {checkpoint.architecture}, not a sequence classifier, a token "
        "classifier or a sentence-transformers model. Give it a head with "
        f"`seqserve train classifier FILE --from {checkpoint.name}`."
    )


def import_backbone(
    checkpoint: Checkpoint, labels: Sequence[str], pooling: str | None = None
) -> Imported:
    """Imports a checkpoint's encoder, under an untrained head for these labels."""
    if checkpoint.config.get("model_type") not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture}. A text classifier starts from one "
            f"of: {', '.join(FAMILIES)}."
        )
    with checkpoint.report_faults():
        pooling = pooling or read_own_pooling(checkpoint)
        # Vectors of length 1 make a better start for a head, and for the novelty detector.
        top = Pipeline({"pooling": pooling, "normalize": True})
        return assemble_model(checkpoint, CLASSIFY, top, labels=tuple(labels))


def read_own_pooling(checkpoint: Checkpoint) -> str:
    try:
        return str(read_pipeline(checkpoint).settings["pooling"])
    except InputError:  # a new head needs only the encoder
        return "mean"


def assemble_model(
    checkpoint: Checkpoint, head: Route, pipeline: Pipeline | None = None, **contract: Any
) -> Imported:
    """Builds the model, with the checkpoint's own head unless there is a `pipeline`.

    All that can be refused without the weights is refused before them.
    """
    checkpoint.config.require("quantization_config", None)
    family = checkpoint.config["model_type"]
    body, found = FAMILIES[family](checkpoint.config), read_tokenizer(checkpoint)
    own = body.token_head | {"pooling": None} if head is ENTITIES else body.sequence_head
    top = pipeline or Pipeline(own)
    types = checkpoint.config.get("type_vocab_size", 2 * (family == "bert"))
    config = TextConfig(
        vocabulary=checkpoint.config["vocab_size"],
        classes=len(contract["labels"]),
        token_types=types if found.types and types > 1 else 0,
        **body.settings,
        **top.settings,
    )
    tokenizer = found.tokenizer
    if tokenizer.get_vocab_size() > config.vocabulary:
        raise InputError(
            f"{checkpoint.name}: its tokenizer has {tokenizer.get_vocab_size()} tokens, and its "
            f"weights know {config.vocabulary}."
        )
    if top.lower_case:
        add_lower_casing(tokenizer)
    contract["max_tokens"] = int(min(config.encoder.max_tokens, top.max_tokens or found.max_tokens))
    contract["types"] = config.token_types > 0
    task = TextInput(TextContract.model_validate(contract), head, tokenizer)

    weights = body.convert(checkpoint.read_weights())
    if pipeline:
        weights = rename(weights, {r"^(pooler|norm|head)\.": None})
    elif not config.pooler:  # older token classifiers store a pooler that they never read
        weights = rename(weights, {r"^pooler\.": None})
    if top.dense is not None:
        weights["pooler.bias"] = torch.zeros(top.settings["pooler_width"])
        weights |= rename(checkpoint.read_weights(top.dense), {r"^linear\.": "pooler."})
    if "types" in weights and not config.token_types:  # every token is of the first type
        table = POSITIONS if POSITIONS in weights else "words"
        weights[table] = weights[table] + weights.pop("types")[0].float()
    network = TextClassifier(config)
    load_weights(network, weights, checkpoint.name, ["unit", "head"] if pipeline else ["unit"])
    return network, task
