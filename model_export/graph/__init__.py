"""The ONNX emitters for CPU and CUDA, and the standard bodies of our operators."""
