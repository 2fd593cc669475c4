"""What a model's `emit` writes to: standard nodes, plus the fused operators of one device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor, nn

from seqserve.core.arrays import Array

from .blocks import Activation, Attention, FeedForward, Layout, Norm, Pooling, RelativeBias
from .builder import DOMAIN, IR_VERSION, OPSET, Builder, Operand, Value, element_type
from .operator import Operator
from .saving import live_nodes, names_read, write_weights
from .stock import stock_patches, stock_pool, stock_rates, stock_readout

__all__ = ["Graph", "Value"]


class Graph(Builder, ABC):
    """Values between operators are float32 on every device, and `lengths` are int32 [batch].

    The padding of an input may hold anything finite; that of an output is finite and meaningless.
    Where `lengths` is None, every token is real.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.metadata: dict[str, str] = {}
        self._overloads: dict[bytes, str] = {}
        self._defaults: dict[Value, Array] = {}
        # During `splice`: the inputs that the inner model reads, and the outputs that it gave.
        self._spliced: tuple[Mapping[str, Value], dict[str, Value]] | None = None

    def input(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str], default: Array | None = None
    ) -> Value:
        """With a `default`, callers may leave the input out.

        Its free axes then need names of their own: ONNX Runtime takes equal names for equal sizes.
        """
        if self._spliced:
            return self._spliced[0][name]
        self.inputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        if default is not None:
            self._defaults[name] = np.asarray(default, dtype)
        return name

    def output(
        self, name: str, value: Value, shape: Sequence[int | str], dtype: DTypeLike = np.float32
    ) -> None:
        if self._spliced:
            self._spliced[1][name] = value
            return
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        self.outputs.append(helper.make_tensor_value_info(name, element_type(dtype), shape))

    def splice(
        self, emit: Callable[["Graph"], None], inputs: Mapping[str, Value]
    ) -> dict[str, Value]:
        """Adds a model as a part of this graph: it reads `inputs`, and its outputs are returned."""
        outputs: dict[str, Value] = {}
        self._spliced = inputs, outputs
        emit(self)
        self._spliced = None
        return outputs

    def call(self, operator: Operator, *operands: Operand, **attributes: Any) -> list[Value]:
        """The outputs of one of our operators. It runs on the host, beside a GPU too."""
        function = operator.function([each is not None for each in operands], attributes)
        return self._add_call(function, operands, attributes)

    def _add_call(
        self,
        function: onnx.FunctionProto,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        """Adds the node, and the body for its configuration unless the graph has it already."""
        text = function.SerializeToString()
        if text not in self._overloads:
            function.overload = self._overloads[text] = f"form{len(self._overloads)}"
            self.functions.append(function)
        count = len(function.output)
        outputs = self.node(function.name, operands, count, domain=DOMAIN, **attributes)
        self.nodes[-1].overload = self._overloads[text]
        return outputs

    def operators(self) -> list[str]:
        """The names of our own operators in this graph."""
        return sorted({function.name for function in self.functions})

    def save(self, path: Path) -> None:
        """Writes the graph, and its weights beside it in a file that ONNX Runtime maps."""
        nodes = live_nodes(self.nodes, [output.name for output in self.outputs])
        read = {name for node in nodes for name in names_read(node)}
        constants = {name: array for name, array in self.constants.items() if name in read}
        initializers = write_weights(constants, path.with_suffix(".weights"))
        initializers += [numpy_helper.from_array(v, name) for name, v in self._defaults.items()]
        domains = sorted({node.domain for node in nodes} - {""})
        model = helper.make_model(
            helper.make_graph(nodes, path.stem, self.inputs, self.outputs, initializers),
            opset_imports=[helper.make_opsetid("", OPSET)]
            + [helper.make_opsetid(domain, 1) for domain in domains],
            functions=self.functions,
            ir_version=IR_VERSION,
            producer_name="seqserve",
        )
        helper.set_model_props(model, self.metadata)
        path.write_bytes(model.SerializeToString())

    def fuse(self, operator: Operator, *operands: Operand) -> Value:
        """An operator inside the network: one node on a CPU, and its body on a GPU."""
        (y,) = operator.body(self, *map(self.value, operands))
        return y

    def add_residual(self, x: Value, update: Value) -> Value:
        """x + update, both [batch, tokens, width]."""
        return self.op("Add", x, update)

    def lone_cross_block(
        self, block: Attention, x: Value, memory: Value, layout: Layout[Value]
    ) -> Value:
        """Pre-norm cross attention of a single token, x [batch, 1, width]."""
        return self.attention_block(block, x, layout, memory=memory)

    def add_positions(self, table: Tensor, x: Value) -> Value:
        """x [batch, tokens, width] + table[:tokens]."""
        return self.op("Add", x, self.op("Slice", table, [0], self.size(x, 1), [0]))

    def segments(self, x: Value, lengths: Value, size: int) -> Value:
        """The mean, then the maximum, of each run of `size` real tokens.

        [batch, tokens, width] -> [batch, ceil(tokens / size), 2 * width]. Size 0 takes the whole
        row and gives [batch, 2 * width].
        """
        return stock_pool(self, x, lengths, "mean_max", size)

    def firing_rates(self, layer: nn.Conv1d, x: Value, lengths: Value, thresholds: Tensor) -> Value:
        """The mean over real steps of clamp(convolution - threshold, 0, 1).

        `thresholds` is [levels, filters]; the result is [batch, levels * filters].
        """
        response = self.convolution(layer, x, lengths, exact=True)
        return stock_rates(self, response, thresholds, lengths)

    def patch_linear(
        self,
        layer: nn.Linear,
        x: Value,
        size: int,
        *,
        before: int = 0,
        width: int | None = None,
        residual: Value | None = None,
        exact: bool = False,
    ) -> Value:
        """A layer on patches of x [batch, steps, features], which has `size` values in each item.

        Those get `before` zeros in front, and enough behind to fill the last patch. The outputs
        are cut into tokens of `width`, and added to `residual` [batch, tokens, width].
        """
        patches = stock_patches(self, x, size, before, layer.in_features)
        y = self.linear(layer, patches, exact=exact)
        y = self.op("Reshape", y, [0, -1, width]) if width else y
        return self.op("Add", y, residual) if residual else y

    def readout(
        self, layer: nn.Linear, x: Value, fixed: Tensor, future: Value, patch: int
    ) -> Value:
        """x [batch, patches, width] and `future` [batch, steps, features] -> [batch, steps, 3].

        The layer gives three offsets for each step of a patch, then a change to the weights `fixed`
        [steps, features]. With those, a step's features add to its first offset.
        """
        projected = self.linear(layer, x, exact=True)
        return stock_readout(self, projected, fixed, future, len(fixed), patch)

    @abstractmethod
    def embedding(self, table: Tensor, ids: Value) -> Value:
        """int32 [batch, tokens] -> [batch, tokens, width]."""

    @abstractmethod
    def linear(
        self,
        layer: nn.Linear,
        x: Value,
        lengths: Value | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        """[batch, tokens, in] or [batch, in] -> the same rank. `exact` never quantizes."""

    @abstractmethod
    def convolution(
        self,
        layer: nn.Conv1d,
        x: Value,
        lengths: Value,
        *,
        activation: Activation | None = None,
        exact: bool = False,
    ) -> Value:
        """[batch, steps, in] -> [batch, steps, out], with zeros beyond each row's own ends.

        Odd kernel sizes, any dilation, stride 1, one group.
        """

    @abstractmethod
    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value: ...

    @abstractmethod
    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        """[batch, tokens, width] -> [batch, width]."""

    @abstractmethod
    def feed_forward(self, block: FeedForward, x: Value, lengths: Value | None) -> Value: ...

    @abstractmethod
    def attention_block(
        self,
        block: Attention,
        x: Value,
        layout: Layout[Value],
        *,
        bias: RelativeBias | None = None,
        memory: Value | None = None,
        queries: Value | None = None,
    ) -> Value:
        """As `Attention.forward`; with `queries` (int32 [batch, n]), only at those positions."""

    @abstractmethod
    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """As `ChannelAttention.across`."""

    @abstractmethod
    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        layout: Layout[Value],
        *,
        heads: int,
        head_size: int,
        scale: float,
    ) -> Value:
        """Bare attention of q [batch, n, inner] on k and v [batch, keys, inner]."""
