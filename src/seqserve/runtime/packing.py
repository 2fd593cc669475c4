"""A bundle's files in memory, so that a pickled model needs nothing on the disk that loads it."""

import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .bundle import LEARNED, MANIFEST, Bundle, open_bundle
from .manifest import GraphEntry


@dataclass(frozen=True)
class PackedBundle:
    name: str
    version: str
    files: dict[str, bytes]

    @classmethod
    def of(cls, bundle: Bundle, graph: GraphEntry) -> Self:
        """With what it takes to run this one graph."""
        names = {MANIFEST, *graph.files, *bundle.task_files()}
        names |= bundle.manifest.checksums.keys() & {LEARNED}
        files = {name: (bundle.folder / name).read_bytes() for name in sorted(names)}
        return cls(bundle.name, bundle.version, files)

    def unpack(self) -> Bundle:
        """In a temporary folder, which lasts as long as the `Bundle`."""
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
