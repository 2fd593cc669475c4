"""Builds small graphs and runs them, on the kernels or on the portable bodies."""

import tempfile
from functools import partialmethod
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from seqserve.model_export.blocks import Layout
from seqserve.model_export.graph.builder import Operator
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.models.encoder import Encoder
from seqserve.runtime.session import Session


def randomize(module):
    """Norms start as the identity and relative biases as zero, which would hide mistakes."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if "norm" in name or name == "bias.weight":
                parameter += 0.3 * torch.randn_like(parameter)
    return module.eval()


def build(emit, inputs, precision="fp32", plan=None):
    """`emit(graph, **values)` gives the one output. `inputs` only lend their types and ranks."""
    graph = CpuGraph(precision, plan)
    graph.add_network(lambda graph, values: {"y": emit(graph, **values)}, inputs)
    return graph


def load(graph, *, threads=1, kernels=True):
    """A function from named inputs to the one output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.onnx")
        graph.save(path)
        session = Session(path, graph.precision, threads=threads, use_kernels=kernels)
    assert session.uses_kernels == kernels
    return lambda inputs: session.run(inputs)["y"]


def choose_kernels(native):
    """Inside this block, operators on arrays run their kernels, or else their bodies."""
    return patch.object(Operator, "run", partialmethod(Operator.run, native=native))


def answers(graph, inputs, each_isa):
    """From the portable body, then from each instruction set."""
    yield load(graph, kernels=False)(inputs)
    for _ in each_isa():
        yield load(graph)(inputs)


def tensors(inputs):
    return {name: torch.tensor(array) for name, array in inputs.items()}


def real(y, lengths):
    """The real tokens of all rows."""
    return np.concatenate([row[:length] for row, length in zip(y, lengths, strict=True)])


def error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def batch(lengths, width, tokens=None):
    x = torch.randn(len(lengths), tokens or max(lengths), width).numpy()
    return {"x": x, "lengths": np.array(lengths, np.int32)}


class WholeEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.encoder = randomize(Encoder(config))

    @torch.no_grad()
    def expected(self, inputs):
        given = tensors(inputs)
        layout = Layout(given["lengths"], given.get("key_mask"), given.get("groups"))
        return self.encoder(given["x"], layout, given.get("queries")).numpy()

    def emit(self, graph, x, lengths, key_mask=None, groups=None, queries=None):
        return self.encoder.emit(graph, x, Layout(lengths, key_mask, groups), queries)
