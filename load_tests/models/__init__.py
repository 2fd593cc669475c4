"""Encoders of fixed shapes, beside PyTorch, stock ONNX Runtime and OpenVINO."""
