"""The models folder: which model a request means, which version is served, and what is loaded."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

from seqserve.core.errors import BundleError, InputError, quote_value
from seqserve.encoder.candidates import find_entailment
from seqserve.kinds import kind_of, make_example, open_contract
from seqserve.runtime.bundle import MANIFEST, open_bundle, versions
from seqserve.runtime.session import CUDA, DeviceError, kernel_library, providers
from seqserve.served import Choice, choose_versions, goes_to_canary

from ..settings import EngineSettings
from . import metrics
from .limits import NotReadyError, UnknownModelError
from .loaded import LoadedModel
from .scheduler import Cores

MAX_OTHER_VERSIONS = 2  # kept for requests that name a version
NO_MODEL = "No model is loaded. The log says why."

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
        self.routes, self.reads_tables = list(kind.routes), kind.task.reads_tables
        self.loaded: LoadedModel | None = None
        # Once it is the version that answers by default:
        self.choice = Choice("newest", [])
        self.canary: Listing | None = None
        self.others: dict[str, Listing] = {}  # that requests named, in the order of first use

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

    def find(self, version: str | None) -> "Listing | None":
        """Finds a version among this one, its canary and the others that are loaded."""
        if version is None or version == self.version:
            return self
        if self.canary and version == self.canary.version:
            return self.canary
        other = self.others.get(version)
        return other if other and other.loaded else None

    def describe(self) -> dict[str, Any]:
        """Adds to the summary why this version answers, its canary and the held versions."""
        return self.summarize() | self.choice.summary() | ({} if self.canary else {"canary": None})

    def make_request(self, route: str | None = None) -> dict[str, Any]:
        body = {"model": self.name, self.field: [make_example(self.bundle)]}
        needs_labels = (route, self.main_route) == ("classify", "embed")
        return body | ({"candidate_labels": ["films", "sport", "money"]} if needs_labels else {})

    def summarize(self) -> dict[str, Any]:
        """Says what this version takes, and how it runs."""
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


@dataclass
class Troubles:
    """What has been logged of one model, so that it is neither tried nor said again."""

    failures: dict[str, Fingerprint] = field(default_factory=dict)  # by version
    held: dict[str, str] = field(default_factory=dict)
    fault: str | None = None  # why no version can be chosen


class Registry:
    """Finds each request's model, and follows the folder.

    The event loop calls the public methods. One thread loads and unloads, and each of its changes
    is one assignment, which requests see at once.
    """

    def __init__(self, settings: EngineSettings, cores: Cores) -> None:
        """Loads the models that are kept warm. Raises if waiting for a model would not help."""
        self.current: dict[str, Listing] = {}  # each model's version that answers by default
        self.draining = False
        self._settings = settings
        self._cores = cores
        self._root = root = settings.models.absolute()
        self._defaults = [name.strip() for name in settings.default_models.split(",")]
        self._loader = ThreadPoolExecutor(1, "loader")
        self._paths: dict[str, Path] = {}  # of each `MODELS/NAME`
        self._troubles: dict[str, Troubles] = defaultdict(Troubles)
        self._mistake: DeviceError | None = None
        self._fitting: dict[tuple[str, str | None], Listing] = {}  # what `find_fitting` has found

        if not root.is_dir():
            raise InputError(
                f"{root} is not a folder. Make models with `seqserve demo`, or give a whole hub "
                "id, as in owner/name."
            )
        if (root / MANIFEST).exists():
            raise InputError(f"{root} holds no model: it is a version of one. Serve {root.parent}.")
        self._starting = True
        self._refresh()
        self._starting = False
        if not self.current:
            empty = f"{root} holds no model{' that loads' if self._paths else ''}."
            advice = "Check the path, or make models with `seqserve demo` or `train`."
            if self._mistake or not settings.reload_seconds:
                raise self._mistake or InputError(f"{empty} {advice}")
            log.warning("%s Waiting for one, unready. %s", empty, advice)

    def check_ready(self) -> None:
        if self.draining:
            raise NotReadyError("The service is shutting down.")
        if not self.current:
            raise NotReadyError(NO_MODEL)

    def list_versions(self, name: str) -> list[str]:
        path = self._paths.get(name)
        return versions(path) if path else []

    def find_named(self, name: str) -> Listing:
        if listing := (current := self.current).get(name):
            return listing
        for listing in current.values() if "/" in name else ():  # a hub id
            if listing.is_imported and (listing.manifest.source or {}).get("name") == name:
                return listing
        if name in self._paths:
            raise NotReadyError(
                f"{name} has not loaded yet. If it has failed to, the log says why."
            )
        known = ", ".join(current) or "none"
        raise UnknownModelError(
            f"model: there is no {quote_value(name)}. The known models: {known}."
        )

    def find_fitting(self, route: str, field: str | None) -> Listing:
        """Finds the model for a request that names none. A table may have no `field`."""
        # In this order, so that a fit among replaced models only goes into a replaced cache.
        fitting, current = self._fitting, self.current
        if known_fit := fitting.get((route, field)):
            return known_fit
        if not current:
            raise NotReadyError(NO_MODEL)
        fits = {
            name: each
            for name, each in current.items()
            if route in each.routes and field in (None, each.field)
        }
        if field is None:
            fits = {name: each for name, each in fits.items() if each.reads_tables} or fits
        # Classifiers embed too, but a model that was made for the route comes before them.
        fits = {name: each for name, each in fits.items() if each.main_route == route} or fits
        if fits:
            return fitting.setdefault((route, field), self._choose_default(fits, field))
        known = ", ".join(f"{n} (/{each.main_route}, {each.field})" for n, each in current.items())
        wanted = field or "items"
        raise UnknownModelError(f"No model takes {wanted} on /{route}. There are: {known}.")

    def find_by_role(self, purpose: str, *choices: Collection[str]) -> Listing:
        """Finds a text model with one of the first choice of roles, or else of the next."""
        if not self.current:
            raise NotReadyError(NO_MODEL)
        texts = {name: each for name, each in self.current.items() if each.field == "texts"}
        for roles in choices:
            if fits := {name: each for name, each in texts.items() if each.role in roles}:
                return self._choose_default(fits, "texts")
        wanted = " or ".join(dict.fromkeys(role for roles in choices for role in roles))
        raise UnknownModelError(
            f"No {wanted} is served, which {purpose} needs. `seqserve demo` adds an embedder, and "
            "`seqserve import` any other."
        )

    def find_for_candidates(self) -> Listing:
        return self.find_by_role("`candidate_labels`", ["NLI model"], ["embedder"])

    def _choose_default(self, fits: dict[str, Listing], field: str | None) -> Listing:
        if len(fits) == 1:
            return fits.popitem()[1]
        for name in self._defaults:
            if name in fits and fits[name].field == (field or "sequences"):
                return fits[name]
        raise InputError(f"model: several fit this request. Name one: {', '.join(fits)}.")

    def choose(self, route: str, field: str | None, name: str | None) -> Listing:
        """Finds the model for a request to a route, with its items in `field`."""
        if name is None:
            return self.find_fitting(route, field)
        listing = self.find_named(name)
        if route not in listing.routes or field not in (None, listing.field):
            raise InputError(f"model: {name} takes `{listing.field}` on /{listing.main_route}.")
        return listing

    async def load(
        self, listing: Listing, version: str | None = None, key: bytes | None = None
    ) -> LoadedModel:
        """Loads the version that answers a request. Every protocol comes through here.

        It is the one that the request names, or else the current one, or for a share of the
        requests' keys, the canary.
        """
        name, canary, share = listing.name, listing.canary, listing.choice.canary
        is_drawn = share and key is not None and goes_to_canary(share, key)
        if canary and is_drawn and version is None:
            with suppress(NotReadyError, UnknownModelError):  # the current one answers then
                return await self.load(listing, canary.version)
        found = listing.find(version)
        if found not in (listing, canary or listing):
            self._check_version(name, version)
        loaded = found.loaded if found else None
        if loaded is None:
            loop = asyncio.get_running_loop()
            loaded = await loop.run_in_executor(self._loader, self._load_on_use, name, version)
        if loaded is None:
            tried = version or listing.version
            raise NotReadyError(f"Version {tried} of {name} did not load. The log says why.")
        return loaded

    async def find_version(self, listing: Listing, version: str | None) -> Listing:
        """Finds any version of a listed model that is on disk, without loading it."""
        if found := listing.find(version):
            return found
        self._check_version(listing.name, version)
        loop, model = asyncio.get_running_loop(), listing.folder.parent
        if found := await loop.run_in_executor(self._loader, self._list, model, str(version)):
            return found
        raise NotReadyError(f"Version {version} of {listing.name} did not load. The log says why.")

    def _check_version(self, name: str, version: str | None) -> None:
        if version not in (known := self.list_versions(name)):
            raise UnknownModelError(
                f"version: {name} has no {quote_value(version)}. It has {', '.join(known)}."
            )

    async def keep_fresh(self) -> None:
        """Follows the folder, and unloads idle models, until it is cancelled."""
        seconds, loop = self._settings.reload_seconds, asyncio.get_running_loop()
        while True:
            await asyncio.sleep(seconds or 1)
            await loop.run_in_executor(self._loader, self._unload_idle)
            try:
                if seconds:
                    await loop.run_in_executor(self._loader, self._refresh)
            except OSError as error:
                log.error("The models folder cannot be read, so nothing changes: %s", error)

    # Following the folder

    def _refresh(self) -> None:
        is_one_model = any((self._root / name / MANIFEST).exists() for name in versions(self._root))
        folders = [self._root] if is_one_model else sorted(self._root.iterdir())
        self._paths = {folder.name: folder for folder in folders if self._holds_a_model(folder)}
        for name in self._troubles.keys() - self._paths.keys():
            del self._troubles[name]
            if name in self.current:
                self._set_current(name, None)
                log.info("Removed %s, whose folder is gone.", name)
        for name in sorted(self._paths, key=lambda name: name not in self._defaults):
            self._refresh_model(self._paths[name])

    def _holds_a_model(self, folder: Path) -> bool:
        if folder.name.startswith("."):
            return False
        try:
            return bool(versions(folder)) or (folder.name in self.current and folder.is_dir())
        except PermissionError:  # such as a volume's lost+found
            return False

    def _refresh_model(self, model: Path) -> None:
        if (choice := self._choose_versions(model)) is None:
            return
        live = old = self.current.get(model.name)
        for version in choice.candidates:
            found = self._prepare(model, version, old)
            if found or (old and old.version == version):  # what is loaded outlasts its files
                live = found or old
                break
        if live is None:
            return
        canary = None
        if choice.canary and live.version == choice.candidates[0]:
            canary = self._prepare(model, choice.canary.version, old)
        if (live, canary, choice) == (old, live.canary, live.choice):
            return
        if choice != self._choose_versions(model):
            return  # a copy ended meanwhile, and may have changed the inputs
        if old and live is not old:
            old.others = {}
        moved = old and (live, canary) != (old, old.canary)
        live.choice, live.canary = choice, canary
        self._set_current(model.name, live)
        if moved:
            beside = f", beside the canary {canary.version}" if canary else ""
            log.info("Serving version %s of %s%s.", live.version, model.name, beside)

    def _choose_versions(self, model: Path) -> Choice | None:
        """Chooses a model's versions, and logs each held version and each fault once."""
        troubles, name = self._troubles[model.name], model.name
        try:
            choice = choose_versions(model)
        except (BundleError, OSError) as error:
            if troubles.fault != str(error):
                metrics.count_load(name, succeeded=False)
                log.error("No version of %s can be chosen, so nothing changes: %s", name, error)
            troubles.fault = str(error)
            return None
        for version, why in choice.held.items():
            if troubles.held.get(version) != why:
                log.log(
                    logging.WARNING if choice.rule == "newest" else logging.INFO,
                    "Version %s of %s is held back: %s. To serve it: %s",
                    *(version, name, why, choice.promote_command(model, version)),
                    extra={"fields": {"model": name, "version": version}},
                )
        troubles.held, troubles.fault = choice.held, None
        return choice

    def _prepare(self, model: Path, version: str, old: Listing | None) -> Listing | None:
        """Lists a version, and loads it first if it replaces a loaded one. None if it fails."""
        for known in (old, old and old.canary):
            if known and known.version == version and stat_files(known.folder) == known.fingerprint:
                return known
        if (new := self._list(model, version)) is None:
            return None
        warm = (old and old.loaded) or self._is_kept_warm(new)
        return new if not warm or self._load(new) else None

    def _set_current(self, name: str, new: Listing | None) -> None:
        others = {key: each for key, each in self.current.items() if key != name}
        self.current = dict(sorted((others | {name: new}).items())) if new else others
        self._fitting = {}  # or it would keep a replaced version in memory
        metrics.show_serving(name, new.describe() if new else None)

    def _list(self, model: Path, version: str) -> Listing | None:
        files = stat_files(model / version)
        if self._troubles[model.name].failures.get(version) == files:
            return None
        try:
            if version not in versions(model):
                raise BundleError(f"{model} has no version {quote_value(version)}.")
            return Listing(model / version, self._settings)
        except Exception as error:  # whatever a damaged bundle does, the others keep serving
            self._note_failure(model.name, version, files, error)
            return None

    def _note_failure(self, name: str, version: str, files: Fingerprint, error: Exception) -> None:
        self._troubles[name].failures[version] = files
        metrics.count_load(name, succeeded=False)
        if isinstance(error, DeviceError):
            self._mistake = self._mistake or DeviceError(str(error))
        log.error(
            "Version %s of %s did not load: %s",
            *(version, name, error),
            exc_info=not isinstance(error, InputError),
            extra={"fields": {"model": name, "version": version}},
        )

    # Loading and unloading

    def _load(self, listing: Listing) -> LoadedModel | None:
        try:
            listing.loaded = LoadedModel(listing.folder, self._settings, self._cores)
        except Exception as error:
            self._note_failure(listing.name, listing.version, listing.fingerprint, error)
            return None
        metrics.count_load(listing.name, succeeded=True)
        summary = listing.summarize()
        extra = {"fields": summary, "in_banner": self._starting}
        log.info("Loaded %s. %s", listing.name, summary.pop("reason"), extra=extra)
        return listing.loaded

    def _load_on_use(self, name: str, version: str | None) -> LoadedModel | None:
        """Loads on first use. If the current version proves damaged, an older one takes over."""
        if (current := self.current.get(name)) is None:
            return None
        listing = current.find(version) or self._list(current.folder.parent, str(version))
        if listing is None or listing.loaded:
            return listing.loaded if listing else None
        self._make_room(listing)
        loaded = self._load(listing)
        if listing is current and not loaded:
            self._set_current(name, None)
            self._refresh_model(current.folder.parent)
            return self._load_on_use(name, version)
        if listing is current.canary:
            current.canary = listing if loaded else None
        elif loaded and listing is not current:
            kept = [*(current.others | {listing.version: listing}).items()]
            current.others = dict(kept[-MAX_OTHER_VERSIONS:])
        self._set_current(name, current)
        return loaded

    def _list_resident(self) -> list[tuple[Listing, LoadedModel]]:
        """Lists the loaded versions, least recently used first."""
        resident = [
            (each, each.loaded)
            for current in self.current.values()
            for each in (current, current.canary, *current.others.values())
            if each and each.loaded
        ]
        return sorted(resident, key=lambda pair: pair[1].last_used)

    def _is_kept_warm(self, listing: Listing) -> bool:
        sizes = [each.size for each, _ in self._list_resident()]
        fits = not sizes or listing.size + sum(sizes) <= self._settings.max_model_bytes
        return fits and len(sizes) < self._settings.warm_models

    def _make_room(self, listing: Listing) -> None:
        """Unloads idle models until this one fits. One past the whole budget is loaded alone."""
        resident = self._list_resident()
        room = max(0, self._settings.max_model_bytes - listing.size)
        excess = sum(each.size for each, _ in resident) - room
        idle = [each for each, loaded in resident if loaded.idle]
        if sum(each.size for each in idle) < excess:
            raise NotReadyError(
                f"{listing.name} cannot load while busy models fill --max-model-bytes. "
                "Try again shortly."
            )
        for each in idle:
            if excess > 0:
                excess -= each.size
                self._unload(each, f"to make room for {listing.name}")

    def _unload_idle(self) -> None:
        resident, long_ago = self._list_resident(), perf_counter() - self._settings.idle_seconds
        for each, loaded in resident[: max(0, len(resident) - self._settings.warm_models)]:
            if loaded.idle and loaded.last_used < long_ago:
                self._unload(each, "which was idle")

    def _unload(self, listing: Listing, why: str) -> None:
        listing.loaded = None
        self._set_current(listing.name, self.current[listing.name])
        log.info("Unloaded %s, %s.", listing.name, why)
