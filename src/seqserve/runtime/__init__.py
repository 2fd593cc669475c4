"""Bundles, ONNX Runtime sessions, the native kernels, and plans of work."""
