"""The models folder: which version of each model is served, and which of those are in memory."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from seqserve.core.errors import BundleError, InputError, quote_value
from seqserve.encoder.candidates import find_entailment
from seqserve.kinds import kind_of, make_example, open_contract
from seqserve.runtime.bundle import MANIFEST, open_bundle, versions
from seqserve.runtime.session import CUDA, DeviceError, kernel_library, providers
from seqserve.served import Choice, choose_versions

from ..settings import EngineSettings
from .limits import NotReadyError
from .loaded import LoadedModel
from .scheduler import Cores, Monitor

MAX_OTHER_VERSIONS = 2  # kept for requests that name a version

Fingerprint = frozenset[tuple[str, int, int]]

log = logging.getLogger(__name__)


def stat_files(folder: Path) -> Fingerprint:
    """Lists each file's size and time. A version that failed is retried when these change."""
    try:
        found = ((path.name, path.stat()) for path in folder.iterdir())
        return frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)
    except OSError:
        return frozenset()


class Listing:
    """What is known of one version of a model from its folder, whether or not it is loaded."""

    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        """Reads the manifest of `MODELS/NAME/VERSION`, and no other file."""
        self.fingerprint = stat_files(folder)
        if not (folder / MANIFEST).exists():
            raise BundleError(f"{folder} has no {MANIFEST}. Copy the whole bundle.")
        bundle = open_bundle(folder)
        kind = kind_of(bundle)
        open_contract(bundle)  # without it, its inputs were never compared with another version's
        self.folder, self.bundle, self.manifest = folder, bundle, bundle.manifest
        self.name, self.version = bundle.name, bundle.version
        self.field, self.main_route = kind.task.field, kind.route.name
        self.routes = list(kind.routes)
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

    @property
    def is_imported(self) -> bool:
        return self.manifest.training is None

    @property
    def role(self) -> str:
        """What a text model is for: its task, or else "NLI model" or "cross-encoder"."""
        manifest = self.manifest
        if manifest.task == "regressor" and self.is_imported:
            return "cross-encoder"
        is_nli = find_entailment(manifest.contract.get("labels", ())) is not None
        return "NLI model" if manifest.task == "classifier" and is_nli else manifest.task

    def is_unchanged(self) -> bool:
        return stat_files(self.folder) == self.fingerprint

    def release(self) -> dict[str, Any]:
        """Says why this version answers, and names the canary and the held versions."""
        return self.choice.summary() | ({} if self.canary else {"canary": None})

    def example(self, route: str | None = None) -> dict[str, Any]:
        body = {"model": self.name, self.field: [make_example(self.bundle)]}
        needs_labels = (route, self.main_route) == ("classify", "embed")
        return body | ({"candidate_labels": ["films", "sport", "money"]} if needs_labels else {})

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


def is_kept_warm(listing: Listing, resident: list[Listing], settings: EngineSettings) -> bool:
    size = listing.size + sum(each.size for each in resident)
    fits = not resident or size <= settings.max_model_bytes
    return fits and len(resident) < settings.warm_models


def choose_evictions(
    listing: Listing, resident: list[Listing], settings: EngineSettings
) -> list[Listing]:
    """Chooses the idle models to unload so that `listing` fits, least recently used first.

    A model larger than the whole budget is loaded alone.
    """
    room = max(0, settings.max_model_bytes - listing.size)
    idle = [each for each in resident if each.loaded and each.loaded.idle]
    if sum(each.size for each in resident if each not in idle) > room:
        raise NotReadyError(
            f"{listing.name} cannot load while busy models fill --max-model-bytes. "
            "Try again shortly."
        )
    size, leaving = sum(each.size for each in resident), []
    for each in idle:
        if size > room:
            size -= each.size
            leaving.append(each)
    return leaving


def find_long_idle(resident: list[Listing], settings: EngineSettings) -> list[Listing]:
    long_ago = perf_counter() - settings.idle_seconds
    spare = resident[: max(0, len(resident) - settings.warm_models)]
    return [
        each
        for each in spare
        if each.loaded and each.loaded.idle and each.loaded.last_used < long_ago
    ]


@dataclass
class Entry:
    """The versions of one model besides the current one."""

    others: dict[str, Listing] = field(default_factory=dict)  # in the order of first use
    failures: dict[str, Fingerprint] = field(default_factory=dict)  # the files that did not load
    held: dict[str, str] = field(default_factory=dict)  # as last logged
    fault: str | None = None  # likewise: why no version can be chosen


