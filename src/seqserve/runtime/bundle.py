"""Bundles on disk: `MODELS/NAME/VERSION/`."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from ..core.arrays import Array
from ..core.errors import BundleError, describe_invalid
from .manifest import FORMAT_VERSION, Manifest
from .releases import read_releases

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
REPORT = "report.html"
LEARNED = "learned.bin"  # digests of the training items, or of a forecaster's steps
STAGED = ".writing-"
DIGEST = np.dtype("<u8")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @cached_property
    def name(self) -> str:
        return self.folder.parent.name

    @cached_property
    def version(self) -> str:
        return self.folder.name

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Checks the given files, or all of them, against the manifest's checksums."""
        for name in self.manifest.checksums if files is None else files:
            path = self.folder / name
            if not path.is_file():
                raise BundleError(f"{path} is missing. Copy the whole bundle again.")
            if checksum(path) != self.manifest.checksums.get(name):
                raise BundleError(f"{path} does not match its checksum. Copy the bundle again.")

    def task_files(self) -> set[str]:
        """The small files that the task reads, such as a tokenizer."""
        large = {name for graph in self.manifest.graphs for name in graph.files}
        return self.manifest.checksums.keys() - large - {WEIGHTS, REPORT, LEARNED}


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_learned(bundle: Bundle) -> Array | None:
    """Reads the digests of what a model trained on. Gives None for a bundle that has none."""
    if LEARNED not in bundle.manifest.checksums:
        return None
    bundle.verify([LEARNED])
    return np.fromfile(bundle.folder / LEARNED, DIGEST)


def unreadable(folder: Path, cause: object) -> BundleError:
    return BundleError(f"{folder / MANIFEST} cannot be read ({cause}). Copy the bundle again.")


def versions(model: Path) -> list[str]:
    """The version folders of `MODELS/NAME`, oldest first."""
    names = (path.name for path in model.iterdir() if path.is_dir()) if model.is_dir() else ()
    return sorted((name for name in names if name.isascii() and name.isdigit()), key=int)


def holds_bundle(path: Path) -> bool:
    return (path / MANIFEST).exists() or bool(versions(path))


def open_bundle(path: str | Path, version: str | None = None) -> Bundle:
    """Opens `MODELS/NAME` at a version, or `MODELS/NAME/VERSION`.

    With no version it opens the last one written. For a path that a user gave, call `open_served`.
    """
    folder = Path(path).absolute()
    if not (folder / MANIFEST).exists():
        known = versions(folder)
        if not known:
            raise BundleError(
                f"{path} holds no model. Make one with `seqserve train` or `seqserve import`."
            )
        if version is not None and version not in known:
            raise BundleError(f"{path} has no version {version!r}. It has {', '.join(known)}.")
        folder /= version or known[-1]
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        newer = stored["format_version"] > FORMAT_VERSION
        manifest = None if newer else Manifest.model_validate(stored)
    except ValidationError as error:
        raise unreadable(folder, describe_invalid(error)) from error
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise unreadable(folder, error) from error
    if manifest is None:
        raise BundleError(
            f"{folder} has bundle format {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade seqserve."
        )
    return Bundle(folder, manifest)


@contextmanager
def staging(model: Path) -> Iterator[Path]:
    """Makes a hidden folder in `MODELS/NAME`, removed unless `publish` has renamed it."""
    model = model.absolute()
    model.mkdir(parents=True, exist_ok=True)
    folder = model / f"{STAGED}{uuid.uuid4().hex}"
    with ExitStack() as cleanup:
        lock = os.open(model, os.O_RDONLY)
        cleanup.callback(os.close, lock)
        # Every running export shares the lock. With none running, what is staged was left by a
        # killed one. Some network file systems have no such locks.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for abandoned in model.glob(f"{STAGED}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_SH)
        folder.mkdir()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def publish(folder: Path, manifest: Manifest) -> Bundle:
    """Renames a staged folder to the next free version. No version is ever overwritten."""
    unused = set() if manifest.held_because else {"held_because"}
    text = manifest.model_dump_json(indent=1, exclude=unused)
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    promoted: list[str] = []  # a new version must not take the number of a deleted one of these
    with suppress(BundleError):
        promoted = read_releases(folder.parent).list_versions()
    while True:
        highest = max(map(int, versions(folder.parent) + promoted), default=0)
        version = folder.with_name(str(highest + 1))
        try:
            return Bundle(folder.rename(version), manifest)
        except OSError as error:  # another export took this number first
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
