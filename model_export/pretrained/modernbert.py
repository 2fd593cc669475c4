"""The encoder of ModernBERT."""

import torch
from torch import Tensor

from seqserve.core.errors import InputError

from ..models.config import EncoderConfig
from ..models.modernbert import IDENTITY_GAIN
from .body import Body
from .checkpoint import Checkpoint, rename

FAMILY = "modernbert"
FULL, SLIDING = "full_attention", "sliding_attention"

NAMES: dict[str, str | None] = {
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


def read_body(checkpoint: Checkpoint) -> Body:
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
        rotary_base=rotary_base(checkpoint, FULL, "global_rope_theta", 160_000),
        windows=[config.get("local_attention", 128) * (kind == SLIDING) for kind in kinds],
    )
    weights = with_biases(unfused(rename(checkpoint.read_weights(), NAMES)))
    weights["encoder.layers.0.attention.norm.weight"] = torch.full([encoder.width], IDENTITY_GAIN)
    own = rename(weights, {r"^(pooler|norm|head)\.": None})
    local_base = rotary_base(checkpoint, SLIDING, "local_rope_theta", 10_000)
    head_settings = {
        "pooling": "mean" if config.get("classifier_pooling") == "mean" else "first",
        "pooler": checkpoint.activation("classifier_activation", "gelu"),
        "pooler_norm": True,
    }
    head = {name: weights[name] for name in weights.keys() - own.keys()}
    return Body({"encoder": encoder, "local_rotary_base": local_base}, own, head_settings, head)


def rotary_base(checkpoint: Checkpoint, kind: str, older_option: str, default: float) -> float:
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


def unfused(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits each matrix that holds several layers."""
    for fused, layers in FUSED.items():
        for name in [name for name in weights if fused in name]:
            names = (name.replace(fused, layer) for layer in layers)
            weights.update(zip(names, weights.pop(name).chunk(len(layers)), strict=True))
    return weights


def with_biases(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Zeros for the layers and norms that have none."""
    zeros = {
        name.removesuffix("weight") + "bias": torch.zeros(len(tensor))
        for name, tensor in weights.items()
        if name.endswith(".weight")
    }
    return zeros | weights
