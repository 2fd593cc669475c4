"""Swin image classifiers."""

from seqserve.core.errors import InputError
from seqserve.encoder.classify.image.task import ImageTask

from ..models.config import EncoderConfig
from ..models.swin_classifier import SwinClassifier, SwinConfig
from .checkpoint import Checkpoint, load_weights, rename
from .images import read_patching

ARCHITECTURE = "SwinForImageClassification"

NAMES: dict[str, str | None] = {
    r"^swin\.": "",
    r"relative_position_index$": None,
    r"^embeddings\.patch_embeddings\.projection": "stem",
    r"^embeddings\.norm": "entry",
    r"^embeddings\.position_embeddings": "positions",
    r"^encoder\.layers\.": "stages.",
    r"\.blocks\.": ".",
    r"downsample": "merging",
    r"self\.relative_position_bias_table": "table",
    r"attention\.self": "attention",
    r"attention\.output\.dense": "attention.out",
    r"layernorm_before": "attention.norm",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"layernorm_after": "feed_forward.norm",
    r"^layernorm": "norm",
    r"^classifier": "head",
}


def import_classifier(checkpoint: Checkpoint) -> tuple[SwinClassifier, ImageTask]:
    config, weights = checkpoint.config, rename(checkpoint.read_weights(), NAMES)
    patching, task = read_patching(checkpoint, weights, usual_patch=4)
    window, sizes = (
        config.get("window_size", 7),
        zip(config["depths"], config["num_heads"], strict=True),
    )
    stages = [
        EncoderConfig(
            width=config["embed_dim"] << number,
            heads=heads,
            ff_width=int(config.get("mlp_ratio", 4) * (config["embed_dim"] << number)),
            layers=depth,
            activation=checkpoint.activation("hidden_act", "gelu"),
            norm_eps=config.get("layer_norm_eps", 1e-5),
        )
        for number, (depth, heads) in enumerate(sizes)
    ]
    if any(patches % (window << len(stages) - 1) for patches in patching.grid):
        raise InputError(
            f"{checkpoint.name} has window_size={window}, which does not tile its image_size at "
            "every stage. Padded windows are not supported."
        )
    absolute = config.get("use_absolute_embeddings", False)
    network = SwinClassifier(
        SwinConfig(**dict(patching), stages=stages, window=window, absolute_positions=absolute)
    )
    load_weights(network, weights, checkpoint.name)
    return network, task
