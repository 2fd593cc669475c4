"""Fast Transformer classifiers and forecasters for sequences."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .comparison.compare import compare
    from .data.errors import InputError
    from .model import Model, load

__all__ = ["InputError", "Model", "compare", "load"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `seqserve --help` does not wait for ONNX Runtime.
    if name in __all__:
        module = ".comparison.compare" if name == "compare" else ".model"
        return getattr(import_module(module, __name__), name)
    if name == "kernels":  # install scripts check `seqserve.kernels.library_path()`
        return import_module(".runtime.kernels", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
