"""`promote` and `rollback`, the only writers of `release.json`."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .comparison import Comparison, compare
from .core.errors import BundleError, InputError, brief
from .io.arguments import Data
from .io.output_files import replacing
from .model import load
from .runtime.bundle import MANIFEST, open_bundle, versions
from .runtime.releases import RELEASES, Canary, Releases, read_releases
from .served import PIN, change, choose_versions, newest_compatible, read_pin

LOCK = ".release.lock"
MOST_REMEMBERED = 100  # promotions that can be rolled back


class NotBetterError(InputError):
    """A promotion that needed a win, and did not get one."""


def promote(
    model: str | os.PathLike[str],
    version: str | int,
    *,
    if_better: Data | None = None,
    canary: float | None = None,
    show: Callable[[Comparison], object] | None = None,
    **keywords: Any,
) -> str:
    """Serves this version of `MODELS/NAME`, to all requests or to the share `canary` of them.

    With `if_better`, it must first beat the served version on that data. `compare` takes the other
    keywords, and `show` gets its result. Returns a sentence that says what is now served.
    """
    folder, version = model_folder(model), str(version)
    if canary is not None and not 0 < canary < 1:
        raise InputError(f"The canary's share is {canary:g}. Give one between 0 and 1, as in 0.1.")
    if keywords and if_better is None:
        raise InputError(f"{brief(sorted(keywords))} only apply with --if-better.")
    open_bundle(folder, version).verify()
    candidate = load(folder, version=version, device="cpu", threads=1)
    candidate.ask(candidate.task.route, candidate.task.probes()[:1])

    rival = before(folder, version)[-1:]
    if (canary or if_better is not None) and rival in ([], [version]):
        raise InputError(f"No other version of {folder.name} is served, to set {version} against.")
    why = change(folder, rival[0], version) if rival else None
    if canary and why:
        raise InputError(
            f"Version {version} cannot share the requests of version {rival[0]}: {why}. "
            "Promote it without --canary, or serve it under another name."
        )
    if if_better is not None:
        comparison = compare(if_better, [folder / rival[0], folder / version], **keywords)
        if show:
            show(comparison)
        check_win(folder, version, comparison)

    with locked(folder):
        history = before(folder, version)
        if (canary or if_better is not None) and history[-1:] != rival:
            raise InputError(f"The served version of {folder.name} changed meanwhile. Try again.")
        if canary:
            write(folder, history, Canary(version=version, share=canary))
            share = f"{canary * 100:g}% of the requests to {folder.name}"
            return f"Version {version} answers {share}, and version {rival[0]} the rest."
        write(folder, history if history[-1:] == [version] else [*history, version])
    warning = f" Its clients must change: {why}." if why else ""
    return f"Version {version} of {folder.name} is served.{warning}"


def rollback(model: str | os.PathLike[str]) -> str:
    """Ends a canary, or else goes back to the version that was served before this one.

    Returns a sentence that says what is now served.
    """
    folder = model_folder(model)
    with locked(folder):
        history = served_so_far(folder)
        if history and (canary := read_releases(folder).canary) and read_pin(folder) is None:
            write(folder, history)
            ended = f"The canary of version {canary.version} has ended."
            return f"{ended} Version {history[-1]} of {folder.name} is served."
        earlier = history[:-1]
        while earlier and (earlier[-1] == history[-1] or not is_whole(folder / earlier[-1])):
            earlier.pop()
        if not earlier:
            raise InputError(
                f"No earlier version of {folder.name} was served and is still there. "
                f"Choose one with `seqserve promote`: it has {', '.join(versions(folder))}."
            )
        write(folder, earlier)
    return f"Version {earlier[-1]} of {folder.name} is served, in place of {history[-1]}."


def model_folder(model: str | os.PathLike[str]) -> Path:
    folder = Path(model).absolute()
    if (folder / MANIFEST).exists():
        raise InputError(f"{model} is one version. Name its model: {folder.parent}.")
    if not versions(folder):
        raise BundleError(f"{model} holds no model. Name one as MODELS/NAME.")
    return folder


def served_so_far(model: Path) -> list[str]:
    """Oldest first, up to the version that is served now. It starts with those that went live by
    themselves."""
    known = versions(model)
    history = [*read_releases(model).promoted] or newest_compatible(model, known).candidates[::-1]
    if (pinned := read_pin(model)) in known and history[-1] != pinned:
        history.append(pinned)
    while history and not is_whole(model / history[-1]):  # the service falls back likewise
        history.pop()
    return history


def before(model: Path, version: str) -> list[str]:
    """What a promotion of `version` follows. If that only went live by itself, it is left out."""
    history = served_so_far(model)
    if history[-1:] == [version] and choose_versions(model).rule == "newest":
        history.pop()
        while history and not is_whole(model / history[-1]):
            history.pop()
    return history


def is_whole(folder: Path) -> bool:
    try:
        open_bundle(folder).verify()
    except BundleError:
        return False
    return True


def check_win(model: Path, version: str, comparison: Comparison) -> None:
    if comparison.beats(1, 0):
        return
    message = f"Version {version} is not promoted. {comparison.sentence(comparison.differences[0])}"
    if served_so_far(model)[-1] == version:
        message += " It went live by itself, as the newest: `seqserve rollback` takes it back."
    raise NotBetterError(message)


@contextmanager
def locked(model: Path) -> Iterator[None]:
    """One writer at a time, from its reading of the state to its writing."""
    with (model / LOCK).open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write(model: Path, history: list[str], canary: Canary | None = None) -> None:
    releases = Releases(promoted=tuple(history[-MOST_REMEMBERED:]), canary=canary)
    with replacing(model / RELEASES) as file:
        file.write(releases.model_dump_json(exclude_none=True).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    (model / PIN).unlink(missing_ok=True)  # it would overrule what was just asked for
