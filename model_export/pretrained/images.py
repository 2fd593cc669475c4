"""What image checkpoints share: their patches, their preprocessing and their label names."""

from typing import Any

import numpy as np
from torch import Tensor

from seqserve.core.errors import InputError
from seqserve.encoder.classify.image.task import ImageContract, ImageTask

from ..models.image_classifier import PatchConfig
from .checkpoint import Checkpoint
from .heads import is_regressor, read_labels, read_thresholds

PREPROCESSOR = "preprocessor_config.json"
MOST_TOKENS = 1024  # that an image costs in a batch: Swin's many patches are narrow, and merge


def read_patching(
    checkpoint: Checkpoint, weights: dict[str, Tensor], usual_patch: int
) -> tuple[PatchConfig, ImageTask]:
    """Also turns the convolution `stem.weight` into a layer on patches."""
    checkpoint.require("num_channels", 3)
    checkpoint.require("qkv_bias", True)
    checkpoint.require("quantization_config", None)
    config, classes = checkpoint.config, len(weights["head.weight"])
    if is_regressor(checkpoint, classes):
        raise InputError(f"{checkpoint.name} has num_labels=1: a regression is not supported.")
    size, patch = pair(config.get("image_size", 224)), pair(config.get("patch_size", usual_patch))
    if size[0] % patch[0] or size[1] % patch[1]:
        raise InputError(f"{checkpoint.name}: patches of {patch} do not tile images of {size}.")
    grid = size[0] // patch[0], size[1] // patch[1]
    weights["stem.weight"] = weights["stem.weight"].movedim(1, -1).flatten(1)  # colour goes last
    processor = read_processor(checkpoint, size)
    contract = ImageContract(
        labels=read_labels(checkpoint, classes),
        thresholds=read_thresholds(checkpoint, classes),
        height=size[0],
        width=size[1],
        resample=processor.get("resample", 2),
        tokens=min(1 + grid[0] * grid[1], MOST_TOKENS),
    )
    patching = PatchConfig(classes=classes, grid=grid, patch=patch, **colours(processor))
    return patching, ImageTask(contract)


def pair(size: Any) -> tuple[Any, Any]:
    """Height and width, from any of the spellings that `transformers` saves."""
    if isinstance(size, dict):
        return size.get("height"), size.get("width")
    return (size[0], size[-1]) if isinstance(size, list) else (size, size)


def read_processor(checkpoint: Checkpoint, size: tuple[int, int]) -> dict[str, Any]:
    """Only a plain resize to the model's size is supported."""
    processor = checkpoint.read_json(PREPROCESSOR)
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type", "ViT")
    unsupported = {
        "image_processor_type": not kind.startswith("ViT"),
        "do_center_crop": processor.get("do_center_crop"),
        "size": processor.get("do_resize", True) and pair(processor.get("size", 224)) != size,
    }
    for option in filter(unsupported.get, unsupported):
        raise InputError(
            f"{checkpoint.name} has {option}={processor.get(option, kind)!r} in {PREPROCESSOR}. "
            f"Only ViT's plain resize to {size[0]} by {size[1]} is supported."
        )
    return processor


def colours(processor: dict[str, Any]) -> dict[str, Any]:
    """Its rescaling and normalising as one step, in pixel values."""
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    terms = {"mean": 0.0, "std": 1.0}
    if processor.get("do_normalize", True):
        terms = {name: processor.get(f"image_{name}", 0.5) for name in terms}
    return {name: (np.broadcast_to(each, 3) / factor).tolist() for name, each in terms.items()}
