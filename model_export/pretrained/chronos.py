"""Chronos-Bolt and Chronos-2."""

from seqserve.core.errors import InputError
from seqserve.forecaster.chronos import PATHS, ChronosContract, ChronosTask

from ..models.chronos import Chronos, Chronos2, ChronosBolt, ChronosConfig
from .checkpoint import Checkpoint, Renaming, Settings, load_weights, rename

BOLT, SECOND = "ChronosBoltModelForForecasting", "Chronos2Model"
SETTINGS = {
    *("context_length", "input_patch_size", "input_patch_stride", "quantiles", "use_reg_token"),
    *("prediction_length", "output_patch_size", "max_output_patches"),
    *("time_encoding_scale", "use_arcsinh"),
}
START_TOKEN, SEPARATOR_TOKEN = 0, 1

BOLT_NAMES: Renaming = {
    r"embed_tokens|^lm_head": None,
    # A lone token attends only to itself, whatever its query, key and position.
    r"^decoder.*SelfAttention\.(q|k|relative_attention_bias)\.": None,
    r"^encoder.*relative_attention_bias": "encoder.bias",
    r"^(encoder.*)layer\.1\.": r"\1feed_forward.",
    r"layer\.1\.": "cross.",
    r"^decoder\.block": "decoder",
    r"^decoder\.final_layer_norm": "norm",
}
SECOND_NAMES: Renaming = {r"inv_freq$": None, r"layer\.1\.": "channels."}
COMMON_NAMES: Renaming = {
    r"^input_patch_embedding": "stem",
    r"^output_patch_embedding": "head",
    r"^encoder\.block": "encoder.layers",
    r"layer\.0\.": "attention.",
    r"layer\.2\.": "feed_forward.",
    r"(SelfAttention|EncDecAttention|self_attention|DenseReluDense|mlp)\.": "",
    r"(final_)?layer_norm": "norm",
    r"\.q\.": ".query.",
    r"\.k\.": ".key.",
    r"\.v\.": ".value.",
    r"\.o\.": ".out.",
    r"\.(wi|hidden_layer)\.": ".up.",
    r"\.(wo|output_layer)\.": ".down.",
    r"\.residual_layer\.": ".skip.",
}


def import_chronos(checkpoint: Checkpoint) -> tuple[Chronos, ChronosTask]:
    settings, bolt = checkpoint.config, checkpoint.architecture == BOLT
    contract = read_contract(Settings(settings["chronos_config"], checkpoint.name), bolt)
    settings.require("is_gated_act", False)
    settings.require("decoder_start_token_id", START_TOKEN)
    encoder = settings.read_encoder(
        ("d_model", "num_heads", "d_ff", "num_layers"),
        head_width=settings["d_kv"],
        activation=settings.read_activation("feed_forward_proj", "relu"),
        bias=False,
        score_scale=1.0,
        norm="rms",
        norm_eps=settings.get("layer_norm_epsilon", 1e-6),
        positions="relative" if bolt else "rotary",
        rotary_base=settings.get("rope_theta", 10_000.0),
        relative_buckets=settings.get("relative_attention_num_buckets", 32),
        relative_distance=settings.get("relative_attention_max_distance", 128),
        channel_attention=not bolt,
    )
    config = ChronosConfig(
        encoder=encoder,
        patch_features=contract.patch * (2 if bolt else 3),
        steps=contract.horizon if bolt else contract.patch,
        quantiles=len(contract.quantiles),
        decoder_layers=settings["num_decoder_layers"] if bolt else 0,
    )
    network = ChronosBolt(config) if bolt else Chronos2(config)
    weights = rename(checkpoint.read_weights(), BOLT_NAMES if bolt else SECOND_NAMES)
    weights = rename(weights, COMMON_NAMES)
    tokens = weights.pop("shared.weight")
    weights["separator"] = tokens[SEPARATOR_TOKEN]
    if bolt:
        weights["start"] = tokens[START_TOKEN]
    load_weights(network, weights, checkpoint.name)
    return network, ChronosTask(contract)


def read_contract(settings: Settings, bolt: bool) -> ChronosContract:
    patch, context = settings["input_patch_size"], settings["context_length"]
    for option in sorted(settings.keys() - SETTINGS):
        raise settings.refuse(option, "It is not supported.")
    settings.setdefault("use_reg_token", False)
    settings.require("use_reg_token", True)
    settings.require("input_patch_stride", patch)
    settings.require("output_patch_size", patch)
    if not set(PATHS) <= set(settings["quantiles"]):
        raise InputError(f"{settings.owner} lacks some of the quantiles 0.1, 0.2, ... 0.9.")
    patches = settings.get("max_output_patches", 1)
    return ChronosContract(
        family="bolt" if bolt else "2",
        context=context,
        horizon=settings["prediction_length"] if bolt else patch * patches,
        patch=patch,
        quantiles=settings["quantiles"],
        arcsinh=settings.get("use_arcsinh", False),
        time_scale=settings.get("time_encoding_scale") or context,
        blend=True,
        floored=True,
    )
