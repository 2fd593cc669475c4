"""What export needs to know of each kind of model in `seqserve.kinds`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from seqserve.task import Task

from ..graph.chronos import ChronosFraming, ZeroShotFraming
from ..graph.forecaster import ForecasterFraming
from ..graph.framing import Framing, ImageFraming, SeriesFraming, TaggerFraming, TextFraming
from ..models.chronos import Chronos2, ChronosBolt, ZeroShot
from ..models.forecaster import Forecaster
from ..models.images import ImageClassifier, SwinClassifier
from ..models.network import Network
from ..models.series import SeriesClassifier
from ..models.text import TextClassifier
from .sections import (
    Section,
    build_class_section,
    build_covariate_section,
    build_entity_section,
    build_estimate_section,
    build_forecast_section,
    describe_id,
    describe_sequence,
    describe_text,
)


@dataclass(frozen=True)
class Head:
    """How export judges and shows one kind of answers."""

    # The report's section, from a holdout, the model's answers to it, and the task.
    build_section: Callable[[Any, Any, Task], Section] | None
    # What INT8 may cost on validation data: a fall in a score, or a rise in an error as a share of
    # it. Of several sets, the first applies whose scores the model has.
    int8_costs: tuple[dict[str, float], ...] = ()
    least_cosine: float | None = None  # in their place: between INT8's vectors and fp32's
    outputs: str = "logits"  # what a message calls them


@dataclass(frozen=True)
class Blueprint:
    """The parts of one kind of model's graph, and how export checks and reports on it."""

    framing: Callable[[Any], Framing]  # takes the task's contract
    networks: tuple[type[Network], ...]  # any one of which goes inside the framing
    head: Head
    describe_item: Callable[..., Section] | None = None  # for the report, given the task


LABEL_COSTS = {"micro_f1": 0.01, "macro_f1": 0.03}, {"accuracy": 0.005, "macro_f1": 0.02}
FORECAST_COSTS = ({"mase": 0.01, "mae": 0.01, "pinball": 0.01},)

CLASSES = Head(build_class_section, LABEL_COSTS)
VALUES = Head(build_estimate_section, ({"rmse": 0.02},))
ENTITIES = Head(build_entity_section, ({"entity_f1": 0.01},))
VECTORS = Head(None, least_cosine=0.99, outputs="vectors")
FORECASTS = Head(build_forecast_section, FORECAST_COSTS, outputs="forecasts")
TRAINED_FORECASTS = replace(FORECASTS, build_section=build_covariate_section)

IMAGE_NETWORKS = ImageClassifier, SwinClassifier
BLUEPRINTS = {
    "series_classifier": Blueprint(SeriesFraming, (SeriesClassifier,), CLASSES, describe_sequence),
    "series_regressor": Blueprint(SeriesFraming, (SeriesClassifier,), VALUES, describe_sequence),
    "text_classifier": Blueprint(TextFraming, (TextClassifier,), CLASSES, describe_text),
    "text_regressor": Blueprint(TextFraming, (TextClassifier,), VALUES, describe_text),
    "text_embedder": Blueprint(TextFraming, (TextClassifier,), VECTORS, describe_text),
    "text_tagger": Blueprint(TaggerFraming, (TextClassifier,), ENTITIES, describe_text),
    "image_classifier": Blueprint(ImageFraming, IMAGE_NETWORKS, CLASSES, describe_id),
    "forecaster": Blueprint(ForecasterFraming, (Forecaster,), TRAINED_FORECASTS),
    "chronos": Blueprint(ChronosFraming, (ChronosBolt, Chronos2), FORECASTS),
    "zero_shot": Blueprint(ZeroShotFraming, (ZeroShot,), FORECASTS),
}


def make_framing(task: Task) -> Framing:
    return BLUEPRINTS[task.kind].framing(task.contract)


def build_network(architecture: dict[str, Any]) -> Network:
    """Builds the untrained network that `Network.architecture` described."""
    networks: dict[str, Any] = {
        each.kind: each for one in BLUEPRINTS.values() for each in one.networks
    }
    network = networks[architecture["kind"]]
    built: Network = network(network.Config.model_validate(architecture["config"]))
    return built
