"""What a model's `emit` writes to: standard nodes, plus the fused operators of one device."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor, nn

from seqserve.core.arrays import Array
from seqserve.runtime.bundle import WEIGHTS

from .builder import DOMAIN, IR_VERSION, OPSET, Builder, Operand, Operator, Value, element_type

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Pooling = Literal["mean", "max"]
Norm = nn.LayerNorm | nn.RMSNorm

T = TypeVar("T")

DISTANCE_MARGIN = 16  # distances past the farthest, which the kernel's spare lanes read


@dataclass(frozen=True)
class Layout(Generic[T]):
    """Which tokens of a padded batch are real, and which rows belong together.

    Holds tensors in `forward`, and the names of graph values in `emit`.
    """

    lengths: T | None = None  # int32 [batch]; padding is on the right. None: there is none
    key_mask: T | None = None  # bool [batch, tokens]; False hides a token from attention
    groups: T | None = None  # int32 [batch]; neighbouring rows with one id are one series


class BlockConfig(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def norm(self) -> Literal["layer", "rms"]: ...
    @property
    def norm_position(self) -> Literal["pre", "post"]: ...
    @property
    def rotary_base(self) -> float: ...
    @property
    def global_tokens(self) -> int: ...


class Block(Protocol):
    """A residual block with one norm."""

    norm: Norm

    @property
    def config(self) -> BlockConfig: ...
    def named_children(self) -> Iterator[tuple[str, nn.Module]]: ...


class FeedForward(Block, Protocol):
    up: nn.Linear
    down: nn.Linear


class Attention(Block, Protocol):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    out: nn.Linear
    scale: float
    window: int  # 0 is dense
    causal: bool
    rotary: bool


class RelativeBias(Protocol):
    reach: int

    def by_distance(self) -> Tensor:
        """Tabulates the bias as [heads, 2 * reach + 1], indexed by key - query + reach."""


def emit_real_tokens(nodes: Builder, x: Value, lengths: Value) -> Value:
    """Marks the tokens that are not padding: bool [batch, tokens]."""
    ends = nodes.op("Unsqueeze", nodes.cast(lengths, np.int64), [1])
    return nodes.op("Less", nodes.count(x, 1), ends)


def emit_pool(nodes: Builder, x: Value, lengths: Value, mode: str, span: int) -> Value:
    """Pools each run of `span` real tokens, or with 0 the whole row. An empty run gives zeros.

    The mode is "mean", "max", or "mean_max" for the two side by side.
    """
    real = nodes.op("Unsqueeze", emit_real_tokens(nodes, x, lengths), [2])

    def reduce(kind: str, values: Value, neutral: float) -> Value:
        values = nodes.op("Where", real, values, neutral)
        if span:
            missing = nodes.op("Mod", nodes.op("Neg", nodes.size(values, 1)), [span])
            shape = nodes.op("Concat", [0, -1, span], nodes.size(values, 2), axis=0)
            padded = nodes.op("Pad", values, nodes.op("Concat", [0], missing, axis=0), neutral, [1])
            values = nodes.op("Reshape", padded, shape)
        return nodes.op(kind, values, [-2], keepdims=0)

    counts = reduce("ReduceSum", nodes.constant(1.0), 0.0)
    parts = [
        reduce("ReduceMax", x, -math.inf)
        if part == "max"
        else nodes.op("Div", reduce("ReduceSum", x, 0.0), counts)
        for part in mode.split("_")
    ]
    pooled = nodes.op("Concat", *parts, axis=-1)
    return nodes.op("Where", nodes.op("Greater", counts, 0.0), pooled, 0.0)


def emit_distances(
    nodes: Builder, q: Value, k: Value, offsets: Value, tables: Sequence[Value]
) -> Value:
    """Emits DeBERTa's terms of the scores, [batch, heads, queries, keys], before their scale.

    q and k are [batch, heads, tokens, head], and `offsets` is query - key. `tables` has the keys
    and the queries of the distances, each [heads, head, 2 * side + 1].
    """
    op, reach = nodes.op, nodes.op("Sub", nodes.size(k, 2), 1)
    side = op("Div", nodes.size(tables[0], 2), 2)
    near = op("Sub", side, reach), op("Add", op("Add", side, reach), 1), [2]
    by_query, by_key = (
        op("MatMul", x, op("Slice", table, *near)) for x, table in zip((q, k), tables, strict=True)
    )
    shape = op("Concat", op("Shape", q, end=3), nodes.size(k, 2), axis=0)
    places = op("Expand", op("Add", offsets, reach), shape)
    by_key = op("GatherElements", op("Transpose", by_key, perm=[0, 1, 3, 2]), places, axis=2)
    return op("Add", op("GatherElements", by_query, places, axis=3), by_key)


def emit_rates(nodes: Builder, response: Value, thresholds: Operand, lengths: Value) -> Value:
    """Averages how far each response passes each threshold, up to 1, over the real steps.

    [batch, steps, filters] and [levels, filters] -> [batch, levels * filters].
    """
    excess = nodes.op("Sub", nodes.op("Unsqueeze", response, [2]), thresholds)
    fired = nodes.op("Reshape", nodes.op("Clip", excess, 0.0, 1.0), [0, 0, -1])
    return emit_pool(nodes, fired, lengths, "mean", 0)


def emit_patches(nodes: Builder, x: Value, size: int, before: int, inputs: int) -> Value:
    """Cuts each item's `size` values into [batch, patches, inputs], padded with zeros."""
    after = -(before + size) % inputs
    if before or after:
        x = nodes.op("Pad", nodes.op("Reshape", x, [0, size]), [0, before, 0, after])
    return nodes.op("Reshape", x, [0, (before + size + after) // inputs, inputs])


def emit_readout(
    nodes: Builder, projected: Value, fixed: Operand, future: Value, steps: int, patch: int
) -> Value:
    """Does `Graph.readout` after its layer, from [batch, patches, 3 * patch + features]."""
    offsets = nodes.op("Reshape", nodes.op("Slice", projected, [0], [3 * patch], [2]), [0, -1, 3])
    changes = nodes.op("Slice", projected, [3 * patch], nodes.size(projected, 2), [2])
    changes = nodes.op("Gather", changes, np.arange(steps) // patch, axis=1)
    guided = nodes.op("ReduceSum", nodes.op("Mul", nodes.op("Add", changes, fixed), future), [2])
    guided = nodes.op("Pad", guided, [0, 0, 0, 0, 0, 2])
    return nodes.op("Add", nodes.op("Slice", offsets, [0], [steps], [1]), guided)


INLINE_BYTES = 1024  # smaller constants stay in the graph, where shape inference can read them
CACHE_LINE = 64  # a cache line, so that no vector load of mapped weights straddles two


StoredOffsets = Mapping[bytes, int]  # of the arrays in a bundle's `WEIGHTS`, by `digest_array`


def digest_array(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def write_weights(
    constants: Mapping[Value, Array], path: Path, stored: StoredOffsets | None
) -> list[onnx.TensorProto]:
    """Makes the initializers. Large ones go into a new file at `path`, unless they are `stored`."""
    tensors = []
    with path.open("wb") as file:
        for name, array in constants.items():
            if array.nbytes < INLINE_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            if stored and (digest := digest_array(array)) in stored:
                location, offset = WEIGHTS, stored[digest]
            else:
                file.write(bytes(-file.tell() % CACHE_LINE))
                location, offset = path.name, file.tell()
                file.write(array.tobytes())
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=element_type(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": location, "offset": offset, "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
    return tensors


def collect_inputs(node: onnx.NodeProto) -> set[Value]:
    """Collects the node's inputs, and those of the nodes in its subgraphs."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(filter(None, node.input)).union(*map(collect_inputs, inner))


def drop_dead_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Collection[Value]
) -> list[onnx.NodeProto]:
    """Keeps the nodes that an output depends on, in order."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            live.append(node)
            needed.update(collect_inputs(node))
    return live[::-1]


class Graph(Builder, ABC):
    """A whole graph for one device. A subclass chooses the nodes for each layer.

    Values between operators are float32 on every device, and `lengths` are int32 [batch].

    The padding of an input may hold anything finite; that of an output is finite and meaningless.
    Where `lengths` is None, every token is real.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.functions: list[onnx.FunctionProto] = []
        self.metadata: dict[str, str] = {}
        # Nodes of constants alone, which ONNX Runtime computes once. They stay out of subgraphs.
        self.at_load = self.make_inner()
        self.at_load.constants = self.constants
        self._overloads: dict[bytes, str] = {}
        self._defaults: dict[Value, Array] = {}
        # During `splice`: the inputs that the inner model reads, and the outputs that it gave.
        self._spliced: tuple[Mapping[str, Value], dict[str, Value]] | None = None

    def input(
        self, name: str, dtype: DTypeLike, shape: Sequence[int | str], default: Array | None = None
    ) -> Value:
        """Declares an input. With a `default`, callers may leave it out.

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

    def choose(
        self, condition: Value, chosen: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """Adds an If, so that only one of two parts runs. Their weights stay in this graph."""
        outer, branches = self.nodes, {}
        for name, emit in (("then_branch", chosen), ("else_branch", otherwise)):
            self.nodes = []
            result = self.op("Identity", emit())
            nodes, outputs = (
                drop_dead_nodes(self.nodes, [result]),
                [onnx.ValueInfoProto(name=result)],
            )
            branches[name] = helper.make_graph(nodes, self.make_name(name), [], outputs)
        self.nodes = outer
        return self.op("If", condition, **branches)

    def replace_rows(
        self,
        answers: Value,
        mask: Value,
        rows: Mapping[str, Value],
        emit: Callable[[Mapping[str, Value]], Value],
    ) -> Value:
        """Replaces `answers` [batch, n] by what `emit` makes of `rows`, where `mask` [batch, 1] is.

        Here it computes every row, so that no shape on a GPU depends on a value.
        """
        return self.op("Where", mask, emit(rows), answers)

    def call(self, operator: Operator, *operands: Operand, **attributes: Any) -> list[Value]:
        """Adds one of our operators and gives its outputs. It always runs on the host."""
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
        """Lists the names of our own operators in this graph."""
        return sorted({function.name for function in self.functions})

    def save(self, path: Path, stored: StoredOffsets | None = None) -> None:
        """Writes the graph, and its weights beside it in a file that ONNX Runtime maps."""
        outputs = [output.name for output in self.outputs]
        nodes = drop_dead_nodes(self.at_load.nodes + self.nodes, outputs)
        read = {name for node in nodes for name in collect_inputs(node)}
        constants = {name: array for name, array in self.constants.items() if name in read}
        initializers = write_weights(constants, path.with_suffix(".weights"), stored)
        initializers += [numpy_helper.from_array(v, name) for name, v in self._defaults.items()]
        inner = [each for node in nodes for part in node.attribute for each in part.g.node]
        domains = sorted({node.domain for node in (*nodes, *inner)} - {""})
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
        """Adds an operator inside the network: one node on a CPU, and its body on a GPU."""
        (y,) = operator.body(self, *map(self.value, operands))
        return y

    def add_residual(self, x: Value, update: Value) -> Value:
        """Adds `update` to x, both [batch, tokens, width]."""
        return self.op("Add", x, update)

    def lone_cross_block(
        self, block: Attention, x: Value, memory: Value, layout: Layout[Value]
    ) -> Value:
        """Adds pre-norm cross attention for a single token, x [batch, 1, width]."""
        return self.attention_block(block, x, layout, memory=memory)

    def add_positions(self, table: Tensor, x: Value) -> Value:
        """Adds the first rows of `table` to x [batch, tokens, width]."""
        return self.op("Add", x, self.op("Slice", table, [0], self.size(x, 1), [0]))

    def segments(self, x: Value, lengths: Value, size: int) -> Value:
        """Pools each run of `size` real tokens into its mean, then its maximum.

        [batch, tokens, width] -> [batch, ceil(tokens / size), 2 * width]. Size 0 takes the whole
        row and gives [batch, 2 * width].
        """
        return emit_pool(self, x, lengths, "mean_max", size)

    def firing_rates(self, layer: nn.Conv1d, x: Value, lengths: Value, thresholds: Tensor) -> Value:
        """Averages clamp(convolution - threshold, 0, 1) over the real steps.

        `thresholds` is [levels, filters]; the result is [batch, levels * filters].
        """
        response = self.convolution(layer, x, lengths, exact=True)
        return emit_rates(self, response, thresholds, lengths)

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
        """Applies a layer to patches of x [batch, steps, features], with `size` values an item.

        Those get `before` zeros in front, and enough behind to fill the last patch. The outputs are
        cut into tokens of `width`, and added to `residual` [batch, tokens, width].
        """
        patches = emit_patches(self, x, size, before, layer.in_features)
        y = self.linear(layer, patches, exact=exact)
        y = self.op("Reshape", y, [0, -1, width]) if width else y
        return self.op("Add", y, residual) if residual else y

    def readout(
        self, layer: nn.Linear, x: Value, fixed: Tensor, future: Value, patch: int
    ) -> Value:
        """Turns a token for each future patch into each step's median and two log distances.

        x [batch, patches, width] and `future` [batch, steps, features] -> [batch, steps, 3].

        The layer gives three offsets for each step of a patch, then a change to the weights `fixed`
        [steps, features]. With those, a step's features add to its first offset.
        """
        projected = self.linear(layer, x, exact=True)
        return emit_readout(self, projected, fixed, future, len(fixed), patch)

    @abstractmethod
    def embedding(self, table: Tensor, ids: Value) -> Value:
        """Looks up int32 ids [batch, tokens], and gives [batch, tokens, width]."""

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
        """Applies a layer to [batch, tokens, in] or [batch, in]. `exact` never quantizes."""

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
        """Convolves [batch, steps, in], with zeros beyond each row's own ends.

        Odd kernel sizes, any dilation, stride 1, one group.
        """

    @abstractmethod
    def norm(self, layer: Norm, x: Value, lengths: Value | None = None) -> Value: ...

    @abstractmethod
    def pool(self, x: Value, lengths: Value, mode: Pooling) -> Value:
        """Pools the real tokens of [batch, tokens, width] into [batch, width]."""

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
        """Adds the twin of `Attention.forward`.

        With `queries` (int32 [batch, n]), it computes only those positions.
        """

    @abstractmethod
    def disentangled_block(
        self,
        block: Attention,
        x: Value,
        lengths: Value,
        tables: tuple[Tensor, Tensor],
        queries: Value | None = None,
    ) -> Value:
        """Adds self-attention with the terms of `emit_distances`. `queries` is int32 [batch, 1]."""

    @abstractmethod
    def channel_block(self, block: Attention, x: Value, layout: Layout[Value]) -> Value:
        """Adds the twin of `ChannelAttention.across`."""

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
        """Adds bare attention of q [batch, n, inner] on k and v [batch, keys, inner]."""
