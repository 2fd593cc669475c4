"""Nodes of our fused operators: their packed weights, their inputs and their bodies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn

from .attributes import norm_terms
from .blocks import Norm
from .functions import Body
from .graph import Graph, Value
from .weights import LinearPlan, Matrix, pack

NARROWEST_INT8 = 16  # a layer with fewer inputs is no faster in INT8

# An operator's body, and its inputs in the order that its kernel reads them.
# A name in brackets is a matrix, which takes three inputs: weights, terms and smoothing.
PROJECTIONS = "[query] [key] [value] [out]"
OPERATORS: dict[str, tuple[Callable[[Body], Value], str]] = {
    "LinearV1": (Body.linear, "x lengths [layer] positions"),
    "ResidualLinearV1": (Body.residual_linear, "x lengths [layer] residual"),
    "HeadLinearV1": (Body.head_linear, "x [layer]"),
    "PatchLinearV1": (Body.patch_linear, "x [layer] positions residual"),
    "ReadoutV1": (Body.readout, "x [layer] fixed future"),
    "RatesV1": (Body.rates, "x lengths [layer] thresholds"),
    "Int16RatesV1": (Body.int16_rates, "x lengths [layer] thresholds"),
    "NormV1": (Body.norm, "x lengths norm"),
    "PoolV1": (Body.pool, "x lengths"),
    "FeedForwardBlockV1": (Body.feed_forward, "x lengths norm [up] [down]"),
    "AttentionBlockV1": (
        Body.attention_block,
        f"x lengths norm {PROJECTIONS} key_mask bias memory queries",
    ),
    "ChannelBlockV1": (Body.channel_block, f"x lengths norm {PROJECTIONS} key_mask groups"),
    "AttentionV1": (Body.attention, "q k v lengths key_mask"),
}


@dataclass(frozen=True)
class StoredMatrix:
    matrix: Matrix
    values: tuple[Value, Value, Value | None]


Argument = Value | StoredMatrix | None


class FusedGraph(Graph):
    def __init__(
        self,
        precision: Literal["fp32", "int8"],
        plan: Mapping[nn.Module, LinearPlan] | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.plan = precision, plan or {}
        self._matrices: dict[tuple[nn.Module, bool, Norm | None], StoredMatrix] = {}

    def _matrix(
        self, layer: nn.Linear | nn.Conv1d, exact: bool = False, norm: Norm | None = None
    ) -> StoredMatrix:
        """Packs a layer once, however many nodes use it, with the terms of `norm` in it."""
        if (key := (layer, exact, norm)) not in self._matrices:
            weight = layer.weight.transpose(1, -1).flatten(1)  # a convolution: [out, taps * in]
            bias: Tensor | None = layer.bias
            if norm:
                gain, shift = norm_terms(norm)
                weight, bias = weight * gain, nn.functional.linear(shift, weight, bias)
            plan = self.plan.get(layer, LinearPlan())
            self._matrices[key] = self._store(
                weight, bias, replace(plan, exact=plan.exact or exact)
            )
        return self._matrices[key]

    def _store(self, weight: Tensor, bias: Tensor | None, plan: LinearPlan) -> StoredMatrix:
        if self.precision == "fp32" or weight.shape[1] < NARROWEST_INT8:
            plan = replace(plan, exact=True)
        matrix = pack(weight, bias, plan)
        smoothing = None if matrix.smoothing is None else self.constant(matrix.smoothing)
        values = self.constant(matrix.weights), self.constant(matrix.terms), smoothing
        return StoredMatrix(matrix, values)

    def _fused(self, name: str, inputs: Mapping[str, Argument], **attributes: Any) -> Value:
        define, signature = OPERATORS[name]
        values: dict[str, Value | None] = {}
        matrices = {}
        for key in (word.strip("[]") for word in signature.split()):
            argument = inputs.get(key)
            if isinstance(argument, StoredMatrix):
                keys = key, f"{key}_terms", f"{key}_smoothing"
                values.update(zip(keys, argument.values, strict=True))
                matrices[key] = argument.matrix
            else:
                values[key] = argument

        body = Body({key for key, value in values.items() if value}, matrices, attributes)
        function = body.as_function(name, list(values), [define(body)], sorted(attributes))
        return self._add_call(function, list(values.values()), attributes)[0]
