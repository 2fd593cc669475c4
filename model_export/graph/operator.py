"""An operator with a native kernel and a standard body, usable in a graph or on arrays."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from seqserve.core.arrays import Array
from seqserve.runtime.session import (  # type: ignore[attr-defined]
    kernel_library,
    onnxruntime,
    session_options,
)

from .builder import DOMAIN, IR_VERSION, OPSET, Builder, element_type

ArrayType = tuple[int, int] | None  # the element type and the rank; None for an omitted input


@dataclass(frozen=True)
class Port:
    """An input or an output of a graph. An input with a default is optional."""

    dtype: DTypeLike
    shape: Sequence[int | str]
    default: Array | None = None


@dataclass(frozen=True)
class Operator:
    """`body(builder, *inputs, **attributes)` returns the outputs, made of standard nodes.

    Its positional parameters are the kernel's inputs in order, and None is an omitted one. Its
    keyword-only parameters are the node's attributes.
    """

    name: str
    body: Callable[..., Sequence[str]]

    @cached_property
    def inputs(self) -> list[str]:
        return inspect.getfullargspec(self.body).args[1:]

    def function(self, given: Sequence[bool], attributes: Mapping[str, Any]) -> onnx.FunctionProto:
        """The body for one choice of attributes and of inputs that are given."""
        builder = Builder()
        inputs = [name if there else None for name, there in zip(self.inputs, given, strict=True)]
        results = self.body(builder, *inputs, **attributes)
        outputs = [builder.op("Identity", each) for each in results]  # a result may be an input
        return builder.as_function(self.name, self.inputs, outputs, sorted(attributes))

    def run(self, *arrays: Array | None, native: bool = True, **attributes: Any) -> list[Array]:
        """The outputs for these arrays, with the bits that a served graph computes."""
        types = tuple(None if a is None else (element_type(a.dtype), a.ndim) for a in arrays)
        session = _session(self, types, tuple(attributes.items()), native)
        named = zip(self.inputs, arrays, strict=True)
        feed = {name: np.asarray(array, order="C") for name, array in named if array is not None}
        return list(session.run(None, feed))


@cache
def _session(
    operator: Operator,
    types: tuple[ArrayType, ...],
    settings: tuple[tuple[str, Any], ...],
    native: bool,
) -> onnxruntime.InferenceSession:
    """A graph of one node."""
    attributes = dict(settings)
    function = operator.function([each is not None for each in types], attributes)
    named = list(zip(operator.inputs, types, strict=True))
    inputs = [helper.make_tensor_value_info(n, t[0], [None] * t[1]) for n, t in named if t]
    outputs = [onnx.ValueInfoProto(name=f"output_{i}") for i in range(len(function.output))]
    node = helper.make_node(
        operator.name,
        [name if given else "" for name, given in named],
        [each.name for each in outputs],
        domain=DOMAIN,
        **attributes,
    )
    model = helper.make_model(
        helper.make_graph([node], operator.name, inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
        functions=[function],
        ir_version=IR_VERSION,
    )
    options = session_options(threads=1)
    if native and (library := kernel_library()):
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
