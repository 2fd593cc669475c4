"""Training, importing and exporting. Needs the `train` extra."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .export.bundle import export_model
    from .pretrained.importing import import_model
    from .training.classifier import train_classifier
    from .training.forecast.trainer import train_forecaster

__all__ = ["export_model", "import_model", "train_classifier", "train_forecaster"]

_MODULES = {
    "export_model": ".export.bundle",
    "import_model": ".pretrained.importing",
    "train_classifier": ".training.classifier",
    "train_forecaster": ".training.forecast.trainer",
}

# torch reads this as it loads. Threads that spin while they wait make a small model train three
# times as slowly when another process, such as the service, wants one of the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a command's `--help` does not wait for torch.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
