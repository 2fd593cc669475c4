"""Imports ViT and Swin image classifiers, with their preprocessing and label names."""

from typing import Any

import numpy as np
from torch import nn

from seqserve.core.errors import InputError
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.image import ImageContract, ImageInput

from ..blocks import EncoderConfig
from ..models.images import ImageClassifier, ImageConfig, PatchConfig, SwinClassifier, SwinConfig
from .checkpoint import (
    Checkpoint,
    Renaming,
    is_regressor,
    load_weights,
    read_labels,
    read_thresholds,
    rename,
)

VIT, SWIN = "ViTForImageClassification", "SwinForImageClassification"
MOST_TOKENS = 1024  # that an image costs in a batch: Swin's many patches are narrow, and merge

VIT_NAMES: Renaming = {
    r"\bpooler\.": None,  # the classifier reads the class token itself
    r"embeddings\.cls_token": "class_token",
    r"embeddings\.position_embeddings": "encoder.positions.table",
    r"encoder\.layer\.": "encoder.layers.",
    r"layernorm\.": "encoder.norm.",
}
SWIN_NAMES: Renaming = {
    r"relative_position_index$": None,
    r"embeddings\.norm": "entry",
    r"embeddings\.position_embeddings": "positions",
    r"encoder\.layers\.": "stages.",
    r"\.blocks\.": ".",
    r"downsample": "merging",
    r"self\.relative_position_bias_table": "table",
    r"layernorm\.": "norm.",
}
COMMON_NAMES: Renaming = {
    r"^(vit|swin)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "stem",
    r"attention\.(attention|self)": "attention",
    r"attention\.output\.dense": "attention.out",
    r"layernorm_before": "attention.norm",
    r"intermediate\.dense": "feed_forward.up",
    r"output\.dense": "feed_forward.down",
    r"layernorm_after": "feed_forward.norm",
    r"^classifier": "head",
}


def read_patching(checkpoint: Checkpoint, usual_patch: int) -> tuple[PatchConfig, ImageInput]:
    """Reads how images are resized, scaled and cut into patches."""
    config, classes = checkpoint.config, checkpoint.outputs
    config.require("num_channels", 3)
    config.require("qkv_bias", True)
    if is_regressor(checkpoint):
        raise InputError(f"{checkpoint.name} has num_labels=1: a regression is not supported.")
    size = read_size(config.get("image_size", 224))
    patch = read_size(config.get("patch_size", usual_patch))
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
    scaling = read_colour_scaling(processor)
    patching = PatchConfig(classes=classes, grid=grid, patch=patch, **scaling)
    return patching, ImageInput(contract, CLASSIFY)


def load_image_weights(network: nn.Module, checkpoint: Checkpoint, names: Renaming) -> None:
    """Loads the weights under our names, with the first convolution as a layer on patches."""
    weights = rename(checkpoint.read_weights(), names | COMMON_NAMES)
    weights["stem.weight"] = weights["stem.weight"].movedim(1, -1).flatten(1)  # colour goes last
    if names is VIT_NAMES:
        weights["encoder.positions.table"] = weights["encoder.positions.table"][0]
    load_weights(network, weights, checkpoint.name)


def read_size(size: Any) -> tuple[Any, Any]:
    """Reads height and width, in any of the spellings that `transformers` saves."""
    if isinstance(size, dict):
        return size.get("height"), size.get("width")
    return (size[0], size[-1]) if isinstance(size, list) else (size, size)


def read_processor(checkpoint: Checkpoint, size: tuple[int, int]) -> dict[str, Any]:
    """Reads the image processor, and refuses all but a plain resize to the model's size."""
    processor = checkpoint.read_json("preprocessor_config.json")
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type", "ViT")
    unsupported = {
        "image_processor_type": not kind.startswith("ViT"),
        "do_center_crop": processor.get("do_center_crop"),
        "size": processor.get("do_resize", True) and read_size(processor.get("size", 224)) != size,
    }
    for option in filter(unsupported.get, unsupported):
        advice = f"Only ViT's plain resize to {size[0]} by {size[1]} is supported."
        raise processor.refuse(option, advice, processor.get(option, kind))
    return processor


def read_colour_scaling(processor: dict[str, Any]) -> dict[str, Any]:
    """Folds the processor's rescaling and normalising into one step, in pixel values."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    terms = {"mean": 0.0, "std": 1.0}
    if processor.get("do_normalize", True):
        terms = {name: processor.get(f"image_{name}", 0.5) for name in terms}
    return {name: (np.broadcast_to(each, 3) / factor).tolist() for name, each in terms.items()}


def import_vit(checkpoint: Checkpoint) -> tuple[ImageClassifier, ImageInput]:
    config = checkpoint.config
    patching, task = read_patching(checkpoint, usual_patch=16)
    encoder = config.read_encoder(
        activation=config.read_activation("hidden_act"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        positions="learned",
        max_tokens=1 + patching.grid[0] * patching.grid[1],
    )
    network = ImageClassifier(ImageConfig(**dict(patching), encoder=encoder))
    load_image_weights(network, checkpoint, VIT_NAMES)
    return network, task


def import_swin(checkpoint: Checkpoint) -> tuple[SwinClassifier, ImageInput]:
    config = checkpoint.config
    patching, task = read_patching(checkpoint, usual_patch=4)
    window = config.get("window_size", 7)
    sizes = zip(config["depths"], config["num_heads"], strict=True)
    stages = [
        EncoderConfig(
            width=config["embed_dim"] << number,
            heads=heads,
            ff_width=int(config.get("mlp_ratio", 4) * (config["embed_dim"] << number)),
            layers=depth,
            activation=config.read_activation("hidden_act"),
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
    load_image_weights(network, checkpoint, SWIN_NAMES)
    return network, task
