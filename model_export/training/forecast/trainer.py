"""Trains a forecaster on a table, from scratch or from one of our bundles."""

from pathlib import Path
from typing import cast

import torch

from seqserve.data.console import progress
from seqserve.data.errors import InputError
from seqserve.routes.forecast.trained.contract import ForecasterContract
from seqserve.routes.forecast.trained.options import Training
from seqserve.routes.forecast.trained.task import TrainedTask
from seqserve.routes.task import open_task
from seqserve.runtime.bundle import Bundle
from seqserve.tables.options import Reading, Source

from ...export.bundle import load_network
from ...models.forecaster import Forecaster
from ..checks import Finding
from ..loop import fit
from ..settings import Settings, override, refuse_design_changes
from ..trainer import TestFile, Trained, Trainer
from .calibration import calibrate
from .checks import check_data
from .config import ModelSettings, describe_data, example_item, network_config, training_config
from .data import ForecastData
from .linear import fit_fixed_weights
from .objective import FileObjective

SHARES = tuple(tenths / 10 for tenths in range(1, 11))  # of the network's correction
CONTINUED_RATE = 0.25  # of the usual learning rate


class ForecastTrainer(Trainer):
    network: Forecaster
    objective: FileObjective

    def __init__(
        self,
        table: Source,
        reading: Reading,
        asked: Training,
        settings: Settings,
        base: Bundle | None = None,
    ) -> None:
        earlier = continued_task(base, asked, settings) if base else None
        model = override(ModelSettings(), settings["model"])
        spec = earlier.spec if earlier else None
        covariates = bool(spec.columns) if spec else model.covariates
        self.data = data = ForecastData(table, reading, asked, spec, covariates=covariates)
        values = data.training_values()
        config = training_config(values)
        defaults = {"learning_rate": CONTINUED_RATE * config.learning_rate} if base else {}
        self.config = override(config, defaults | settings["training"])
        contract = describe_data(data, model)
        torch.manual_seed(self.config.seed)
        if base and earlier:
            contract = continued_contract(earlier.contract, contract)
            self.network = cast(Forecaster, load_network(base))
            self.source = {"name": base.name, "revision": base.version}
        else:
            self.network = Forecaster(network_config(contract, values, model, settings))
        self.objective = FileObjective(contract, data.panel, data.cuts, self.config.batch_size)
        progress.print(
            f"Training on {len(data.training.values):,} steps, and validating on the "
            f"{data.validation_steps:,} after them. The model reads {contract.context:,} steps, "
            f"with a season of {contract.season}."
        )

    def train(self, out: Path) -> Trained:
        network, objective, data = self.network, self.objective, self.data
        if not self.source:
            fit_fixed_weights(network, objective, self.config.seed)
            objective.shares = SHARES
        log = fit(network, objective, self.config, resume_in=out)
        share = log.best.get("correction", 1.0)
        network.head.readout.scale_correction(share)
        if share < 1:
            progress.print(f"Validation keeps {share:.0%} of the network's correction.")
        contract = objective.contract
        found = {
            "calibration": calibrate(network, objective, data.validation_steps / data.horizon),
            "seen": data.seen(),
            "example": example_item(contract),
        }
        holdout = data.backtest(contract.context, objective.season)
        return Trained(TrainedTask(override(contract, found)), holdout, log, data.facts())

    def check_data(self, test: TestFile | None) -> list[Finding]:
        return check_data(self.data)


def continued_task(base: Bundle, asked: Training, settings: Settings) -> TrainedTask:
    task = open_task(base)
    if not isinstance(task, TrainedTask):
        raise InputError(f"{base.name} is a classifier. Give --from a forecaster.")
    own = task.contract
    if (asked.horizon, asked.context or own.context) != (own.horizon, own.context):
        raise InputError(
            f"{base.name} forecasts {own.horizon} steps from {own.context}, and training on keeps "
            f"that. Give --horizon {own.horizon}, and leave out --context."
        )
    refuse_design_changes(settings)
    return task


def continued_contract(old: ForecasterContract, new: ForecasterContract) -> ForecasterContract:
    """The weights keep their meaning, so the inputs stay. What only describes the data is new."""
    changes: dict[str, object] = {"season": old.season or new.season, "frequency": new.frequency}
    if old.columns:
        changes |= {"columns": new.columns, "mean": new.mean, "std": new.std}
    return override(old, changes)
