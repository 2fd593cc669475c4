"""What `MODELS/NAME` holds: a bundle for each version, its manifest, and `release.json`."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError

from ..core.arrays import Array
from ..core.errors import BundleError, describe_invalid
from ..core.record import Record

# In format 2 a graph takes raw values and gives the answer in the user's units. A format 1 graph
# holds the network alone, and `format1.py` frames it.
FORMAT_VERSION = 2

MANIFEST = "manifest.json"
RELEASES = "release.json"
WEIGHTS = "weights.safetensors"
REPORT = "report.html"
LEARNED = "learned.bin"  # digests of the training items, or of a forecaster's steps
STAGED = ".writing-"
DIGEST = np.dtype("<u8")

Device = Literal["cpu", "cuda"]
Precision = Literal["int8", "fp32", "fp16"]
DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "int8", "fp32", "fp16"]


class GraphEntry(Record):
    device: Device
    precision: Precision
    file: str
    operators: tuple[str, ...] = ()  # ours; each also has a body of standard operators
    error: float | None = None  # largest difference from torch, relative to the output's scale
    scores: dict[str, Any] | None = None  # on the validation data
    shares_weights: bool = False  # it also reads `WEIGHTS`

    @property
    def files(self) -> list[str]:
        own = [self.file, self.file.removesuffix(".onnx") + ".weights"]
        return [*own, WEIGHTS] if self.shares_weights else own


class Manifest(Record):
    format_version: Literal[1, 2] = 2
    created: str
    producer: str
    task: str  # such as "classifier" or "forecaster"
    kind: str  # a key of `kinds.KINDS`
    contract: dict[str, Any]  # that task's inputs, labels or channels, and scaling
    architecture: dict[str, Any]  # rebuilds the network for `weights.safetensors`
    graphs: tuple[GraphEntry, ...]
    precision: Precision  # the default on a CPU
    precision_reason: str
    checked_on: Literal["data", "probes"]
    example: Any  # one item that the model accepts
    training: dict[str, Any] | None = None
    source: dict[str, Any] | None = None  # the checkpoint it came from, with its revision
    held_because: str | None = None  # why it does not go live by itself, as export found
    checksums: dict[str, str]  # SHA-256 by file name

    @property
    def validation_scores(self) -> dict[str, Any] | None:
        """The scores from before any refit, if they were kept, or else the default graph's."""
        default = (each.scores for each in self.graphs if each.precision == self.precision)
        return (self.training or {}).get("validation") or next(default, None)


Version = Annotated[str, Field(pattern=r"^[0-9]+$")]


class Canary(Record):
    version: Version
    share: float = Field(gt=0, lt=1)  # of the requests


class Releases(Record):
    """`release.json`: the versions that were promoted, and the canary."""

    promoted: tuple[Version, ...] = ()  # oldest first: the last is served, and rollback drops it
    canary: Canary | None = None
    follow_after: Version | None = None  # versions after this one go live by themselves

    @property
    def follows(self) -> bool:
        """Whether new versions go live by themselves."""
        return not self.promoted or self.follow_after is not None

    def list_versions(self) -> list[str]:
        """Lists every version that the file names."""
        others = self.canary.version if self.canary else None, self.follow_after
        return [*self.promoted, *filter(None, others)]


def read_releases(model: Path) -> Releases:
    """Reads `release.json`. A model of which nothing was ever promoted has none."""
    try:
        return Releases.model_validate_json((model / RELEASES).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Releases()
    except (OSError, ValidationError) as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else error.strerror
        raise BundleError(
            f"{model / RELEASES} cannot be read ({cause}). Delete it, and promote a version again."
        ) from error


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest = field(repr=False)  # pages of it would fill a notebook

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
        """Names the small files that the task reads, such as a tokenizer."""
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


def unreadable_error(folder: Path, cause: object) -> BundleError:
    return BundleError(f"{folder / MANIFEST} cannot be read ({cause}). Copy the bundle again.")


def versions(model: Path) -> list[str]:
    """Lists the version folders of `MODELS/NAME`, oldest first."""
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
        raise unreadable_error(folder, describe_invalid(error)) from error
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise unreadable_error(folder, error) from error
    if manifest is None:
        raise BundleError(
            f"{folder} has bundle format {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade seqserve."
        )
    return Bundle(folder, manifest)


@contextmanager
def stage_bundle(model: Path) -> Iterator[Path]:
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


def find_next_version(model: Path) -> str:
    """Finds the number for a new version in `MODELS/NAME`."""
    promoted: list[str] = []  # a new version must not take the number of a deleted one of these
    with suppress(BundleError):
        promoted = read_releases(model).list_versions()
    return str(max(map(int, versions(model) + promoted), default=0) + 1)


def publish(folder: Path, manifest: Manifest) -> Bundle:
    """Renames a staged folder to the next free version. No version is ever overwritten."""
    unused = set() if manifest.held_because else {"held_because"}
    text = manifest.model_dump_json(indent=1, exclude=unused)
    (folder / MANIFEST).write_text(text, encoding="utf-8")
    while True:
        version = folder.with_name(find_next_version(folder.parent))
        try:
            return Bundle(folder.rename(version), manifest)
        except OSError as error:  # another export took this number first
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


@dataclass(frozen=True)
class PackedBundle:
    """A bundle's files in memory, so that a pickled model needs nothing on the disk."""

    name: str
    version: str
    files: dict[str, bytes]

    @classmethod
    def of(cls, bundle: Bundle, graph: GraphEntry) -> Self:
        """Packs what it takes to run this one graph."""
        names = {MANIFEST, *graph.files, *bundle.task_files()}
        names |= bundle.manifest.checksums.keys() & {LEARNED}
        files = {name: (bundle.folder / name).read_bytes() for name in sorted(names)}
        return cls(bundle.name, bundle.version, files)

    def unpack(self) -> Bundle:
        """Writes the files to a temporary folder, which lasts as long as the `Bundle`."""
        root = Path(tempfile.mkdtemp(prefix="seqserve-"))
        folder = root / self.name / self.version
        folder.mkdir(parents=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        bundle = open_bundle(folder)
        weakref.finalize(bundle, remove_folder, root, os.getpid())
        return bundle


def remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves it to its parent
        shutil.rmtree(folder, ignore_errors=True)
