"""The functions that the package exports, and the choice of a trainer for a file."""

from os import PathLike
from pathlib import Path
from typing import Any

from seqserve.routes.forecast.base import check_horizon
from seqserve.routes.task import open_task
from seqserve.runtime.bundle import Bundle, holds_bundle, open_bundle
from seqserve.tables.options import Reading

from .export.bundle import export_bundle, load_network
from .pretrained.checkpoint import open_checkpoint
from .pretrained.importing import read_pretrained
from .report.page import write_report
from .training.chronos.trainer import BoltTrainer
from .training.forecast.trainer import ForecastTrainer
from .training.series.trainer import SeriesTrainer
from .training.settings import Settings, override, read_settings
from .training.text.trainer import TextTrainer, holds_text
from .training.trainer import Trainer

AnyPath = str | PathLike[str]


def classifier_trainer(
    file: Path, reading: Reading, settings: Settings, base: str | None
) -> Trainer:
    trainer = TextTrainer if holds_text(file, reading) else SeriesTrainer
    return trainer.from_file(file, reading, settings, base)


def forecaster_trainer(
    file: Path, reading: Reading, settings: Settings, base: str | None, context: int | None
) -> Trainer:
    bundle = open_bundle(base) if base and holds_bundle(Path(base)) else None
    if base and (bundle is None or bundle.manifest.kind == "chronos"):
        return BoltTrainer(file, reading, settings, base, context)
    return ForecastTrainer(file, reading, settings, bundle, context)


def train_classifier(
    file: AnyPath,
    out: AnyPath,
    *,
    config: AnyPath | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    **reading: Any,
) -> Bundle:
    """Trains on sequences or texts, and adds a verified version to `out` (`MODELS/NAME`).

    `base` is `--from`. Other keywords say how to read the file, as the command's flags do:
    `label`, `id`, `time`, `text`, `pair`, `window`, `stride`, and `target` for `--channel`.
    """
    options = override(Reading(), reading)
    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    trainer = classifier_trainer(Path(file), options, settings, str(base) if base else None)
    return trainer.run(Path(out))


def train_forecaster(
    file: AnyPath,
    out: AnyPath,
    *,
    horizon: int,
    context: int | None = None,
    config: AnyPath | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    **reading: Any,
) -> Bundle:
    """Trains on a table of series, and adds a verified version to `out` (`MODELS/NAME`).

    `base` is `--from`. Other keywords say how to read the file, as the command's flags do: `id`,
    `time`, `target`, `future`, `frequency`, `date_format`, `time_zone`, `season` and `split`.
    """
    for name in ("target", "future"):
        if isinstance(reading.get(name), str):
            reading[name] = [reading[name]]
    options = override(Reading(), reading | {"horizon": check_horizon(horizon)})
    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    start = str(base) if base else None
    return forecaster_trainer(Path(file), options, settings, start, context).run(Path(out))


def import_model(source: AnyPath, out: AnyPath, *, data: AnyPath | None = None) -> Bundle:
    """Imports a hub id or a folder as a new version of `out`. `data` calibrates and checks INT8."""
    checkpoint = open_checkpoint(str(source))
    network, task = read_pretrained(checkpoint)
    holdout = task.read_holdout(Path(data), Reading()) if data else None
    return export_bundle(
        network, task, Path(out), holdout=holdout, source=checkpoint.source(), report=write_report
    )


def export_model(model: AnyPath, *, data: AnyPath | None = None, cuda_int8: bool = False) -> Bundle:
    """Exports a new version from the stored weights. `data` calibrates and checks INT8."""
    bundle = open_bundle(Path(model))
    task = open_task(bundle)
    return export_bundle(
        load_network(bundle),
        task,
        bundle.folder.parent,
        holdout=task.read_holdout(Path(data), Reading()) if data else None,
        training=bundle.manifest.training,
        source=bundle.manifest.source,
        cuda_int8=cuda_int8,
        report=write_report,
    )
