"""The models folder: which version of each model is served, and which of those are in memory.

Its methods block, and one thread calls them all. Each change is one assignment, which requests
see at once.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from seqserve.data.errors import BundleError, InputError, brief
from seqserve.runtime.bundle import MANIFEST, versions
from seqserve.runtime.session import DeviceError

from .cores import Cores
from .errors import NotReadyError
from .listing import Fingerprint, Listing, fingerprint
from .loaded import LoadedModel
from .monitor import Monitor
from .settings import EngineSettings

PIN = "PINNED"  # a file in MODELS/NAME that holds the version to serve
MAX_OTHER_VERSIONS = 2  # kept for requests that name a version

log = logging.getLogger(__name__)


@dataclass
class Entry:
    """The versions of one model besides the current one."""

    others: dict[str, Listing] = field(default_factory=dict)  # in the order of first use
    failures: dict[str, Fingerprint] = field(default_factory=dict)  # the files that did not load


def candidates(model: Path) -> list[str]:
    """The versions to try, in order."""
    if (model / PIN).is_file():
        return [(model / PIN).read_text("utf-8-sig", errors="replace").strip()]
    return versions(model)[::-1]


class ModelFolder:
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
        """The first look. Raises for a mistake that no model's arrival would mend."""
        root = self._root
        if not root.is_dir():
            raise InputError(f"{root} is not a folder. Make models with `seqserve demo`.")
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
        old = self.current.get(model.name)
        for version in candidates(model):
            same = old is not None and old.version == version
            if old and same and fingerprint(model / version) == old.fingerprint:
                return
            # What replaces a loaded version is warm before it gets a request.
            if (new := self._list(model, version)) and (
                not ((old and old.loaded) or self._is_kept_warm(new)) or self._load(new)
            ):
                self.entries[model.name].others = {}
                self._set_current(model.name, new)
                return
            if same:
                return  # its files changed for the worse, but what is loaded still works

    def _set_current(self, name: str, new: Listing | None) -> None:
        others = {key: each for key, each in self.current.items() if key != name}
        self.current = dict(sorted((others | {name: new}).items())) if new else others
        self._monitor_of(name).set_serving(new.summary() if new else None)

    def _list(self, model: Path, version: str) -> Listing | None:
        found = fingerprint(model / version)
        if self.entries[model.name].failures.get(version) == found:
            return None
        try:
            if version not in versions(model):
                raise BundleError(f"{model / PIN} names {brief(version)}, which is not there.")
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
            self._make_room(listing)
            loaded, is_current = self._load(listing), listing is self.current.get(name)
            if is_current:
                self._set_current(name, listing if loaded else None)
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
        if name not in self.paths:
            return None
        other = self.entries[name].others.get(version)
        return other if other and other.loaded else self._list(self.paths[name], version)

    def _in_memory(self) -> list[Listing]:
        """The least recently used is first."""
        others = [each for entry in self.entries.values() for each in entry.others.values()]
        loaded = [each for each in (*self.current.values(), *others) if each.loaded]
        return sorted(loaded, key=lambda each: each.loaded.last_used if each.loaded else 0)

    def _is_kept_warm(self, listing: Listing) -> bool:
        held = self._in_memory()
        size = listing.size + sum(each.size for each in held)
        fits = not held or size <= self._settings.max_model_bytes
        return fits and len(held) < self._settings.warm_models

    def _make_room(self, listing: Listing) -> None:
        """A model larger than the whole budget is loaded alone."""
        held = self._in_memory()
        room = max(0, self._settings.max_model_bytes - listing.size)
        idle = [each for each in held if each.loaded and each.loaded.idle]
        if sum(each.size for each in held if each not in idle) > room:
            raise NotReadyError(
                f"{listing.name} cannot load while busy models fill --max-model-bytes. "
                "Try again shortly."
            )
        size = sum(each.size for each in held)
        for each in idle:
            if size > room:
                size -= each.size
                self._unload(each, f"to make room for {listing.name}")

    def unload_idle(self) -> None:
        held = self._in_memory()
        long_ago = perf_counter() - self._settings.idle_seconds
        for each in held[: max(0, len(held) - self._settings.warm_models)]:
            if each.loaded and each.loaded.idle and each.loaded.last_used < long_ago:
                self._unload(each, "which was idle")

    def _unload(self, listing: Listing, why: str) -> None:
        listing.loaded = None
        if listing is self.current.get(listing.name):
            self._set_current(listing.name, listing)
        log.info("Unloaded %s, %s.", listing.name, why)
