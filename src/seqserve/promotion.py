"""`promote` and `rollback`, the only writers of `release.json`."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .core.errors import BundleError, InputError, quote_value
from .io.arguments import Data
from .io.writing import replace_file
from .model import compare, load
from .runtime.bundle import (
    MANIFEST,
    RELEASES,
    Canary,
    Releases,
    open_bundle,
    read_releases,
    versions,
)
from .served import PIN, find_automatic, find_change, find_damage, refuse_pin

LOCK = ".release.lock"
MOST_REMEMBERED = 100  # promotions that can be rolled back

Show = Callable[[Any], object]  # takes a comparison, which prints as a table


class NotBetterError(InputError):
    """A promotion that needed a win, and did not get one."""


def promote(
    model: str | os.PathLike[str],
    version: str | int,
    *,
    if_better: Data | None = None,
    canary: float | None = None,
    follow: bool = False,
    show: Show | None = None,
    **keywords: Any,
) -> str:
    """Serves this version of `MODELS/NAME`, to all requests or to the share `canary` of them.

    Later versions then wait for their own promotion, unless `follow` is set.
    With `if_better`, it must first beat the served version on the rows of that data that neither
    has learned. `compare` takes the other keywords, and `show` gets its result. `if_better` may
    also be the SQLite file or the URL of `serve --record`, to judge a canary by its live answers.
    Returns a sentence that says what is now served.
    """
    folder, version = find_model(model), str(version)
    if canary is not None and not 0 < canary < 1:
        raise InputError(f"The canary's share is {canary:g}. Give one between 0 and 1, as in 0.1.")
    if canary and follow:
        raise InputError("New versions wait while there is a canary. Leave out --follow.")
    if keywords and if_better is None:
        raise InputError(f"{quote_value(sorted(keywords))} only apply with --if-better.")
    open_bundle(folder, version).verify()
    candidate = load(folder, version=version, device="cpu", threads=1)
    candidate.ask(candidate.task.route, candidate.task.probes()[:1])

    rival = list_served(folder, before=version)[-1:]
    if needs_rival := bool(canary) or if_better is not None:
        refuse_pin(folder)
        if rival in ([], [version]):
            raise InputError(
                f"No other version of {folder.name} is served, to set {version} against."
            )
    why = find_change(folder, rival[0], version) if rival else None
    if canary and why:
        raise InputError(
            f"Version {version} cannot share the requests of version {rival[0]}: {why}. "
            "Promote it without --canary, or serve it under another name."
        )
    if if_better is not None:
        require_win(if_better, folder, rival[0], version, keywords, show or (lambda _: None))

    with lock_releases(folder):
        history = list_served(folder, before=version)
        if needs_rival and history[-1:] != rival:
            raise InputError(f"The served version of {folder.name} changed meanwhile. Try again.")
        if canary:
            write_releases(folder, history, Canary(version=version, share=canary))
            share = f"{canary * 100:g}% of the requests to {folder.name}"
            return f"Version {version} answers {share}, and version {rival[0]} the rest."
        history += [] if history[-1:] == [version] else [version]
        write_releases(folder, history, follow=follow)
    warning = f" Its clients must change: {why}." if why else ""
    return f"Version {version} of {folder.name} is served.{warning}"


def rollback(model: str | os.PathLike[str]) -> str:
    """Ends a canary, or else goes back to the version that was served before this one.

    Later versions then wait for `promote`. Returns a sentence that says what is now served.
    """
    folder = find_model(model)
    refuse_pin(folder)
    with lock_releases(folder):
        history = list_served(folder)
        if history and (canary := read_releases(folder).canary):
            write_releases(folder, history)
            ended = f"The canary of version {canary.version} has ended."
            return f"{ended} Version {history[-1]} of {folder.name} is served."
        earlier = history[:-1]
        while earlier and (earlier[-1] == history[-1] or find_damage(folder / earlier[-1])):
            earlier.pop()
        if not earlier:
            raise InputError(
                f"No earlier version of {folder.name} was served and is still there. "
                f"Choose one with `seqserve promote`: it has {', '.join(versions(folder))}."
            )
        write_releases(folder, earlier)
    return f"Version {earlier[-1]} of {folder.name} is served, in place of {history[-1]}."


def find_model(model: str | os.PathLike[str]) -> Path:
    folder = Path(model).absolute()
    if (folder / MANIFEST).exists():
        raise InputError(f"{model} is one version. Name its model: {folder.parent}.")
    if not versions(folder):
        raise BundleError(f"{model} holds no model. Name one as MODELS/NAME.")
    return folder


def list_served(model: Path, before: str | None = None) -> list[str]:
    """Lists the versions that were served, oldest first, up to the one that is served now.

    If that is `before`, and it only went live by itself, the list ends with the one before it.
    """
    releases = read_releases(model)
    automatic = find_automatic(model, releases)
    history = [*releases.promoted, *automatic]
    while history and (
        (history[-1] == before and before in automatic) or find_damage(model / history[-1])
    ):
        history.pop()
    return history


def require_win(
    data: Data, model: Path, served: str, version: str, keywords: dict[str, Any], show: Show
) -> None:
    """Raises unless the version wins on rows that neither learned, and takes a loser back."""
    from .live.judging import compare_recorded  # it loads pandas and the drivers
    from .live.store import is_record

    if is_record(data):
        if keywords:
            names = quote_value(sorted(keywords))
            raise InputError(f"{names} do not apply to a record. Leave them out.")
        show(live := compare_recorded(str(data), model.name, served, version))
        wins, why = live.verdict == "better", live.sentence()
        if live.verdict == "unclear":  # a canary stays, since more actuals may settle it
            raise NotBetterError(f"Version {version} is not promoted yet. {why}")
    else:
        show(found := compare(data, [model / served, model / version], **keywords))
        wins, why = found.beats(1, 0) and not found.trained_on, found.sentence(found.differences[0])
        if found.trained_on:
            why = (
                f"{' and '.join(found.trained_on)} trained on these rows, so they prove nothing. "
                "Give rows that neither version has learned."
            )
    if wins:
        return
    with lock_releases(model):
        releases, history = read_releases(model), list_served(model, before=version)
        is_canary = releases.canary and releases.canary.version == version
        if history and (is_canary or history != list_served(model)):
            write_releases(model, history, follow=releases.follows)
            why += f" It was answering requests, and now version {history[-1]} answers them."
    raise NotBetterError(f"Version {version} is not promoted. {why}")


@contextmanager
def lock_releases(model: Path) -> Iterator[None]:
    """Admits one writer at a time, from its reading of the state to its writing."""
    with (model / LOCK).open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def write_releases(
    model: Path, history: list[str], canary: Canary | None = None, *, follow: bool = False
) -> None:
    releases = Releases(
        promoted=tuple(history[-MOST_REMEMBERED:]),
        canary=canary,
        follow_after=versions(model)[-1] if follow else None,
    )
    with replace_file(model / RELEASES) as file:
        file.write(releases.model_dump_json(exclude_none=True).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    (model / PIN).unlink(missing_ok=True)
