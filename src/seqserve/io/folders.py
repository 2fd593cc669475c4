"""The files of a data folder."""

from collections.abc import Collection
from pathlib import Path


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Sorted paths within `folder`, without hidden ones. A class's folder may be a link."""
    files = (
        path.relative_to(folder)
        for top in sorted(folder.iterdir())
        for path in (sorted(top.rglob("*")) if top.is_dir() else [top])
        if path.suffix.lower() in suffixes
    )
    return [file for file in files if not any(part.startswith(".") for part in file.parts)]
