"""What every whole model offers to training and export."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from seqserve.core.record import Record

from ..graph.builder import Values
from ..graph.graph import Graph


class Network(nn.Module, ABC):
    """A whole model. `forward` and `emit` give the same named outputs for the same named inputs."""

    kind: ClassVar[str]  # stored in manifests, so it never changes
    Config: ClassVar[type[Record]]
    config: Record

    @abstractmethod
    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]: ...

    @abstractmethod
    def emit(self, graph: Graph, inputs: Values) -> Values:
        """Writes `forward` to a graph. Axis 0 of each input and output is the batch."""

    def architecture(self) -> dict[str, Any]:
        return {"kind": self.kind, "config": self.config.model_dump(mode="json")}


def copy_weights(source: nn.Module, target: nn.Module, skip: str | tuple[str, ...] = ()) -> None:
    """Copies each tensor that has one name and shape in both, unless it starts with `skip`."""
    own = target.state_dict()
    for name, tensor in source.state_dict().items():
        if name in own and own[name].shape == tensor.shape and not name.startswith(skip):
            own[name].copy_(tensor)
