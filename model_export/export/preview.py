"""A trained network on ONNX Runtime without a bundle: one fp32 graph, made in a moment."""

from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqserve.kinds import ROUTES
from seqserve.runtime.plan import Plan, Result, complete
from seqserve.runtime.session import Session
from seqserve.task import Route, Task

from ..graph.cpu import CpuGraph
from ..graph.framing.registry import framing_for
from ..models.network import Network


class Preview:
    """A `Runner` that can be pickled. Its graph is made when it first runs."""

    def __init__(self, network: Network, task: Task) -> None:
        self.network, self.task = network.cpu().eval(), task

    @property
    def main_route(self) -> Route:
        return ROUTES[self.task.route]

    @cached_property
    def session(self) -> Session:
        graph = CpuGraph("fp32")
        framing_for(self.task).emit(graph, self.network.emit)
        with TemporaryDirectory() as folder:  # the session keeps the weights open
            graph.save(path := Path(folder) / "cpu-fp32.onnx")
            return Session(path, "fp32")

    def run(self, plan: Plan[Result]) -> Result:
        return complete(self.session.run, plan, self.task.block_tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preview, (self.network, self.task)
