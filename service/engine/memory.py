"""Which models stay in a worker's memory. `held` is those loaded, least recently used first."""

from time import perf_counter

from .errors import NotReadyError
from .listing import Listing
from .settings import EngineSettings


def is_kept_warm(listing: Listing, held: list[Listing], settings: EngineSettings) -> bool:
    size = listing.size + sum(each.size for each in held)
    fits = not held or size <= settings.max_model_bytes
    return fits and len(held) < settings.warm_models


def in_the_way(listing: Listing, held: list[Listing], settings: EngineSettings) -> list[Listing]:
    """Those that must go before it loads. A model larger than the whole budget is loaded alone."""
    room = max(0, settings.max_model_bytes - listing.size)
    idle = [each for each in held if each.loaded and each.loaded.idle]
    if sum(each.size for each in held if each not in idle) > room:
        raise NotReadyError(
            f"{listing.name} cannot load while busy models fill --max-model-bytes. "
            "Try again shortly."
        )
    size, leaving = sum(each.size for each in held), []
    for each in idle:
        if size > room:
            size -= each.size
            leaving.append(each)
    return leaving


def long_idle(held: list[Listing], settings: EngineSettings) -> list[Listing]:
    long_ago = perf_counter() - settings.idle_seconds
    spare = held[: max(0, len(held) - settings.warm_models)]
    return [
        each
        for each in spare
        if each.loaded and each.loaded.idle and each.loaded.last_used < long_ago
    ]
