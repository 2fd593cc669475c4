"""Runs a CUDA graph on the CPU, and keeps every value that it computes."""

import onnx

from seqserve.runtime.session import onnxruntime


def run_exposed(path, inputs):
    """The graph's nodes, and every value in it."""
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    values = dict(zip(names, session.run(names, inputs), strict=True))
    return model.graph.node, values | constants | inputs
