"""The functions that the package exports, and the choice of a trainer for a file."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from seqserve.core.record import validate_record
from seqserve.encoder.text import TextInput
from seqserve.evaluate.scoring import Holdout, read_holdout
from seqserve.forecaster.chronos import ChronosTask
from seqserve.forecaster.spec import Training
from seqserve.io.arguments import Data, as_source
from seqserve.io.options import Reading, Source
from seqserve.io.texts import holds_text
from seqserve.kinds import open_task
from seqserve.runtime.bundle import Bundle, read_learned
from seqserve.served import open_served
from seqserve.task import Task

from .export.bundle import export_bundle, load_network
from .models.text import TextClassifier
from .pretrained import read_pretrained
from .pretrained.checkpoint import open_checkpoint
from .training.chronos import ChronosTrainer
from .training.forecast.trainer import ForecastTrainer
from .training.job import Config, Job, override, read_settings
from .training.series.trainer import SeriesTrainer
from .training.targets import Classes, LabelSets, Numbers, Targets
from .training.text.exits import add_exits_from_data, drop_exits
from .training.text.tagger import TaggerTrainer
from .training.text.trainer import TextTrainer
from .training.trainer import Trainer

AnyPath = str | PathLike[str]


def make_job(
    table: Source,
    out: AnyPath | None,
    config: Config | None,
    base: AnyPath | None,
    reading: dict[str, Any],
    **flags: object,
) -> Job:
    settings, folder = read_settings(config, **flags), None if out is None else Path(out)
    return Job(table, override(Reading(), reading), settings, str(base) if base else None, folder)


def choose_trainer(job: Job, kind: type[Targets]) -> Trainer:
    return (TextTrainer if holds_text(job.table, job.reading) else SeriesTrainer)(job, kind)


def choose_forecast_trainer(job: Job, asked: Training) -> Trainer:
    is_ours = job.parent and job.parent.manifest.kind not in ("chronos", "zero_shot")
    return (ChronosTrainer if job.base and not is_ours else ForecastTrainer)(job, asked)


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
    flags = Training.model_fields.keys() - {"test"}  # which is for `evaluate` alone
    own = {name: reading.pop(name) for name in reading.keys() & flags}
    asked = validate_record(Training, own | {"horizon": horizon, "context": context})
    table = as_source(file, "y")
    job = make_job(table, out, config, base, reading, epochs=epochs, seed=seed, device=device)
    return choose_forecast_trainer(job, asked).run(promote)


def train_classifier(
    file: Data,
    out: AnyPath,
    *,
    multi_label: bool = False,
    config: Config | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    promote: bool = False,
    **reading: Any,
) -> Bundle:
    """Trains on sequences or texts, and adds a verified version to `out` (`MODELS/NAME`).

    `file` is a path, a table or `(X, y)`, `config` a TOML file or a dict of its tables, and `base`
    is `--from`. Other keywords say how to read the file, as the command's flags do:
    `label`, `id`, `time`, `text`, `pair`, `window`, `stride`, `sample_rate`,
    and `target` for `--channel`. With `promote`, a version that would be held back is served.
    """
    table = as_source(file)
    job = make_job(table, out, config, base, reading, epochs=epochs, seed=seed, device=device)
    kind = LabelSets if multi_label else Classes
    return choose_trainer(job, kind).run(promote)


def train_regressor(
    file: Data,
    out: AnyPath,
    *,
    target: str | None = None,
    channel: str | Sequence[str] = (),
    config: Config | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    promote: bool = False,
    **reading: Any,
) -> Bundle:
    """Trains a model that predicts the column `target`. The rest is as in `train_classifier`."""
    reading |= {"label": target or reading.get("label"), "target": channel}
    table = as_source(file)
    job = make_job(table, out, config, base, reading, epochs=epochs, seed=seed, device=device)
    return choose_trainer(job, Numbers).run(promote)


def train_tagger(
    file: Data,
    out: AnyPath,
    *,
    config: Config | None = None,
    base: AnyPath | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    promote: bool = False,
    **reading: Any,
) -> Bundle:
    """Trains a model that finds entities. The arguments are those of `train_classifier`.

    `file` is a CoNLL file, or a JSON Lines file or a table with a text and its spans in each row.
    """
    table = as_source(file)
    job = make_job(table, out, config, base, reading, epochs=epochs, seed=seed, device=device)
    return TaggerTrainer(job).run(promote)


def read_check_data(task: Task, data: Data | None) -> Holdout | None:
    if data is None:
        return None
    return read_holdout(task, as_source(data, task.answer_column), Reading())


def import_model(
    source: AnyPath,
    out: AnyPath,
    *,
    data: Data | None = None,
    blend: bool = True,
    exits: bool = True,
    promote: bool = False,
) -> Bundle:
    """Imports a hub id or a folder as a new version of `out`. `data` calibrates and checks INT8.

    Without `blend`, Chronos answers alone, with no classical forecasts. With `data` and `exits`, a
    text classifier gets early exits if they lose nothing on it.
    """
    checkpoint = open_checkpoint(str(source))
    network, task = read_pretrained(checkpoint)
    if isinstance(task, ChronosTask) and not blend:
        task = ChronosTask(override(task.contract, {"blend": False}))
    holdout = read_check_data(task, data)
    if exits and holdout:
        task = add_exits_from_data(network, task, holdout)
    return export_bundle(
        network,
        task,
        Path(out),
        holdout=holdout,
        source=checkpoint.source(),
        promote=promote,
    )


def export_model(
    model: AnyPath,
    *,
    data: Data | None = None,
    cuda_int8: bool = False,
    exits: bool = True,
    promote: bool = False,
) -> Bundle:
    """Exports a new version from the stored weights. `data` calibrates and checks INT8.

    Without it, the stored validation scores and choice of precision are kept. Without `exits`, a
    text classifier loses its early exits.
    """
    bundle = open_served(model)
    network, task = load_network(bundle), open_task(bundle)
    if not exits and isinstance(network, TextClassifier) and isinstance(task, TextInput):
        task = drop_exits(network, task)
    graphs = [(graph.device, graph.precision) for graph in bundle.manifest.graphs]
    return export_bundle(
        network,
        task,
        bundle.folder.parent,
        holdout=read_check_data(task, data),
        training=bundle.manifest.training,
        source=bundle.manifest.source,
        inherited=read_learned(bundle),
        origin=bundle,
        promote=promote,
        cuda_int8=cuda_int8 or ("cuda", "int8") in graphs,
    )
