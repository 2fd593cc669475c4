"""A student's sizes and first weights. `distill` and `prune` differ only in their `Recipe`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from seqserve.core.console import progress
from seqserve.core.errors import InputError

from ...models.config import EncoderConfig
from ...models.network import Network, copy_weights
from ...models.series_classifier import SeriesClassifier
from ...models.text_classifier import TextClassifier
from ..batching import Batch
from ..settings import Settings, override
from .prune import kept_layers, obstacle, prune_into

UNIT_MULTIPLE = 32  # the kernels pad a layer's outputs to this
SERIES_SETTINGS = ("stem_width", "dilations", "filters")  # others would change what it reads


@dataclass(frozen=True)
class Recipe:
    name: str
    heads: float  # this and `units` are the shares of the teacher's that stay
    units: float
    learning_rate: float  # at width 64; wider encoders take smaller steps
    fewest_updates: int
    epoch_items: int | None
    only_cuts: bool  # every weight comes from the teacher


# Both keep every layer: at the same speed, a deep, thin student stays closer to its teacher.
DISTILL = Recipe("distill", 1 / 4, 1 / 8, 2e-3, 1000, None, only_cuts=False)
PRUNE = Recipe("prune", 2 / 3, 5 / 8, 4e-4, 120, 4000, only_cuts=True)


def student_encoder(old: EncoderConfig, recipe: Recipe, given: dict[str, Any]) -> EncoderConfig:
    """The recipe's shares apply only when no size is given."""
    if given.keys() & {"max_tokens", "channel_attention"}:
        raise InputError("`max_tokens` and `channel_attention` stay the teacher's. Remove them.")
    defaults: dict[str, Any] = {"dropout": 0.0, "head_width": old.head_size}
    if not given.keys() & {"width", "layers", "heads", "ff_width"}:
        units = math.ceil(old.ff_width * recipe.units / UNIT_MULTIPLE) * UNIT_MULTIPLE
        defaults["ff_width"] = min(units, old.ff_width)
        if old.positions != "relative":
            defaults["heads"] = max(1, round(old.heads * recipe.heads))
    elif "width" in given:
        old = old.model_copy(update={"head_width": None})
        del defaults["head_width"]
    if old.windows and isinstance(layers := given.get("layers"), int) and 0 < layers < old.layers:
        defaults["windows"] = [old.window(index) for index in kept_layers(old.layers, layers)]
    if recipe.only_cuts and old.merges and given.get("layers", old.layers) != old.layers:
        raise InputError("A model with `merges` must keep all its layers. Leave out --layers.")
    return override(old, defaults | given)


def build_student(teacher: Network, recipe: Recipe, settings: Settings) -> Network:
    """With the teacher's weights wherever they fit as they are."""
    config: Any = teacher.config
    encoder, model = student_encoder(config.encoder, recipe, settings["encoder"]), settings["model"]
    is_series = isinstance(teacher, SeriesClassifier)
    if recipe.only_cuts and (reason := obstacle(config.encoder, encoder)):
        raise InputError(f"This cannot be pruned: {reason}. `seqserve distill` takes any shape.")
    allowed = SERIES_SETTINGS if is_series and not recipe.only_cuts else ()
    if fixed := sorted(model.keys() - set(allowed)):
        raise InputError(f"`{fixed[0]}` stays as the teacher has it. Remove it from [model].")
    if allowed:  # a series model spends most of its time before the encoder
        model = {"filters": 0, "stem_width": max(2, config.stem_width // 4 * 2)} | model
        if model["filters"] not in (0, config.filters):
            raise InputError(f"`filters` takes 0, or the teacher's {config.filters}.")
    if isinstance(teacher, TextClassifier) and encoder.width != config.encoder.width:
        model = {"normalize": False}  # a new head on vectors of length 1 would learn too slowly
    student = type(teacher)(override(config, {**model, "encoder": encoder}))
    copy_weights(teacher, student)
    return student


def inherit(teacher: Network, student: Network, samples: Sequence[Batch]) -> None:
    """Gives the student what else it can take from the teacher. The samples have no padding."""
    old: Any = teacher.config
    new: Any = student.config
    shapes = {name: each.shape for name, each in teacher.state_dict().items()}
    stem = {name: each for name, each in student.state_dict().items() if name.startswith("stem.")}
    same_stem = all(shapes.get(name) == each.shape for name, each in stem.items())
    if same_stem and not obstacle(old.encoder, new.encoder):
        progress.print("Choosing the heads and units to keep")
        prune_into(teacher, student, samples)
    if isinstance(teacher, TextClassifier) and isinstance(student, TextClassifier):
        if new.encoder.width < old.encoder.width:
            student.words.data = main_components(teacher.words.detach(), new.encoder.width)
        # Words that the data lacks would fall out of step with the trained ones.
        student.words.requires_grad_(new.encoder.width > old.encoder.width)


def main_components(table: torch.Tensor, count: int) -> torch.Tensor:
    """[rows, width] -> [rows, count], along the directions in which the rows differ most."""
    with torch.autocast("cpu", enabled=False):
        centred = table - table.mean(0)
        directions: torch.Tensor = torch.linalg.eigh(centred.T @ centred).eigenvectors
        return centred @ directions[:, -count:]
