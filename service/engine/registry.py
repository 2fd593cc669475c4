"""Which model a request means. The event loop calls it, and one thread does the loading."""

import asyncio
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from seqserve.core.errors import InputError, quote_value
from seqserve.runtime.bundle import versions
from seqserve.served import goes_to_canary

from ..settings import EngineSettings
from .folder import Listing, ModelFolder
from .limits import NotReadyError, UnknownModelError
from .loaded import LoadedModel
from .scheduler import Cores, Monitor

NO_MODEL = "No model is loaded. The log says why."

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self, settings: EngineSettings, monitor_of: Callable[[str], Monitor], cores: Cores
    ) -> None:
        """Loads the models that are kept warm. This blocks."""
        self._settings = settings
        self._loader = ThreadPoolExecutor(1, "loader")
        self._folder = ModelFolder(settings, monitor_of, cores)
        self._folder.open()
        self._fitting: dict[tuple[str, str | None], Listing] = {}  # among the models in:
        self._fitted = self.current
        self.draining = False

    @property
    def current(self) -> dict[str, Listing]:
        """The version of each model that answers by default."""
        return self._folder.current

    def check_ready(self) -> None:
        if self.draining:
            raise NotReadyError("The service is shutting down.")
        if not self.current:
            raise NotReadyError(NO_MODEL)

    async def keep_fresh(self) -> None:
        """Follows the folder, and unloads idle models, until it is cancelled."""
        settings, loop = self._settings, asyncio.get_running_loop()
        while True:
            await asyncio.sleep(settings.reload_seconds or 1)
            await loop.run_in_executor(self._loader, self._folder.unload_idle)
            try:
                if settings.reload_seconds:
                    await loop.run_in_executor(self._loader, self._folder.refresh)
            except OSError as error:
                log.error("The models folder cannot be read, so nothing changes: %s", error)

    def versions(self, name: str) -> list[str]:
        path = self._folder.paths.get(name)
        return versions(path) if path else []

    def find_named(self, name: str) -> Listing:
        current = self._folder.current
        if listing := current.get(name):
            return listing
        for listing in current.values() if "/" in name else ():  # a hub id
            if listing.is_imported and (listing.manifest.source or {}).get("name") == name:
                return listing
        if name in self._folder.paths:
            raise NotReadyError(
                f"{name} has not loaded yet. If it has failed to, the log says why."
            )
        known = ", ".join(current) or "none"
        raise UnknownModelError(
            f"model: there is no {quote_value(name)}. The known models: {known}."
        )

    def find_fitting(self, route: str, field: str | None) -> Listing:
        """Finds the model for a request that names none. A table may have no `field`."""
        if (current := self._folder.current) is not self._fitted:
            self._fitting, self._fitted = {}, current
        if known_fit := self._fitting.get((route, field)):
            return known_fit
        if not current:
            raise NotReadyError(NO_MODEL)
        fits = {
            name: each
            for name, each in current.items()
            if route in each.routes and field in (None, each.field)
        }
        # Classifiers embed too, but a model that was made for the route comes before them.
        fits = {name: each for name, each in fits.items() if each.main_route == route} or fits
        if fits:
            return self._fitting.setdefault((route, field), self._choose_default(fits, field))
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

    def for_candidates(self) -> Listing:
        return self.find_by_role("`candidate_labels`", ["NLI model"], ["embedder"])

    def _choose_default(self, fits: dict[str, Listing], field: str | None) -> Listing:
        if len(fits) == 1:
            return fits.popitem()[1]
        for name in self._folder.defaults:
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

    async def load_named(
        self, route: str, field: str | None, name: str | None, version: str
    ) -> LoadedModel:
        """Loads the version that a request names. Its route may differ from the current one's."""
        listing = self.find_fitting(route, field) if name is None else self.find_named(name)
        loaded = await self.load(listing, version)
        if route not in loaded.model.routes or field not in (None, loaded.field):
            takes = f"`{loaded.field}` on /{loaded.model.task.route}"
            raise InputError(f"version: version {version} of {loaded.name} takes {takes}.")
        return loaded

    async def load(
        self, listing: Listing, version: str | None = None, key: bytes | None = None
    ) -> LoadedModel:
        """Loads the version that answers a request. Every protocol comes through here.

        It is the one that the request names, or else the current one, or for a share of the
        requests' keys, the canary.
        """
        if (canary := listing.canary) and version is None and key is not None:
            share = listing.choice.canary
            if share and goes_to_canary(share, key):
                with suppress(NotReadyError, UnknownModelError):  # the current one answers then
                    return canary.loaded or await self.load(listing, canary.version)
        name = listing.name
        if version is None or version == listing.version:
            loaded = listing.loaded
        elif canary and version == canary.version:
            loaded = canary.loaded
        elif version in (known := self.versions(name)):
            entry = self._folder.entries.get(name)
            other = entry.others.get(version) if entry else None
            loaded = other.loaded if other else None
        else:
            raise UnknownModelError(
                f"version: {name} has no {quote_value(version)}. It has {', '.join(known)}."
            )
        if loaded is None:
            loop = asyncio.get_running_loop()
            loaded = await loop.run_in_executor(self._loader, self._folder.load, name, version)
        if loaded is None:
            tried = version or listing.version
            raise NotReadyError(f"Version {tried} of {name} did not load. The log says why.")
        return loaded
