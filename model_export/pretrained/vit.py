"""ViT image classifiers."""

from seqserve.encoder.classify.image.task import ImageTask

from ..models.config import EncoderConfig
from ..models.image_classifier import ImageClassifier, ImageConfig
from .checkpoint import Checkpoint, load_weights, rename
from .images import read_patching

ARCHITECTURE = "ViTForImageClassification"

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
    config, weights = checkpoint.config, rename(checkpoint.read_weights(), NAMES)
    patching, task = read_patching(checkpoint, weights, usual_patch=16)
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
    weights["encoder.positions.table"] = weights["encoder.positions.table"][0]
    load_weights(network, weights, checkpoint.name)
    return network, task
