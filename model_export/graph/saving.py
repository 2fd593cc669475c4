"""What goes into a graph's files: the nodes that are needed, and the weights beside them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import numpy_helper

from seqserve.core.arrays import Array

from .builder import Value, element_type

INLINE_BYTES = 1024  # smaller constants stay in the graph, where shape inference can read them
ALIGNMENT = 64  # a cache line, so that no vector load of mapped weights straddles two


def write_weights(constants: Mapping[Value, Array], path: Path) -> list[onnx.TensorProto]:
    """The initializers for `constants`. The large ones point into a new file at `path`."""
    tensors = []
    with path.open("wb") as file:
        for name, array in constants.items():
            if array.nbytes < INLINE_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            file.write(bytes(-file.tell() % ALIGNMENT))
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=element_type(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(array.tobytes())
            tensors.append(tensor)
    return tensors


def names_read(node: onnx.NodeProto) -> set[Value]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return set(filter(None, node.input)).union(*map(names_read, inner))


def live_nodes(nodes: Sequence[onnx.NodeProto], outputs: Collection[Value]) -> list[onnx.NodeProto]:
    """The nodes that an output depends on, in order."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            live.append(node)
            needed.update(names_read(node))
    return live[::-1]
