"""What a sentence-transformers checkpoint does around its encoder."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from seqserve.core.errors import InputError

from .checkpoint import Checkpoint, rename

MODULES = "modules.json"
ORDER = ("Transformer", "Pooling", "Dense", "Normalize")  # the last two are optional
POOLINGS = {"cls": "first", "mean": "mean", "max": "max"}
DENSE_ACTIVATIONS = {"Tanh": "tanh", "Identity": "linear", "ReLU": "relu", "GELU": "gelu"}


@dataclass(frozen=True)
class Pipeline:
    settings: dict[str, Any]  # fields of a `TextConfig`
    weights: dict[str, Tensor] = field(default_factory=dict)  # of its Dense module
    max_tokens: int | None = None  # replaces the tokenizer's limit
    lower_case: bool = False  # before the tokenizer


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
    shared = checkpoint.read_json("config_sentence_transformers.json", optional=True)
    prompt = (shared.get("prompts") or {}).get(shared.get("default_prompt_name"))
    unsupported = {"default_prompt_name": prompt, "truncate_dim": shared.get("truncate_dim")}
    for option, value in unsupported.items():
        if value:
            raise InputError(
                f"{checkpoint.name} has {option}={shared[option]!r}, which is not supported. "
                "Remove it from config_sentence_transformers.json, and apply it to your texts or "
                "vectors yourself."
            )
    settings = {"pooling": read_pooling(checkpoint, paths["Pooling"])}
    dense, weights = read_dense(checkpoint, paths["Dense"]) if "Dense" in paths else ({}, {})
    own = checkpoint.read_json("sentence_bert_config.json", optional=True)
    return Pipeline(
        {**settings, **dense, "normalize": "Normalize" in paths},
        weights,
        own.get("max_seq_length"),
        own.get("do_lower_case", False),
    )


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


def read_dense(checkpoint: Checkpoint, path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = checkpoint.read_json(f"{path}/config.json")
    function = config.get("activation_function", "Tanh")
    if (activation := DENSE_ACTIVATIONS.get(function.rpartition(".")[2])) is None:
        raise InputError(
            f"{checkpoint.name} has activation_function={function!r} in {path}. Only "
            f"{', '.join(DENSE_ACTIVATIONS)} are supported."
        )
    if config.get("use_residual"):
        raise InputError(f"{checkpoint.name} has use_residual=True in {path}: it is not supported.")
    width = config["out_features"]
    weights = rename(checkpoint.read_weights(path), {r"^linear\.": "pooler."})
    return {"pooler": activation, "pooler_width": width}, {
        "pooler.bias": torch.zeros(width)
    } | weights
