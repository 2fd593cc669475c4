"""Format 1 graphs take framed inputs. These adapters give them the raw interface of today's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...core.arrays import Tensors
from ..manifest import Manifest
from ..plan import Run
from .chronos import run_chronos
from .classifier import run_classifier
from .forecaster import run_forecaster

ADAPTERS: dict[str, Callable[[dict[str, Any], Run, Tensors], Tensors]] = {
    "series_classifier": run_classifier,
    "forecaster": run_forecaster,
    "chronos": run_chronos,
}


def graph_runner(manifest: Manifest, run: Run) -> Run:
    """`run` itself, unless the bundle's graph needs an adapter."""
    if manifest.format_version == 1 and manifest.kind in ADAPTERS:
        return partial(ADAPTERS[manifest.kind], manifest.contract, run)
    return run
