"""Picks the kind of classifier that a file needs."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from seqserve.runtime.bundle import Bundle
from seqserve.tables.options import Reading

from .series.trainer import SeriesRun, open_training
from .settings import override, read_settings
from .text.trainer import TextRun, holds_text


def open_run(
    file: Path,
    reading: Reading,
    config: Path | None,
    overrides: Mapping[str, Any],
    base: str | None,
) -> SeriesRun | TextRun:
    start = TextRun if holds_text(file, reading) else open_training
    return start(file, reading, read_settings(config), overrides, base)


def train_classifier(
    file: str | PathLike[str],
    out: str | PathLike[str],
    *,
    config: str | PathLike[str] | None = None,
    base: str | PathLike[str] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    **reading: Any,
) -> Bundle:
    """Trains on sequences or texts, and adds a verified version to `out` (`MODELS/NAME`).

    `base` is `--from`. Other keywords say how to read the file, as the command's flags do:
    `label`, `id`, `time`, `text`, `pair`, `window`, `stride`, and `target` for `--channel`.
    """
    overrides = {"epochs": epochs, "seed": seed, "device": device}
    options, settings = override(Reading(), reading), Path(config) if config else None
    run = open_run(Path(file), options, settings, overrides, str(base) if base else None)
    return run.run(Path(out))
