"""`train_forecaster`, and the choice of a trainer for its starting point."""

from os import PathLike
from pathlib import Path
from typing import Any

from seqserve.core.record import validated
from seqserve.forecaster.spec import Training
from seqserve.io.arguments import Data, as_source
from seqserve.io.options import Reading, Source
from seqserve.runtime.bundle import Bundle

from .training.chronos.trainer import ChronosTrainer
from .training.forecast.trainer import ForecastTrainer
from .training.settings import Config, Settings, override, read_settings
from .training.trainer import Trainer, open_parent

AnyPath = str | PathLike[str]


def forecaster_trainer(
    table: Source, reading: Reading, asked: Training, settings: Settings, base: str | None
) -> Trainer:
    parent = open_parent(base)
    trainer: Trainer
    if base and (parent is None or parent.manifest.kind == "chronos"):
        trainer = ChronosTrainer(table, reading, asked, settings, base)
    else:
        trainer = ForecastTrainer(table, reading, asked, settings, parent)
    trainer.parent = parent
    return trainer


def train_forecaster(
    file: Data,
    out: AnyPath,
    *,
    horizon: int,
    context: int | None = None,
    config: Config | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    promote: bool = False,
    **reading: Any,
) -> Bundle:
    """Trains on a file or a data frame of series, and adds a verified version to `out`.

    `out` is `MODELS/NAME`, and `base` is `--from`. Other keywords are the command's flags, such as
    `id`, `time`, `target`, `future`, `frequency`, `season` and `split`. In `(X, y)`, X is a table
    of the times, ids and covariates, and y has the target for each of its rows.
    """
    own = {name: reading.pop(name) for name in reading.keys() & Training.model_fields.keys()}
    asked = validated(Training, own | {"horizon": horizon, "context": context})
    settings = read_settings(config, epochs=epochs, seed=seed, device=device)
    table = as_source(file, "y")
    start = str(base) if base else None
    trainer = forecaster_trainer(table, override(Reading(), reading), asked, settings, start)
    return trainer.run(Path(out), promote=promote)
