"""The emitter for CUDA, and attention in the forms that its fused kernels accept."""

from .emitter import CudaGraph

__all__ = ["CudaGraph"]
