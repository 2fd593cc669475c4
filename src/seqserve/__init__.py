"""Fast Transformer classifiers and forecasters for sequences."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .client import ServiceError, connect
    from .core.errors import InputError
    from .model import Model, compare, load
    from .promotion import promote, rollback

__all__ = [
    "InputError",
    "Model",
    "ServiceError",
    "compare",
    "connect",
    "load",
    "promote",
    "rollback",
]
_MODULES = {
    "ServiceError": ".client",
    "connect": ".client",
    "promote": ".promotion",
    "rollback": ".promotion",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `seqserve --help` does not wait for ONNX Runtime.
    if name in __all__:
        return getattr(import_module(_MODULES.get(name, ".model"), __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
