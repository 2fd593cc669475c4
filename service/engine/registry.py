"""The models folder: which versions are loaded, and which model a request means."""

import asyncio
import logging
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from seqserve.data.errors import BundleError, InputError, brief
from seqserve.runtime.bundle import MANIFEST, versions

from ..http.problems import HttpError
from ..process.settings import Settings
from ..telemetry import metrics
from .served import Served

PIN = "PINNED"  # a file in MODELS/NAME that holds the version to serve
MAX_OLDER_VERSIONS = 2  # kept loaded for requests that name a version

Fingerprint = frozenset[tuple[str, int, int]]

log = logging.getLogger(__name__)


@dataclass
class Entry:
    """What is known of one `MODELS/NAME`."""

    current: Served | None = None
    fingerprint: Fingerprint = frozenset()
    others: dict[str, Served] = field(default_factory=dict)  # in the order of loading
    failures: dict[str, tuple[Fingerprint, str]] = field(default_factory=dict)  # by version


def fingerprint(folder: Path) -> Fingerprint:
    """Changes as a copy goes on, so that a version that failed is tried again only then."""
    try:
        found = ((path.name, path.stat()) for path in folder.iterdir())
        return frozenset((name, stat.st_size, stat.st_mtime_ns) for name, stat in found)
    except OSError:
        return frozenset()


def candidates(model: Path) -> list[str]:
    """The versions to try, in order."""
    if (model / PIN).is_file():
        return [(model / PIN).read_text("utf-8-sig", errors="replace").strip()]
    return versions(model)[::-1]


class Registry:
    """One loader thread makes every change, each by one assignment that requests see at once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._root = settings.models.absolute()
        self._defaults = [name.strip() for name in settings.default_models.split(",")]
        self._loader = ThreadPoolExecutor(1, "loader")
        self._entries: dict[str, Entry] = defaultdict(Entry)
        self._folders: dict[str, Path] = {}
        self.current: dict[str, Served] = {}

    def open(self) -> None:
        """The first load. Raises `InputError` unless some model can serve."""
        if not self._root.is_dir():
            raise InputError(f"{self._root} is not a folder. Make models with `seqserve demo`.")
        self.refresh()
        if not self.current:
            causes = [why for entry in self._entries.values() for _, why in entry.failures.values()]
            advice = f"{self._root} holds no model. Make some with `seqserve demo` or `train`."
            raise InputError(causes[0] if causes else advice)

    async def keep_fresh(self) -> None:
        while self._settings.reload_seconds:
            await asyncio.sleep(self._settings.reload_seconds)
            try:
                await asyncio.get_running_loop().run_in_executor(self._loader, self.refresh)
            except OSError as error:
                log.error("The models folder cannot be read, so nothing changes: %s", error)

    def refresh(self) -> None:
        is_one_model = any((self._root / name / MANIFEST).exists() for name in versions(self._root))
        folders = [self._root] if is_one_model else sorted(self._root.iterdir())
        self._folders = {
            folder.name: folder
            for folder in folders
            if not folder.name.startswith(".") and self._holds_a_model(folder)
        }
        for name in self._entries.keys() - self._folders.keys():
            if removed := self._entries.pop(name).current:
                self.current = {key: kept for key, kept in self.current.items() if key != name}
                removed.announce(serving=False)
                log.info("Unloaded %s, whose folder is gone.", name)
        for name, folder in self._folders.items():
            self._refresh_model(folder, self._entries[name])

    def _holds_a_model(self, folder: Path) -> bool:
        try:
            return bool(versions(folder)) or (folder.name in self.current and folder.is_dir())
        except PermissionError:  # such as a volume's lost+found
            return False

    def _refresh_model(self, model: Path, entry: Entry) -> None:
        old = entry.current
        for version in candidates(model):
            found = fingerprint(model / version)
            if old and old.version == version and found == entry.fingerprint:
                return
            if new := self._load(model, version, entry):
                entry.current, entry.fingerprint, entry.others = new, found, {}
                self.current = dict(sorted({**self.current, model.name: new}.items()))
                if old:
                    old.announce(serving=False)
                new.announce(serving=True)
                return
            if old and old.version == version:
                return  # its files changed for the worse, but what is loaded still works

    def _load(self, model: Path, version: str, entry: Entry) -> Served | None:
        found = fingerprint(model / version)
        if version in entry.failures and entry.failures[version][0] == found:
            return None
        fields = {"model": model.name, "version": version}
        try:
            if version not in versions(model):
                raise BundleError(f"{model / PIN} names {brief(version)}, which is not there.")
            if not (model / version / MANIFEST).exists():
                raise BundleError(f"{model / version} has no {MANIFEST}. Copy the whole bundle.")
            served = Served(model / version, self._settings)
        except Exception as error:  # whatever a damaged bundle does, the others keep serving
            entry.failures[version] = found, str(error)
            metrics.of_model(model.name).failed[0] += 1
            log.error(
                "Version %s of %s did not load: %s",
                *(version, model.name, error),
                exc_info=not isinstance(error, InputError),
                extra={"fields": fields},
            )
            return None
        entry.failures.pop(version, None)
        served.metrics.loaded[0] += 1
        summary = served.summary()
        log.info("Loaded %s. %s", model.name, summary.pop("reason"), extra={"fields": summary})
        return served

    def versions(self, name: str) -> list[str]:
        return versions(self._folders[name]) if name in self._folders else []

    def named(self, name: str) -> Served:
        if served := self.current.get(name):
            return served
        if name in self._folders:
            raise HttpError(503, f"No version of {name} has loaded yet. The log says why.")
        known = ", ".join(self.current) or "none"
        raise HttpError(404, f"model: there is no {brief(name)}. The known models: {known}.")

    def fitting(self, route: str, field: str | None) -> Served:
        """The model for a request that names none. A CSV body may have no `field`."""
        current = self.current
        if not current:
            raise HttpError(503, "No model is loaded. The log says why.")
        fits = {
            name: served
            for name, served in current.items()
            if served.route == route and field in (None, served.field)
        }
        if len(fits) == 1:
            return fits.popitem()[1]
        for name in self._defaults:
            if name in fits and fits[name].field == (field or "sequences"):
                return fits[name]
        if fits:
            raise HttpError(422, f"model: several fit this request. Name one: {', '.join(fits)}.")
        known = ", ".join(f"{name} (/{one.route}, {one.field})" for name, one in current.items())
        raise HttpError(404, f"No model takes {field or 'items'} on /{route}. There are: {known}.")

    async def at_version(self, served: Served, version: str | None) -> Served:
        """Loads another version of the same model on first use."""
        if version is None or version == served.version:
            return served
        entry = self._entries.get(served.name)
        known = self.versions(served.name)
        if entry is None or version not in known:
            detail = f"version: {served.name} has no {brief(version)}. It has {', '.join(known)}."
            raise HttpError(404, detail)
        other = entry.others.get(version) or await asyncio.get_running_loop().run_in_executor(
            self._loader, self._load_other, self._folders[served.name], version, entry
        )
        if other is None:
            detail = f"Version {version} of {served.name} did not load. The log says why."
            raise HttpError(503, detail)
        return other

    def _load_other(self, model: Path, version: str, entry: Entry) -> Served | None:
        served = entry.others.get(version) or self._load(model, version, entry)
        if served:
            entry.others = dict([*(entry.others | {version: served}).items()][-MAX_OLDER_VERSIONS:])
        return served