class ModelFolder:
    """Follows the folder, and loads and unloads its models.

    Its methods block, and one thread calls them all. Each change is one assignment, which requests
    see at once.
    """

    def __init__(
        self, settings: EngineSettings, monitor_of: Callable[[str], Monitor], cores: Cores
    ) -> None:
        self._settings = settings
        self._monitor_of = monitor_of
        self._cores = cores
        self._root = settings.models.absolute()
        self._starting = True
        self._mistake: DeviceError | None = None
        self.defaults = [name.strip() for name in settings.default_models.split(",")]
        self.paths: dict[str, Path] = {}  # of each `MODELS/NAME`
        self.current: dict[str, Listing] = {}
        self.entries: dict[str, Entry] = defaultdict(Entry)

    def open(self) -> None:
        """Reads the folder for the first time. Raises if waiting for a model would not help."""
        root = self._root
        if not root.is_dir():
            raise InputError(
                f"{root} is not a folder. Make models with `seqserve demo`, or give a whole hub "
                "id, as in owner/name."
            )
        if (root / MANIFEST).exists():
            raise InputError(f"{root} holds no model: it is a version of one. Serve {root.parent}.")
        self.refresh()
        self._starting = False
        if self.current:
            return
        if self._mistake:
            raise self._mistake
        empty = f"{root} holds no model{' that loads' if self.paths else ''}."
        advice = "Check the path, or make models with `seqserve demo` or `train`."
        if not self._settings.reload_seconds:
            raise InputError(f"{empty} {advice}")
        log.warning("%s Waiting for one, unready. %s", empty, advice)

    def refresh(self) -> None:
        is_one_model = any((self._root / name / MANIFEST).exists() for name in versions(self._root))
        folders = [self._root] if is_one_model else sorted(self._root.iterdir())
        self.paths = {
            folder.name: folder
            for folder in folders
            if not folder.name.startswith(".") and self._holds_a_model(folder)
        }
        for name in self.entries.keys() - self.paths.keys():
            del self.entries[name]
            if name in self.current:
                self._set_current(name, None)
                log.info("Removed %s, whose folder is gone.", name)
        for name in sorted(self.paths, key=lambda name: name not in self.defaults):
            self._refresh_model(self.paths[name])

    def _holds_a_model(self, folder: Path) -> bool:
        try:
            return bool(versions(folder)) or (folder.name in self.current and folder.is_dir())
        except PermissionError:  # such as a volume's lost+found
            return False

    def _refresh_model(self, model: Path) -> None:
        if (choice := self._choose(model)) is None:
            return
        old = self.current.get(model.name)
        if (live := self._prepare_first(model, choice.candidates, old)) is None:
            return
        canary = None
        if choice.canary and live.version == choice.candidates[0]:
            canary = self._prepare(model, choice.canary.version, old)
        if (live, canary, choice) == (old, live.canary, live.choice):
            return
        if choice != self._choose(model):
            return  # a copy ended meanwhile, and may have changed the inputs
        if live is not old:
            self.entries[model.name].others = {}
        moved = old and (live, canary) != (old, old.canary)
        live.choice, live.canary = choice, canary
        self._set_current(model.name, live)
        if moved:
            beside = f", beside the canary {canary.version}" if canary else ""
            log.info("Serving version %s of %s%s.", live.version, model.name, beside)

    def _choose(self, model: Path) -> Choice | None:
        """Chooses a model's versions, and logs each held version and each fault once."""
        entry, name = self.entries[model.name], model.name
        try:
            choice = choose_versions(model)
        except (BundleError, OSError) as error:
            if entry.fault != str(error):
                self._monitor_of(name).count_load(succeeded=False)
                log.error("No version of %s can be chosen, so nothing changes: %s", name, error)
            entry.fault = str(error)
            return None
        for version, why in choice.held.items():
            if entry.held.get(version) != why:
                log.log(
                    logging.WARNING if choice.rule == "newest" else logging.INFO,
                    "Version %s of %s is held back: %s. To serve it: %s",
                    *(version, name, why, choice.promote_command(model, version)),
                    extra={"fields": {"model": name, "version": version}},
                )
        entry.held, entry.fault = choice.held, None
        return choice

    def _prepare_first(
        self, model: Path, candidates: list[str], old: Listing | None
    ) -> Listing | None:
        for version in candidates:
            if found := self._prepare(model, version, old):
                return found
            if old and old.version == version:
                break  # its files changed for the worse, but what is loaded still works
        return old

    def _prepare(self, model: Path, version: str, old: Listing | None) -> Listing | None:
        """Lists a version, and loads it first if it replaces a loaded one. None if it fails."""
        for known in (old, old and old.canary):
            if known and known.version == version and known.is_unchanged():
                return known
        if (new := self._list(model, version)) is None:
            return None
        warm = (old and old.loaded) or is_kept_warm(new, self._list_resident(), self._settings)
        return new if not warm or self._load(new) else None

    def _set_current(self, name: str, new: Listing | None) -> None:
        others = {key: each for key, each in self.current.items() if key != name}
        self.current = dict(sorted((others | {name: new}).items())) if new else others
        self._monitor_of(name).set_serving(None if new is None else new.summary() | new.release())

    def _list(self, model: Path, version: str) -> Listing | None:
        found = stat_files(model / version)
        if self.entries[model.name].failures.get(version) == found:
            return None
        try:
            if version not in versions(model):
                raise BundleError(f"{model} has no version {quote_value(version)}.")
            return Listing(model / version, self._settings)
        except Exception as error:  # whatever a damaged bundle does, the others keep serving
            self._note_failure(model.name, version, found, error)
            return None

    def _load(self, listing: Listing) -> LoadedModel | None:
        name, monitor = listing.name, self._monitor_of(listing.name)
        try:
            listing.loaded = LoadedModel(listing.folder, self._settings, monitor, self._cores)
        except Exception as error:
            self._note_failure(name, listing.version, listing.fingerprint, error)
            return None
        monitor.count_load(succeeded=True)
        summary = listing.summary()
        extra = {"fields": summary, "in_banner": self._starting}
        log.info("Loaded %s. %s", name, summary.pop("reason"), extra=extra)
        return listing.loaded

    def _note_failure(self, name: str, version: str, files: Fingerprint, error: Exception) -> None:
        self.entries[name].failures[version] = files
        self._monitor_of(name).count_load(succeeded=False)
        if isinstance(error, DeviceError):
            self._mistake = self._mistake or DeviceError(str(error))
        log.error(
            "Version %s of %s did not load: %s",
            *(version, name, error),
            exc_info=not isinstance(error, InputError),
            extra={"fields": {"model": name, "version": version}},
        )

    def load(self, name: str, version: str | None) -> LoadedModel | None:
        """Loads on first use. If the current version proves damaged, an older one takes over."""
        while listing := self._find(name, version):
            if loaded := listing.loaded:
                return loaded
            for each in choose_evictions(listing, self._list_resident(), self._settings):
                self._unload(each, f"to make room for {name}")
            loaded, current = self._load(listing), self.current.get(name)
            if is_current := listing is current:
                self._set_current(name, listing if loaded else None)
            elif current and listing is current.canary:
                current.canary = listing if loaded else None
                self._set_current(name, current)
            elif loaded:
                entry = self.entries[name]
                kept = [*(entry.others | {listing.version: listing}).items()]
                entry.others = dict(kept[-MAX_OTHER_VERSIONS:])
            if loaded or not is_current:
                return loaded
            self._refresh_model(self.paths[name])
        return None

    def _find(self, name: str, version: str | None) -> Listing | None:
        current = self.current.get(name)
        if version is None or (current and current.version == version):
            return current
        if current and current.canary and current.canary.version == version:
            return current.canary
        if name not in self.paths:
            return None
        other = self.entries[name].others.get(version)
        return other if other and other.loaded else self._list(self.paths[name], version)

    def _list_resident(self) -> list[Listing]:
        """Lists the loaded versions, least recently used first."""
        others = [each for entry in self.entries.values() for each in entry.others.values()]
        others += [each.canary for each in self.current.values() if each.canary]
        loaded = [each for each in (*self.current.values(), *others) if each.loaded]
        return sorted(loaded, key=lambda each: each.loaded.last_used if each.loaded else 0)

    def unload_idle(self) -> None:
        for each in find_long_idle(self._list_resident(), self._settings):
            self._unload(each, "which was idle")

    def _unload(self, listing: Listing, why: str) -> None:
        listing.loaded = None
        if listing is self.current.get(listing.name):
            self._set_current(listing.name, listing)
        log.info("Unloaded %s, %s.", listing.name, why)
