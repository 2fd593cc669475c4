"""What export needs to know of each kind of model in `seqserve.kinds`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seqserve.encoder.image import ImageInput
from seqserve.encoder.series import SeriesInput
from seqserve.encoder.text import TextInput
from seqserve.forecaster.chronos import ChronosTask
from seqserve.forecaster.trained import TrainedTask
from seqserve.forecaster.zero_shot import ZeroShotTask
from seqserve.task import Task

from .graph.chronos import ChronosFraming, ZeroShotFraming
from .graph.forecaster import ForecasterFraming
from .graph.framing import Framing, ImageFraming, SeriesFraming, TaggerFraming, TextFraming
from .models.chronos import Chronos2, ChronosBolt, ZeroShot
from .models.forecaster import Forecaster
from .models.images import ImageClassifier, SwinClassifier
from .models.network import Network
from .models.series import SeriesClassifier
from .models.text import TextClassifier


@dataclass(frozen=True)
class Blueprint:
    """The parts of the graph that one of the library's tasks runs."""

    task: type[Task]
    framing: Callable[[Any], Framing]  # takes the task's contract
    networks: tuple[type[Network], ...]  # any one of which goes inside the framing


BLUEPRINTS = (
    Blueprint(SeriesInput, SeriesFraming, (SeriesClassifier,)),
    Blueprint(TextInput, TextFraming, (TextClassifier,)),
    Blueprint(ImageInput, ImageFraming, (ImageClassifier, SwinClassifier)),
    Blueprint(TrainedTask, ForecasterFraming, (Forecaster,)),
    Blueprint(ZeroShotTask, ZeroShotFraming, (ZeroShot,)),  # before the task that it extends
    Blueprint(ChronosTask, ChronosFraming, (ChronosBolt, Chronos2)),
)


def make_framing(task: Task) -> Framing:
    if task.serves == "tagger":
        return TaggerFraming(task.contract)
    blueprint = next(each for each in BLUEPRINTS if isinstance(task, each.task))
    return blueprint.framing(task.contract)


def build_network(architecture: dict[str, Any]) -> Network:
    """Builds the untrained network that `Network.architecture` described."""
    networks: dict[str, Any] = {each.kind: each for one in BLUEPRINTS for each in one.networks}
    network = networks[architecture["kind"]]
    built: Network = network(network.Config.model_validate(architecture["config"]))
    return built
