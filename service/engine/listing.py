"""What is known of one version of a model from its folder, whether or not it is loaded."""

from pathlib import Path
from typing import Any

from seqserve.core.errors import BundleError
from seqserve.registry import routes_for
from seqserve.releasing.choice import Choice
from seqserve.routes.task import open_contract, task_class
from seqserve.runtime.bundle import MANIFEST, open_bundle
from seqserve.runtime.session import CUDA, kernel_library, providers

from .loaded import LoadedModel
from .settings import EngineSettings

Fingerprint = frozenset[tuple[str, int, int]]


def fingerprint(folder: Path) -> Fingerprint:
    """Changes as a copy goes on, so that a version that failed is tried again only then."""
    try:
        found = ((path.name, path.stat()) for path in folder.iterdir())
        return frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)
    except OSError:
        return frozenset()


class Listing:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        """Reads the manifest of `MODELS/NAME/VERSION`, and no other file."""
        self.fingerprint = fingerprint(folder)
        if not (folder / MANIFEST).exists():
            raise BundleError(f"{folder} has no {MANIFEST}. Copy the whole bundle.")
        bundle = open_bundle(folder)
        task = task_class(bundle)
        open_contract(bundle)  # without it, its inputs were never compared with another version's
        self.folder, self.manifest = folder, bundle.manifest
        self.name, self.version = bundle.name, bundle.version
        self.field, self.main_route = task.field, task.route
        self.routes = list(routes_for(task))
        self.loaded: LoadedModel | None = None
        # Once it is the version that answers by default:
        self.choice = Choice("newest", [])
        self.canary: Listing | None = None

        # The graph that a load is expected to choose, and the bytes of its files.
        self._device, self._precision = settings.device, settings.precision
        if self._device == "auto":
            self._device = "cuda" if CUDA in providers() else "cpu"
        if self._precision == "auto":
            self._precision = self.manifest.precision if self._device == "cpu" else "fp16"
        sizes = {name: size for name, size, _ in self.fingerprint}
        self.size = sum(
            sizes.get(name, 0)
            for graph in self.manifest.graphs
            if (graph.device, graph.precision) == (self._device, self._precision)
            for name in graph.files
        )

    def is_unchanged(self) -> bool:
        return fingerprint(self.folder) == self.fingerprint

    def release(self) -> dict[str, Any]:
        """Why this version answers, and what stands beside it."""
        return self.choice.summary() | ({} if self.canary else {"canary": None})

    def example(self) -> dict[str, Any]:
        return {"model": self.name, self.field: [self.manifest.example]}

    def summary(self) -> dict[str, Any]:
        manifest, loaded = self.manifest, self.loaded
        device, precision = self._device, self._precision
        kernels = device == "cpu" and kernel_library() is not None
        reason = "It loads on first use."
        if loaded:
            session = loaded.model.session
            device, precision, kernels = session.device, session.precision, session.uses_kernels
            reason = f"It runs on {device}: {session.reason}."
            if (device, precision) == ("cpu", manifest.precision):
                reason += f" Export chose {precision}: {manifest.precision_reason}."
            if device == "cpu" and not kernels:
                reason += " The native kernels did not load, so it uses the slower portable graph."
        return {
            "name": self.name,
            "version": self.version,
            "task": manifest.task,
            "route": f"/{self.main_route}",
            "routes": [f"/{route}" for route in self.routes],
            "field": self.field,
            "loaded": loaded is not None,
            "device": device,
            "precision": precision,
            "reason": reason,
            "kernels": kernels,
            "created": manifest.created,
        }
