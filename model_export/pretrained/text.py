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
from seqserve.encoder.text import TextContract, TextInput
from seqserve.task import Route

from ..blocks import EncoderConfig
from ..models.text import IDENTITY_GAIN, DebertaConfig, TextClassifier, TextConfig, TextPooling
from .checkpoint import (
    Checkpoint,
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
BERT_NAMES: dict[str, str | None] = {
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


def read_bert_encoder(checkpoint: Checkpoint, **changes: Any) -> EncoderConfig:
    checkpoint.require("position_embedding_type", "absolute")
    checkpoint.require("is_decoder", False)
    checkpoint.require("add_cross_attention", False)
    checkpoint.require("pruned_heads", {})
    config = checkpoint.config
    distilled = config["model_type"] == "distilbert"
    settings = {
        "width": config["dim" if distilled else "hidden_size"],
        "heads": config["n_heads" if distilled else "num_attention_heads"],
        "ff_width": config["hidden_dim" if distilled else "intermediate_size"],
        "layers": config["n_layers" if distilled else "num_hidden_layers"],
        "activation": checkpoint.activation("activation" if distilled else "hidden_act", "gelu"),
        "norm_position": "post",
        "norm_eps": 1e-12 if distilled else config.get("layer_norm_eps", 1e-12),
        "positions": "learned",
        "max_tokens": config.get("max_position_embeddings", 512),
    }
    return EncoderConfig(**settings | changes)


def read_bert(checkpoint: Checkpoint) -> Body:
    """Reads BERT, DistilBERT, RoBERTa and XLM-R, and MPNet, which adds T5's score bias."""
    config, family = checkpoint.config, checkpoint.config["model_type"]
    checkpoint.require("relative_attention_num_buckets", MPNET_BUCKETS)
    # These families count positions from after the padding id.
    unused = config.get("pad_token_id", 1) + 1 if "roberta" in family else 2 * (family == "mpnet")
    tokens = config.get("max_position_embeddings", 512) - unused
    encoder = read_bert_encoder(checkpoint, max_tokens=tokens, relative_bias=family == "mpnet")

    def convert(weights: Weights) -> Weights:
        if "classifier.dense.weight" in weights:  # this head does not read the encoder's pooler
            weights = rename(weights, {r"\bpooler\.": None})
        weights = rename(weights, BERT_NAMES)
        return weights | {POSITIONS: weights[POSITIONS][unused:]}

    head = {"pooling": "first", "pooler": "relu" if family == "distilbert" else "tanh"}
    return Body({"encoder": encoder}, convert, head)


DEBERTA_NAMES: dict[str, str | None] = {
    r"^embeddings\.\w+\._weight$": None,  # left over from pretraining
    r"^encoder\.rel_embeddings\.weight": "encoder.distances",
    r"^encoder\.LayerNorm": "encoder.distance_norm",
    r"^encoder\.conv\.conv": "encoder.convolution",
    r"^encoder\.conv\.LayerNorm": "encoder.convolution_norm",
    r"self\.pos_(key|query)_proj": r"distance_\1",
}


def read_deberta(checkpoint: Checkpoint) -> Body:
    """Reads DeBERTa-v2, and v3, which differs only in how it was trained."""
    config = checkpoint.config
    checkpoint.require("embedding_size", config["hidden_size"])
    checkpoint.require("conv_groups", 1)
    given = config.get("pos_att_type") or []
    terms = {each.strip() for each in given.lower().split("|")} if isinstance(given, str) else given
    by_key, by_query = "c2p" in terms, "p2c" in terms
    head_width = config.get("attention_head_size") or (
        config["hidden_size"] // config["num_attention_heads"]
    )
    encoder = read_bert_encoder(
        checkpoint,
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
        convolution_activation=None if tanh else checkpoint.activation("conv_act", "gelu"),
    )

    def convert(weights: Weights) -> Weights:
        weights = rename(weights, BERT_NAMES | DEBERTA_NAMES)
        if encoder.positions == "none":  # older checkpoints store a table that they never read
            weights.pop(POSITIONS, None)
        return {"encoder.distances": torch.zeros(2 * deberta.span, encoder.width)} | weights

    head = {"pooling": "first", "pooler": checkpoint.activation("pooler_hidden_act", "gelu")}
    return Body({"encoder": encoder, "deberta": deberta}, convert, head)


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
    local_base = read_rotary_base(checkpoint, SLIDING, "local_rope_theta", 10_000)

    def convert(weights: Weights) -> Weights:
        weights = add_zero_biases(split_fused(rename(weights, MODERNBERT_NAMES)))
        gain = torch.full([encoder.width], IDENTITY_GAIN)
        return weights | {"encoder.layers.0.attention.norm.weight": gain}

    head = {"pooler": checkpoint.activation("classifier_activation", "gelu"), "pooler_norm": True}
    pooling = "mean" if config.get("classifier_pooling") == "mean" else "first"
    settings = {"encoder": encoder, "local_rotary_base": local_base}
    return Body(settings, convert, head | {"pooling": pooling}, head)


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


MODULES, SHARED_SETTINGS = "modules.json", "config_sentence_transformers.json"
ORDER = ("Transformer", "Pooling", "Dense", "Normalize")  # the last two are optional
POOLINGS = {"cls": "first", "mean": "mean", "max": "max"}
DENSE_ACTIVATIONS = {"Tanh": "tanh", "Identity": "linear", "ReLU": "relu", "GELU": "gelu"}


@dataclass(frozen=True)
class Pipeline:
    """What a checkpoint does around its encoder, such as sentence-transformers' pooling."""

    settings: dict[str, Any]  # fields of a `TextConfig`
    own_head: bool = False  # the checkpoint's weights hold the layers that `settings` add
    dense: str | None = None  # or else the folder of a Dense module does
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
    settings = {"pooling": read_pooling(checkpoint, paths["Pooling"])}
    dense = read_dense(checkpoint, paths["Dense"]) if "Dense" in paths else {}
    own = checkpoint.read_json("sentence_bert_config.json", optional=True)
    return Pipeline(
        {**settings, **dense, "normalize": "Normalize" in paths},
        dense=paths.get("Dense"),
        max_tokens=own.get("max_seq_length"),
        lower_case=own.get("do_lower_case", False),
        pools_prompt=checkpoint.read_json(f"{paths['Pooling']}/config.json").get(
            "include_prompt", True
        ),
    )


def read_prompts(checkpoint: Checkpoint, pipeline: Pipeline) -> dict[str, Any]:
    """Reads an embedder's named prompts, as fields of its contract."""
    shared = checkpoint.read_json(SHARED_SETTINGS, optional=True)
    if shared.get("truncate_dim"):
        raise InputError(
            f"{checkpoint.name} has truncate_dim={shared['truncate_dim']!r}, which is not "
            f"supported. Remove it from {SHARED_SETTINGS}, and cut the vectors yourself."
        )
    prompts, default = shared.get("prompts") or {}, shared.get("default_prompt_name")
    if default and default not in prompts:
        raise InputError(
            f"{checkpoint.name} has default_prompt_name={default!r}, and no such prompt."
        )
    if pipeline.pools_prompt or not any(prompts.values()):
        return {"prompts": prompts, "default_prompt": default}
    unsupported = f"{checkpoint.name} has include_prompt=False, which is not supported"
    if prompts.get(default):
        raise InputError(f"{unsupported}, and a default prompt.")
    progress.print(f"{unsupported}, so its prompts are left out.")
    return {}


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


def read_dense(checkpoint: Checkpoint, path: str) -> dict[str, Any]:
    config = checkpoint.read_json(f"{path}/config.json")
    function = config.get("activation_function", "Tanh")
    if (activation := DENSE_ACTIVATIONS.get(function.rpartition(".")[2])) is None:
        raise InputError(
            f"{checkpoint.name} has activation_function={function!r} in {path}. Only "
            f"{', '.join(DENSE_ACTIVATIONS)} are supported."
        )
    if config.get("use_residual"):
        raise InputError(f"{checkpoint.name} has use_residual=True in {path}: it is not supported.")
    return {"pooler": activation, "pooler_width": config["out_features"]}


# By a config.json's `model_type`.
FAMILIES: dict[str, Callable[[Checkpoint], Body]] = {
    **dict.fromkeys(("bert", "distilbert", "roberta", "xlm-roberta", "mpnet"), read_bert),
    "deberta-v2": read_deberta,
    "modernbert": read_modernbert,
}
Imported = tuple[TextClassifier, TextInput]


def is_tagger(checkpoint: Checkpoint) -> bool:
    known = checkpoint.config.get("model_type") in FAMILIES
    return known and checkpoint.architecture.endswith("ForTokenClassification")


def import_text_model(checkpoint: Checkpoint) -> Imported:
    if checkpoint.architecture.endswith("ForSequenceClassification"):
        return import_classifier(checkpoint, read_body(checkpoint))
    if is_tagger(checkpoint):
        body = read_body(checkpoint)
        top = Pipeline(body.token_head | {"pooling": None}, own_head=True)
        return assemble_model(checkpoint, body, top, ENTITIES, labels=read_labels(checkpoint))
    if has_pipeline(checkpoint):
        top, body = read_pipeline(checkpoint), read_body(checkpoint)
        prompts = read_prompts(checkpoint, top)
        return assemble_model(checkpoint, body, top, EMBED, labels=(), **prompts)
    raise InputError(
        f"{checkpoint.name} is a {checkpoint.architecture}, not a sequence classifier, a token "
        "classifier or a sentence-transformers model. Give it a head with "
        f"`seqserve train classifier FILE --from {checkpoint.name}`."
    )


def import_classifier(checkpoint: Checkpoint, body: Body) -> Imported:
    """Imports a checkpoint with its own head. One output is a number, as a cross-encoder gives."""
    head = Pipeline(body.sequence_head, own_head=True)
    if is_regressor(checkpoint):
        return assemble_model(checkpoint, body, head, REGRESS, labels=("value",), target=Target())
    labels, thresholds = read_labels(checkpoint), read_thresholds(checkpoint)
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
    with checkpoint.report_faults():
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
    """Builds the model. All that can be refused without the weights is refused before them."""
    found = read_tokenizer(checkpoint)
    types = checkpoint.config.get(
        "type_vocab_size", 2 * (checkpoint.config["model_type"] == "bert")
    )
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
    weights = read_text_weights(checkpoint, body, top, config)
    network = TextClassifier(config)
    load_weights(network, weights, checkpoint.name, ["unit"] if top.own_head else ["unit", "head"])
    return network, task


def read_text_weights(
    checkpoint: Checkpoint, body: Body, top: Pipeline, config: TextConfig
) -> Weights:
    weights = body.convert(checkpoint.read_weights())
    if not top.own_head:
        weights = rename(weights, {r"^(pooler|norm|head)\.": None})
    elif not config.pooler:  # older token classifiers store a pooler that they never read
        weights = rename(weights, {r"^pooler\.": None})
    if top.dense is not None:
        weights["pooler.bias"] = torch.zeros(top.settings["pooler_width"])
        weights |= rename(checkpoint.read_weights(top.dense), {r"^linear\.": "pooler."})
    if "types" in weights and not config.token_types:  # every token is of the first type
        table = POSITIONS if POSITIONS in weights else "words"
        weights[table] = weights[table] + weights.pop("types")[0].float()
    return weights
