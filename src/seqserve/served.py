"""Which versions of a model are served. It follows from the folder alone, so that every worker
and every restart chooses alike."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from .core.errors import InputError
from .runtime.bundle import MANIFEST, Bundle, open_bundle, versions
from .runtime.releases import Canary, read_releases
from .signature import Signature, signature_of

PIN = "PINNED"  # a file in MODELS/NAME that holds the version to serve, whatever was promoted


@dataclass(frozen=True)
class Choice:
    rule: Literal["newest", "promoted", "pinned"]
    candidates: list[str]  # the first that loads is served
    canary: Canary | None = None
    held: dict[str, str] = field(default_factory=dict)  # newer versions, and why each waits

    def summary(self) -> dict[str, Any]:
        return {
            "chosen": self.rule,
            "canary": self.canary.model_dump() if self.canary else None,
            "held": [{"version": each, "reason": why} for each, why in self.held.items()],
        }


def choose_versions(model: Path) -> Choice:
    """Raises a `BundleError` if what was promoted cannot be read or found."""
    known = versions(model)
    if (pinned := read_pin(model)) is not None:
        newer = known[known.index(pinned) + 1 :] if pinned in known else []
        return Choice("pinned", [pinned], None, dict.fromkeys(newer, f"{PIN} names another"))
    releases = read_releases(model)
    if not (candidates := releases.present(model)):
        return newest_compatible(model, known)
    live, canary = candidates[0], releases.canary
    changes = {each: change(model, live, each) for each in known if int(each) > int(live)}
    held = {each: why or "it is not promoted" for each, why in changes.items()}
    if canary and (canary.version == live or change(model, live, canary.version)):
        canary = None
    if canary:
        held.pop(canary.version, None)
    return Choice("promoted", candidates, canary, held)


def newest_compatible(model: Path, known: list[str]) -> Choice:
    """From the oldest on, each version takes over if it answers the requests of the one before.

    One whose manifest cannot be read stays a candidate, so that its failure is reported.
    """
    candidates, held, live = [], {}, None
    for version in known:
        signature = read_signature(model / version)
        if signature and live and (why := signature.change_from(live)):
            held[version] = why
        else:
            candidates.append(version)
            live = signature or live
    return Choice("newest", candidates[::-1], None, held)


def why_held(bundle: Bundle) -> str | None:
    """Why a new version does not go live by itself, if it does not."""
    try:
        return choose_versions(bundle.folder.parent).held.get(bundle.version)
    except InputError as error:
        return str(error).removesuffix(".")


def read_pin(model: Path) -> str | None:
    try:
        return (model / PIN).read_text("utf-8-sig", errors="replace").strip()
    except (FileNotFoundError, IsADirectoryError):
        return None


def change(model: Path, old: str, new: str) -> str | None:
    """How one version's route or inputs differ from another's, as far as both can be read."""
    before, after = read_signature(model / old), read_signature(model / new)
    return after.change_from(before) if before and after else None


def read_signature(folder: Path) -> Signature | None:
    try:
        found = (folder / MANIFEST).stat()
    except OSError:
        return None
    return _signature(folder, found.st_ino, found.st_size, found.st_ctime_ns)


@lru_cache(8192)  # the service asks about every version each second
def _signature(folder: Path, *_stamp: int) -> Signature | None:
    try:
        return signature_of(open_bundle(folder))
    except InputError:
        return None


def goes_to_canary(canary: Canary, key: bytes) -> bool:
    """The same in every process. A larger share keeps its keys, and another version draws anew."""
    digest = hashlib.blake2b(b"%s/%s" % (canary.version.encode(), key), digest_size=8).digest()
    return int.from_bytes(digest) < canary.share * 2**64
