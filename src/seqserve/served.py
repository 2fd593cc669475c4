"""Which version of a model is served, for the service, `load` and the commands alike.

It follows from the folder alone, so every worker and every restart chooses the same.
"""

import hashlib
import os
import shlex
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from .core.console import progress
from .core.errors import BundleError, InputError, quote_value
from .kinds import kind_of, signature_of
from .runtime.bundle import MANIFEST, Bundle, Canary, Releases, open_bundle, read_releases, versions
from .task import Signature, list_names

PIN = "PINNED"  # a file that once named the version to serve


@dataclass(frozen=True)
class Choice:
    rule: Literal["newest", "promoted"]  # with "newest", new versions go live by themselves
    candidates: list[str]  # the first that loads is served
    canary: Canary | None = None
    held: dict[str, str] = field(default_factory=dict)  # newer versions, and why each waits

    def summary(self) -> dict[str, Any]:
        return {
            "chosen": self.rule,
            "canary": self.canary.model_dump() if self.canary else None,
            "held": [{"version": each, "reason": why} for each, why in self.held.items()],
        }

    def promote_command(self, model: Path, version: str) -> str:
        """Spells the command that serves a version, and leaves the rule for later ones as it is."""
        follow = " --follow" if self.rule == "newest" else ""
        return f"seqserve promote {shlex.quote(str(model))} {version}{follow}"


def choose_versions(model: Path) -> Choice:
    """Chooses what `MODELS/NAME` serves. Raises a `BundleError` if the folder does not say."""
    refuse_pin(model)
    releases = read_releases(model)
    present = [each for each in dict.fromkeys(releases.promoted[::-1]) if (model / each).is_dir()]
    if not (present or releases.follows):
        raise BundleError(
            f"Version {releases.promoted[-1]} of {model} was promoted, and is not there. "
            "Copy it back, or choose another with `seqserve promote`."
        )
    candidates = find_automatic(model, releases)[::-1] + present
    live = next((each for each in candidates if read_traits(model / each)), None)
    held = {
        each: find_objection(model, live, each) or "it is not promoted"
        for each in versions(model)
        if int(each) > int(live or -1) and (each not in candidates or read_traits(model / each))
    }
    canary = releases.canary
    if canary and (not live or canary.version == live or find_change(model, live, canary.version)):
        canary = None
    if canary:
        held.pop(canary.version, None)
    return Choice("newest" if releases.follows else "promoted", candidates, canary, held)


def find_automatic(model: Path, releases: Releases) -> list[str]:
    """Lists the versions that went live by themselves since the last promotion, oldest first.

    Each takes over from the one before, unless there is an objection to it. One whose manifest
    cannot be read is listed too, so that its failure is reported.
    """
    if not releases.follows:
        return []
    found = []
    live = next((each for each in releases.promoted[::-1] if read_traits(model / each)), None)
    for version in versions(model):
        is_later = int(version) > int(releases.follow_after or -1)
        if is_later and not find_objection(model, live, version):
            found.append(version)
            live = version if read_traits(model / version) else live
    return found


def open_served(path: str | os.PathLike[str], version: str | None = None) -> Bundle:
    """Opens `MODELS/NAME/VERSION`, or `MODELS/NAME` at the given version or else the served one.

    Like the service, it passes over a damaged version for the one that was served before.
    """
    model = Path(path)
    if version is not None or (model / MANIFEST).exists() or not versions(model):
        return open_bundle(model, version)
    choice = choose_versions(model)
    if not choice.candidates:
        version, why = list(choice.held.items())[-1]
        raise BundleError(
            f"Every version of {path} is held back, version {version} because {why}. "
            f"To serve it anyway: {choice.promote_command(model, version)}"
        )
    first = choice.candidates[0]
    version = find_served(model, choice) if len(choice.candidates) > 1 else None
    if version and version != first:
        progress.print(f"Version {version} stands in for {first}: {find_damage(model / first)}")
    return open_bundle(model, version or first)


def find_served(model: Path, choice: Choice) -> str | None:
    """Finds the first of the candidates whose files are whole."""
    return next((each for each in choice.candidates if not find_damage(model / each)), None)


def find_damage(folder: Path) -> str | None:
    try:
        bundle = open_bundle(folder)
        signature_of(bundle)
        bundle.verify()
    except InputError as error:
        return str(error)
    return None


def refuse_pin(model: Path) -> None:
    """Refuses a folder with a `PINNED` file, since ignoring it would serve another version."""
    if (model / PIN).is_file():
        pinned = (model / PIN).read_text("utf-8-sig", errors="replace").strip()
        version = pinned if pinned in versions(model) else "VERSION"
        raise BundleError(
            f"{model / PIN} names version {quote_value(pinned)}, and is no longer read. Run "
            f"`seqserve promote {shlex.quote(str(model))} {version}`, which serves it and removes "
            "the file."
        )


@dataclass(frozen=True)
class Traits:
    """What a version's manifest says about whether it may replace another."""

    signature: Signature
    labels: frozenset[str]  # that it can give
    trained_labels: frozenset[str] | None  # those of which its training data had items
    held_because: str | None


def find_objection(model: Path, live: str | None, version: str) -> str | None:
    """Says why a version may not take over from the live one by itself, or gives None."""
    new, old = read_traits(model / version), read_traits(model / live) if live else None
    if new is None:
        return None
    change = old and (new.signature.change_from(old.signature) or find_lost_labels(old, new))
    return change or new.held_because


def find_lost_labels(old: Traits, new: Traits) -> str | None:
    if new.trained_labels is None:  # a stored version that does not say is not taken back
        return None
    if lost := old.labels - new.labels:
        return f"it lacks labels that the served version has: {list_names(sorted(lost))}"
    if lost := (old.trained_labels or old.labels) - new.trained_labels:
        names = list_names(sorted(lost))
        return f"its training data lacks labels that the served version has: {names}"
    return None


def find_change(model: Path, old: str, new: str) -> str | None:
    """Says how one version's route or inputs differ from another's, if both can be read."""
    before, after = read_traits(model / old), read_traits(model / new)
    return after.signature.change_from(before.signature) if before and after else None


def read_traits(folder: Path) -> Traits | None:
    """Reads a version's traits, or gives None if its manifest cannot be read."""
    try:
        found = (folder / MANIFEST).stat()
    except OSError:
        return None
    return _read_traits(folder.absolute(), found.st_ino, found.st_size, found.st_ctime_ns)


@lru_cache(8192)  # the service asks about every version each second
def _read_traits(folder: Path, *_stamp: int) -> Traits | None:
    try:
        bundle = open_bundle(folder)
        signature, manifest = signature_of(bundle), bundle.manifest
    except InputError:
        return None
    labels = manifest.contract["labels"] if kind_of(bundle).route.has_classes else ()
    trained = manifest.training.get("labels") if manifest.training else labels
    trained_labels = None if trained is None else frozenset(trained)
    return Traits(signature, frozenset(labels), trained_labels, manifest.held_because)


def goes_to_canary(canary: Canary, key: bytes) -> bool:
    """Draws a request's side from its key, the same in every process.

    A larger share keeps its keys, and another version draws anew.
    """
    digest = hashlib.blake2b(b"%s/%s" % (canary.version.encode(), key), digest_size=8).digest()
    return int.from_bytes(digest) < canary.share * 2**64
