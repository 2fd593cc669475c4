"""Which kernel ONNX Runtime gives a `MultiHeadAttention` node, with cuDNN's and TensorRT's off.

The conditions are those of contrib_ops/cuda/bert/multihead_attention.cc for compute capability
8.0 and later. What the memory-efficient kernel then assumes is from its cutlass_fmha folder.
"""

import numpy as np
from onnx import helper

MOST_ROWS = 65_535  # the batch is the third side of the launch grid


def attention_kernels(nodes, values):
    found = [node for node in nodes if node.op_type == "MultiHeadAttention"]
    return [attention_kernel(node, values) for node in found]


def attention_kernel(node, values):
    q, k, v, _, mask, bias = (values.get(name) for name in node.input)
    heads = helper.get_node_attr_value(node, "num_heads")
    (batch, queries, inner), keys = q.shape, k.shape[1]
    head = inner // heads
    assert batch <= MOST_ROWS
    if q.dtype != np.float16 or head % 8 or head > 1024 or v.shape[2] != inner:
        return "unfused"
    if mask is None and bias is None and head <= 256:
        return "flash"
    if mask is not None and mask.shape != (3 * batch + 2,):
        return "unfused"
    if bias is not None and queries % 8:
        return "unfused"

    if bias is not None:
        assert keys % 8 == 0, "its rows are read 16 bytes at a time"
        assert bias.shape[0] in (1, batch)
        assert bias.shape[1] in (1, heads)
        assert bias.shape[2:] == (queries, keys)
    if mask is not None:  # the CPU's kernel reads only the lengths, so only this checks the rest
        lengths, query_starts, key_starts = np.split(mask, [batch, 2 * batch + 1])
        assert ((lengths >= 1) & (lengths <= keys)).all(), "with no key, no output is written"
        np.testing.assert_array_equal(query_starts, np.arange(batch + 1) * queries)
        np.testing.assert_array_equal(key_starts, np.arange(batch + 1) * keys)
    return "memory-efficient"
