"""Training, importing and exporting. Needs the `train` extra."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import (
        export_model,
        import_model,
        train_classifier,
        train_forecaster,
        train_regressor,
        train_tagger,
    )

__all__ = [
    "export_model",
    "import_model",
    "train_classifier",
    "train_forecaster",
    "train_regressor",
    "train_tagger",
]

# torch reads this as it loads. Threads that spin while they wait make a small model train three
# times as slowly when another process, such as the service, wants one of the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def __getattr__(name: str) -> Any:
    # Imported on first use, so that a command's `--help` does not wait for torch.
    if name in __all__:
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
