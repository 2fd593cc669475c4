"""Trains a forecaster on a table: from scratch, from one of our bundles, or from Chronos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from seqserve.data.console import progress
from seqserve.data.errors import InputError
from seqserve.routes.forecast.base import check_horizon, check_magnitudes
from seqserve.routes.forecast.contract import ForecasterContract
from seqserve.routes.forecast.files import up_to_origin
from seqserve.routes.forecast.history import History
from seqserve.routes.forecast.split import Cut, Seen, fingerprint, training_cut
from seqserve.routes.forecast.trained import TrainedTask
from seqserve.runtime.bundle import Bundle, holds_bundle, open_bundle
from seqserve.tables.histories import Dataset, read_dataset
from seqserve.tables.options import Reading

from ...export.bundle import export_bundle, load_network
from ...models.forecaster import Forecaster
from ..checks import Finding, check_learning, print_findings
from ..loop import fit
from ..settings import Settings, override, read_settings
from .calibration import calibrate
from .checks import check_data
from .config import ModelSettings, describe_data, example_item, network_config, training_config
from .linear import fit_fixed_weights
from .objective import FileObjective
from .windows import validation_backtest

SHARES = tuple(tenths / 10 for tenths in range(1, 11))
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
    start = open_bundle(Path(base)) if base and holds_bundle(Path(base)) else None
    if base and (start is None or start.manifest.kind == "chronos"):
        from ..chronos.trainer import fine_tune_forecaster

        dataset = read_training_data(file, reading)
        return fine_tune_forecaster(
            base,
            dataset,
            out,
            reading=reading,
            context=context,
            settings=settings,
            training_overrides=overrides,
            check=check,
        )

    run = ForecastRun(file, reading, settings, overrides, context, start)
    if check:
        print_findings(run.check())
        return None
    return run.train(out)


class ForecastRun:
    """The data, the network and the settings of one training run."""

    def __init__(
        self,
        file: Path,
        reading: Reading,
        settings: Settings,
        overrides: Mapping[str, Any],
        context: int | None,
        start: Bundle | None,
    ) -> None:
        self.file, self.reading, self.start = file, reading, start
        horizon = check_horizon(reading.horizon)
        earlier = continued_task(start, horizon, context, settings) if start else None
        model = override(ModelSettings(), settings["model"])
        self.dataset = read_training_data(file, reading, earlier, covariates=model.covariates)
        self.cuts = [training_cut(each, reading.split, horizon) for each in self.dataset.histories]
        pairs = zip(self.dataset.histories, self.cuts, strict=True)
        parts = [each.window(0, cut.train, 0) for each, cut in pairs]
        values = count_values(parts)
        config = training_config(values)
        defaults = {"learning_rate": CONTINUED_RATE * config.learning_rate} if start else {}
        self.config = override(override(config, defaults | settings["training"]), overrides)
        self.contract = describe_data(
            parts,
            self.dataset.columns,
            model,
            horizon=horizon,
            context=context,
            season=reading.season,
        )
        torch.manual_seed(self.config.seed)
        if start and earlier:
            self.contract = continued_contract(earlier.contract, self.contract)
            self.network = cast(Forecaster, load_network(start))
        else:
            self.network = Forecaster(network_config(self.contract, values, model, settings))
        self.objective = FileObjective(
            self.contract, self.dataset.histories, self.cuts, self.config.batch_size
        )
        progress.print(describe_run(self.contract, self.cuts))

    def check(self) -> list[Finding]:
        findings = check_data(self.dataset, self.cuts)
        return findings + check_learning(self.network, self.objective, self.config)

    def train(self, out: Path) -> Bundle:
        network, objective, start = self.network, self.objective, self.start
        if not start:
            fit_fixed_weights(network, objective, self.config.seed)
            objective.shares = SHARES
        history = fit(network, objective, self.config, checkpoint=out)
        share = history.epochs[history.best_epoch - 1].get("correction", 1.0)
        network.head.readout.scale_correction(share)
        if share < 1:
            progress.print(f"Validation keeps {share:.0%} of the network's correction.")
        histories, contract = self.dataset.histories, self.contract
        sizes = contract.context, contract.horizon, objective.season
        holdout = validation_backtest(histories, self.cuts, *sizes)
        return export_bundle(
            network,
            self.calibrated_task(),
            out,
            holdout=holdout and replace(holdout, scaled=self.reading.scaled),
            training=history.describe(self.config)
            | {"file": self.file.name, "series": len(histories)},
            source={"name": start.name, "revision": start.version} if start else None,
        )

    def calibrated_task(self) -> TrainedTask:
        histories, cuts = self.dataset.histories, self.cuts
        held = sum(cut.validation - cut.train for cut in cuts) / self.contract.horizon
        start = fingerprint(histories[0])
        found = {
            "calibration": calibrate(self.network, self.objective, held),
            "seen": Seen(fingerprint=start, steps=cuts[0].validation, split=self.reading.split),
            "example": example_item(self.contract),
        }
        return TrainedTask(override(self.contract, found))


def read_training_data(
    file: Path, reading: Reading, earlier: TrainedTask | None = None, *, covariates: bool = True
) -> Dataset:
    outline = earlier.outline if earlier else None
    dataset = read_dataset(
        file, reading, *((outline.columns, outline.frequency) if outline else ())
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
    changes: dict[str, object] = {"season": old.season or new.season, "frequency": new.frequency}
    if old.columns:
        changes |= {"columns": new.columns, "mean": new.mean, "std": new.std}
    return override(old, changes)
