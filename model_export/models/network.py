"""What every whole model offers to training and export."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any, ClassVar, cast

from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.graph import Graph

# Stored in manifests, so the names on the left never change.
NETWORKS = {
    "series_classifier": "series_classifier:SeriesClassifier",
    "text_classifier": "text_classifier:TextClassifier",
    "image_classifier": "image_classifier:ImageClassifier",
    "swin_classifier": "swin_classifier:SwinClassifier",
    "forecaster": "forecast.forecaster:Forecaster",
    "chronos_bolt": "forecast.chronos:ChronosBolt",
    "chronos_2": "forecast.chronos:Chronos2",
}


class Network(nn.Module, ABC):
    """`forward` and `emit` are twins: the same named inputs give the same named outputs."""

    kind: ClassVar[str]
    Config: ClassVar[type[Record]]
    config: Record

    @abstractmethod
    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]: ...

    @abstractmethod
    def emit(self, graph: Graph) -> None:
        """Declares the graph's inputs, nodes and outputs. Axis 0 of each is the batch."""

    def architecture(self) -> dict[str, Any]:
        return {"kind": self.kind, "config": self.config.model_dump(mode="json")}


def build_network(architecture: dict[str, Any]) -> Network:
    """The untrained network that `Network.architecture` described."""
    network = resolve_name(f"{__package__}.{NETWORKS[architecture['kind']]}")
    return cast(Network, network(network.Config.model_validate(architecture["config"])))


def copy_weights(source: nn.Module, target: nn.Module, skip: str | tuple[str, ...] = ()) -> None:
    """Copies each tensor that has one name and shape in both, unless it starts with `skip`."""
    own = target.state_dict()
    for name, tensor in source.state_dict().items():
        if name in own and own[name].shape == tensor.shape and not name.startswith(skip):
            own[name].copy_(tensor)
