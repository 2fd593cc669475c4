"""ViT image classifiers, with their preprocessing and label names."""

from collections import Counter
from typing import Any

import numpy as np

from seqserve.data.errors import InputError
from seqserve.routes.classify.image.task import ImageContract, ImageTask

from ..models.config import EncoderConfig
from ..models.image_classifier import ImageClassifier, ImageConfig
from .checkpoint import Checkpoint, load_weights, rename

ARCHITECTURE = "ViTForImageClassification"
PREPROCESSOR = "preprocessor_config.json"

NAMES: dict[str, str | None] = {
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


def import_classifier(checkpoint: Checkpoint) -> tuple[ImageClassifier, ImageTask]:
    checkpoint.require("num_channels", 3)
    checkpoint.require("qkv_bias", True)
    checkpoint.require("problem_type", None, "single_label_classification")
    checkpoint.require("quantization_config", None)
    config, weights = checkpoint.config, rename(checkpoint.read_weights(), NAMES)
    size, patch = pair(config.get("image_size", 224)), pair(config.get("patch_size", 16))
    if size[0] % patch[0] or size[1] % patch[1]:
        raise InputError(f"{checkpoint.name}: patches of {patch} do not tile images of {size}.")
    grid = size[0] // patch[0], size[1] // patch[1]
    encoder = EncoderConfig(
        width=config["hidden_size"],
        heads=config["num_attention_heads"],
        ff_width=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        activation=checkpoint.activation("hidden_act", "gelu"),
        norm_eps=config.get("layer_norm_eps", 1e-12),
        positions="learned",
        max_tokens=1 + grid[0] * grid[1],
    )
    labels = read_labels(checkpoint, len(weights["head.weight"]))
    processor = read_processor(checkpoint, size)
    network = ImageClassifier(
        ImageConfig(
            encoder=encoder, classes=len(labels), grid=grid, patch=patch, **colours(processor)
        )
    )
    weights["stem.weight"] = weights["stem.weight"].movedim(1, -1).flatten(1)  # colour goes last
    weights["encoder.positions.table"] = weights["encoder.positions.table"][0]
    load_weights(network, weights, checkpoint.name)
    contract = ImageContract(
        labels=labels,
        height=size[0],
        width=size[1],
        resample=processor.get("resample", 2),
        tokens=encoder.max_tokens,
    )
    return network, ImageTask(contract)


def pair(size: Any) -> tuple[Any, Any]:
    """Height and width, from any of the spellings that `transformers` saves."""
    if isinstance(size, dict):
        return size.get("height"), size.get("width")
    return (size[0], size[-1]) if isinstance(size, list) else (size, size)


def read_labels(checkpoint: Checkpoint, classes: int) -> tuple[str, ...]:
    """A name that two classes share gets their numbers: ImageNet has two called "crane"."""
    if classes < 2:
        raise InputError(f"{checkpoint.name} has num_labels=1: a regression is not supported.")
    given = checkpoint.config.get("id2label", {})
    names = [str(given.get(str(index), f"LABEL_{index}")) for index in range(classes)]
    uses = Counter(names)
    return tuple(
        f"{name} ({index})" if uses[name] > 1 else name for index, name in enumerate(names)
    )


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
