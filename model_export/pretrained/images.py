"""Imports ViT and Swin image classifiers, with their preprocessing and label names."""

from typing import Any

import numpy as np
from torch import Tensor

from seqserve.core.errors import InputError
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.image import ImageContract, ImageInput

from ..blocks import EncoderConfig
from ..models.images import ImageClassifier, ImageConfig, PatchConfig, SwinClassifier, SwinConfig
from .checkpoint import Checkpoint, is_regressor, load_weights, read_labels, read_thresholds, rename

PREPROCESSOR = "preprocessor_config.json"
MOST_TOKENS = 1024  # that an image costs in a batch: Swin's many patches are narrow, and merge


def read_patching(checkpoint: Checkpoint, usual_patch: int) -> tuple[PatchConfig, ImageInput]:
    """Reads how images are resized, scaled and cut into patches."""
    checkpoint.require("num_channels", 3)
    checkpoint.require("qkv_bias", True)
    checkpoint.require("quantization_config", None)
    config, classes = checkpoint.config, checkpoint.outputs
    if is_regressor(checkpoint):
        raise InputError(f"{checkpoint.name} has num_labels=1: a regression is not supported.")
    size, patch = (
        read_size(config.get("image_size", 224)),
        read_size(config.get("patch_size", usual_patch)),
    )
    if size[0] % patch[0] or size[1] % patch[1]:
        raise InputError(f"{checkpoint.name}: patches of {patch} do not tile images of {size}.")
    grid = size[0] // patch[0], size[1] // patch[1]
    processor = read_processor(checkpoint, size)
    contract = ImageContract(
        labels=read_labels(checkpoint),
        thresholds=read_thresholds(checkpoint),
        height=size[0],
        width=size[1],
        resample=processor.get("resample", 2),
        tokens=min(1 + grid[0] * grid[1], MOST_TOKENS),
    )
    patching = PatchConfig(
        classes=classes, grid=grid, patch=patch, **read_colour_scaling(processor)
    )
    return patching, ImageInput(contract, CLASSIFY)


def read_image_weights(checkpoint: Checkpoint, names: dict[str, str | None]) -> dict[str, Tensor]:
    """Reads the weights under our names, with the first convolution as a layer on patches."""
    weights = rename(checkpoint.read_weights(), names)
    weights["stem.weight"] = weights["stem.weight"].movedim(1, -1).flatten(1)  # colour goes last
    return weights


def read_size(size: Any) -> tuple[Any, Any]:
    """Reads height and width, in any of the spellings that `transformers` saves."""
    if isinstance(size, dict):
        return size.get("height"), size.get("width")
    return (size[0], size[-1]) if isinstance(size, list) else (size, size)


def read_processor(checkpoint: Checkpoint, size: tuple[int, int]) -> dict[str, Any]:
    """Reads the image processor, and refuses all but a plain resize to the model's size."""
    processor = checkpoint.read_json(PREPROCESSOR)
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type", "ViT")
    unsupported = {
        "image_processor_type": not kind.startswith("ViT"),
        "do_center_crop": processor.get("do_center_crop"),
        "size": processor.get("do_resize", True) and read_size(processor.get("size", 224)) != size,
    }
    for option in filter(unsupported.get, unsupported):
        raise InputError(
            f"{checkpoint.name} has {option}={processor.get(option, kind)!r} in {PREPROCESSOR}. "
            f"Only ViT's plain resize to {size[0]} by {size[1]} is supported."
        )
    return processor


def read_colour_scaling(processor: dict[str, Any]) -> dict[str, Any]:
    """Folds the processor's rescaling and normalising into one step, in pixel values."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    terms = {"mean": 0.0, "std": 1.0}
    if processor.get("do_normalize", True):
        terms = {name: processor.get(f"image_{name}", 0.5) for name in terms}
    return {name: (np.broadcast_to(each, 3) / factor).tolist() for name, each in terms.items()}


VIT = "ViTForImageClassification"

VIT_NAMES: dict[str, str | None] = {
    r"^vit\.": "",
    r"^pooler\.": None,  # the classifier reads the class token itself
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "encoder.positions.table",
    r"^embeddings\.patch_embeddings\.projection": "stem",
    r"^encoder\.layer\.": "encoder.layers.",
    r"attention\.attention": "attention",
    r"attention\.output\.dense": "attention.out",
    r"layernorm_before": "attention.norm",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"layernorm_after": "feed_forward.norm",
    r"^layernorm": "encoder.norm",
    r"^classifier": "head",
}


def import_vit(checkpoint: Checkpoint) -> tuple[ImageClassifier, ImageInput]:
    config = checkpoint.config
    patching, task = read_patching(checkpoint, usual_patch=16)
    encoder = EncoderConfig(
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        ff_width=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        activation=checkpoint.activation("hidden_act", "gelu"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        positions="learned",
        max_tokens=1 + patching.grid[0] * patching.grid[1],
    )
    network = ImageClassifier(ImageConfig(**dict(patching), encoder=encoder))
    weights = read_image_weights(checkpoint, VIT_NAMES)
    weights["encoder.positions.table"] = weights["encoder.positions.table"][0]
    load_weights(network, weights, checkpoint.name)
    return network, task


SWIN = "SwinForImageClassification"

SWIN_NAMES: dict[str, str | None] = {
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


def import_swin(checkpoint: Checkpoint) -> tuple[SwinClassifier, ImageInput]:
    config = checkpoint.config
    patching, task = read_patching(checkpoint, usual_patch=4)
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
    load_weights(network, read_image_weights(checkpoint, SWIN_NAMES), checkpoint.name)
    return network, task
