"""Trains a forecaster on a table: from scratch, from one of our bundles, or from Chronos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqserve.bundle import Bundle, holds_bundle, open_bundle
from seqserve.console import progress
from seqserve.errors import InputError
from seqserve.forecasting.base import check_horizon, check_magnitudes
from seqserve.forecasting.contract import ForecasterContract
from seqserve.forecasting.files import up_to_origin
from seqserve.forecasting.history import History
from seqserve.forecasting.split import Cut, Seen, fingerprint, training_cut
from seqserve.forecasting.trained import TrainedTask
from seqserve.readers.histories import Dataset, read_dataset
from seqserve.readers.options import Reading

from ..export.bundle import export_bundle, load_network
from ..models.forecaster import Forecaster
from ..models.network import Network
from .checks import check_learning, print_findings
from .forecast_calibration import calibrate
from .forecast_checks import check_data
from .forecast_objective import FileObjective
from .forecast_recipe import TRAINING, ModelSettings, describe_data, example_item, network_config
from .forecast_windows import validation_backtest
from .loop import fit
from .settings import Settings, override, read_settings

CONTINUED_RATE = 0.25  # of the usual learning rate


def train_forecaster(
    file: str | PathLike[str],
    out: str | PathLike[str],
    *,
    horizon: int,
    context: int | None = None,
    config: str | PathLike[str] | None = None,
    base: str | PathLike[str] | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    **reading: Any,
) -> Bundle:
    """Trains on a table of series, and adds a verified version to `out` (`MODELS/NAME`).

    `base` is `--from`. Other keywords say how to read the file, as the command's flags do: `id`,
    `time`, `target`, `future`, `frequency`, `date_format`, `time_zone`, `season` and `split`.
    """
    lists = {
        name: [reading[name]] for name in ("target", "future") if type(reading.get(name)) is str
    }
    bundle = train_or_check(
        Path(file),
        Path(out),
        override(Reading(), reading | lists | {"horizon": check_horizon(horizon)}),
        read_settings(Path(config) if config else None),
        {"epochs": epochs, "seed": seed, "device": device},
        context=context,
        base=str(base) if base else None,
    )
    assert bundle
    return bundle


def train_or_check(
    file: Path,
    out: Path,
    reading: Reading,
    settings: Settings,
    overrides: Mapping[str, Any],
    *,
    context: int | None,
    base: str | None,
    check: bool = False,
) -> Bundle | None:
    horizon = check_horizon(reading.horizon)
    start = open_bundle(Path(base)) if base and holds_bundle(Path(base)) else None
    if base and (start is None or start.manifest.kind == "chronos"):
        from .fine_tune_forecaster import fine_tune_forecaster

        dataset = read_training_data(file, reading)
        sizes: dict[str, Any] = {"horizon": horizon, "context": context, "split": reading.split}
        return fine_tune_forecaster(
            base,
            dataset,
            out,
            **sizes,
            settings=settings,
            training_overrides=overrides,
            check=check,
        )

    earlier = start and continued_task(start, horizon, context, settings)
    model = override(ModelSettings(), settings["model"])
    defaults = {"learning_rate": CONTINUED_RATE * TRAINING.learning_rate} if start else {}
    training = override(override(TRAINING, defaults | settings["training"]), overrides)
    dataset = read_training_data(file, reading, earlier, covariates=model.covariates)
    histories = dataset.histories
    cuts = [training_cut(each, reading.split, horizon) for each in histories]
    parts = [each.window(0, cut.train, 0) for each, cut in zip(histories, cuts, strict=True)]
    contract = describe_data(
        parts, dataset.columns, model, horizon=horizon, context=context, season=reading.season
    )
    torch.manual_seed(training.seed)
    network: Network
    if start and earlier:
        network, contract = load_network(start), continued_contract(earlier.contract, contract)
    else:
        values = count_values(parts)
        network = Forecaster(network_config(contract, values, model, settings))
    objective = FileObjective(contract, histories, cuts, training.batch_size)
    progress.print(describe_run(contract, cuts))
    if check:
        findings = check_data(dataset, cuts)
        print_findings([*findings, *check_learning(network, objective, training)])
        return None

    history = fit(network, objective, training, checkpoint=out)
    held = [
        each.window(cut.train, cut.validation, 0) for each, cut in zip(histories, cuts, strict=True)
    ]
    seen = Seen(fingerprint=fingerprint(parts[0]), steps=cuts[0].validation, split=reading.split)
    found = {"calibration": calibrate(network, objective, count_values(held)), "seen": seen}
    task = TrainedTask(override(contract, found | {"example": example_item(contract)}))
    holdout = validation_backtest(histories, cuts, contract.context, horizon, objective.season)
    holdout = holdout and replace(holdout, scaled=reading.scaled)
    record = history.describe(training) | {"file": file.name, "series": len(histories)}
    source = start and {"name": start.name, "revision": start.version}
    return export_bundle(network, task, out, holdout=holdout, training=record, source=source)


def read_training_data(
    file: Path, reading: Reading, earlier: TrainedTask | None = None, *, covariates: bool = True
) -> Dataset:
    outline = earlier and earlier.outline
    dataset = read_dataset(
        file, reading, outline and outline.columns, outline and outline.frequency
    )
    if not covariates or (outline and not outline.columns):
        dataset = dataset.without_covariates()
    histories = dataset.histories if reading.split else list(map(up_to_origin, dataset.histories))
    for history in histories:
        check_magnitudes(history)
    progress.print(dataset.describe())
    return replace(dataset, histories=histories)


def count_values(histories: Sequence[History]) -> int:
    return sum(int(np.count_nonzero(~np.isnan(each.targets))) for each in histories)


def describe_run(contract: ForecasterContract, cuts: Sequence[Cut]) -> str:
    trained = sum(cut.train for cut in cuts)
    held = sum(cut.validation - cut.train for cut in cuts)
    return (
        f"Training on {trained:,} steps, and validating on the {held:,} after them. The model "
        f"reads {contract.context:,} steps, with a season of {contract.season}."
    )


def continued_task(
    start: Bundle, horizon: int, context: int | None, settings: Settings
) -> TrainedTask:
    task = start.task()
    if not isinstance(task, TrainedTask):
        raise InputError(f"{start.name} is a classifier. Give --from a forecaster.")
    own = task.contract
    if (horizon, context or own.context) != (own.horizon, own.context):
        raise InputError(
            f"{start.name} forecasts {own.horizon} steps from {own.context}, and training on keeps "
            f"that. Give --horizon {own.horizon}, and leave out --context."
        )
    if settings["model"] or settings["encoder"]:
        raise InputError("--from keeps the model's design. Remove [model] and [encoder].")
    return task


def continued_contract(old: ForecasterContract, new: ForecasterContract) -> ForecasterContract:
    """The weights keep their meaning, so the inputs stay. What only describes the data is new."""
    changes = {"season": old.season or new.season, "frequency": new.frequency}
    if old.columns:
        changes |= {"columns": new.columns, "mean": new.mean, "std": new.std}  # type: ignore[dict-item]
    return override(old, changes)
