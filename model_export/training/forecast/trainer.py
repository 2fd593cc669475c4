"""Trains a forecaster on a table, from scratch or from one of our bundles."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import cast

import torch

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.learned import digest_steps
from seqserve.evaluate.scoring import score_model
from seqserve.forecaster.spec import Training
from seqserve.forecaster.split import Cuts
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.io.options import Reading, Source
from seqserve.kinds import open_task
from seqserve.runtime.bundle import Bundle

from ...export.bundle import load_network
from ...models.forecast.forecaster import Forecaster
from ..checks import Finding
from ..loop import TrainingLog, fit
from ..settings import Settings, override, refuse_design_changes
from ..trainer import TestFile, Trained, Trainer
from .batches import FileObjective
from .calibration import adding_up, calibrate, carried_over
from .checks import check_data
from .config import (
    ModelSettings,
    describe_data,
    network_config,
    training_config,
    with_ranges,
)
from .data import ForecastData
from .forms import on_log_scale, without_season
from .linear import fit_fixed_weights, lean_to_classical, trust_in
from .validation import TorchModel, validate

SHARES = tuple(tenths / 10 for tenths in range(1, 11))  # of the network's correction
CONTINUED_RATE = 0.25  # of the usual learning rate
REFIT_EPOCHS, REFIT_RATE = 1 / 3, 0.5  # of those before it
CLEARLY_LOWER = 0.98  # of the plain form's validation error, for another form to be taken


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
        self.model = model = override(ModelSettings(), settings["model"])
        spec = earlier.spec if earlier else None
        covariates = bool(spec.columns) if spec else model.covariates
        self.data = data = ForecastData(table, reading, asked, spec, covariates=covariates)
        values = data.training_values()
        contract = describe_data(data, model)
        config = training_config(values, (earlier.contract if earlier else contract).context)
        defaults = {"learning_rate": CONTINUED_RATE * config.learning_rate} if base else {}
        self.config = override(config, defaults | settings["training"])
        torch.manual_seed(self.config.seed)
        if base and earlier:
            contract = continued_contract(earlier.contract, contract)
            self.network = cast(Forecaster, load_network(base))
            self.source = {"name": base.name, "revision": base.version}
        else:
            self.network = Forecaster(network_config(contract, values, model, settings))
        self.objective = self.objective_for(contract, data.cuts)
        progress.print(
            f"Training on {len(data.training.values):,} steps, and validating on the "
            f"{data.validation_steps:,} after them. The model reads {contract.context:,} steps, "
            f"with a season of {contract.season}."
        )

    def objective_for(self, contract: ForecasterContract, cuts: Cuts) -> FileObjective:
        return FileObjective(contract, self.data.panel, cuts, self.config.batch_size)

    def train(self, out: Path) -> Trained:
        network, data = self.network, self.data
        holdout = data.backtest(self.objective.contract.context, self.objective.season)
        if not self.source:
            self.choose_form(holdout)
            self.fit_linear(self.objective)
            self.objective.shares = SHARES
        objective = self.objective
        log = fit(network, objective, self.config, resume_in=out, keep_resume_file=True)
        share = log.best.get("correction", 1.0)
        validated = deepcopy(network)
        validated.head.readout.scale_correction(share)
        trust = 1.0 if self.source or objective.contract.sparse else trust_in(validated, objective)
        lean_to_classical(validated, trust)
        if share * trust < 1:
            progress.print(f"Validation keeps {share * trust:.0%} of the network's correction.")
        windows, sparse = data.validation_steps / data.horizon, objective.contract.sparse
        calibration = calibrate(validated, objective, windows)
        if sparse:
            calibration = adding_up(calibration, validated, objective, windows)
        found = {
            "calibration": calibration,
            "seen": data.seen(),
            "example": objective.contract.make_example(),
        }
        contract = override(objective.contract, found)
        facts, refit = data.facts(), self.model.refit and data.validation_steps > 0
        model = TorchModel(validated, contract)
        if holdout:
            holdout = validate(data, holdout, model, out.parent, refit=refit)
            facts["validation"] = holdout.scores
        if refit:
            log.extend(self.refit(out))
            contract = with_ranges(contract, data.panel, data.cuts.validation)
        network.head.readout.scale_correction(share)
        lean_to_classical(network, trust)
        if refit and sparse:
            calibration = adding_up(calibration, network, objective, windows)
        elif refit:
            calibration = carried_over(calibration, validated, network, objective)
        contract = override(contract, {"calibration": calibration})
        return Trained(TrainedTask(contract), holdout, log, facts, model)

    def fit_linear(self, objective: FileObjective) -> None:
        classical = objective.contract.classical
        fit_fixed_weights(self.network, objective, self.config.seed, classical=classical)

    def choose_form(self, holdout: Backtest | None) -> None:
        """Takes the log scale, or drops the season, where the linear model then does better."""
        contract, values = self.objective.contract, self.data.training.values
        logged = on_log_scale(contract, values)
        if logged and self.model.scale == "log":
            contract = logged
        if holdout:
            error = cache(partial(self.linear_error, holdout))

            def better(
                plain: ForecasterContract, other: ForecasterContract | None
            ) -> ForecasterContract:
                return other if other and error(other) < CLEARLY_LOWER * error(plain) else plain

            if self.model.scale == "auto" and not contract.sparse and not (values < 0).any():
                contract = better(contract, logged)
            if not self.data.asked.season:
                contract = better(contract, without_season(contract))
        if contract.log_unit:
            progress.print("The model works on a log scale, so its effects are factors.")
        if not contract.seasonal:
            progress.print("The covariates explain more without the season, so it is not used.")
        if contract != self.objective.contract:
            self.objective = self.objective_for(contract, self.data.cuts)

    def linear_error(self, holdout: Backtest, contract: ForecasterContract) -> float:
        self.fit_linear(self.objective_for(contract, self.data.cuts))
        return score_model(TorchModel(self.network, contract), holdout)["mase"] or 0.0

    def refit(self, out: Path) -> TrainingLog:
        """Goes on with the validation part too, since the newest rows matter most."""
        progress.print("Refitting on the validation part too")
        cuts, config = self.data.cuts, self.config
        objective = self.objective_for(
            self.objective.contract, replace(cuts, train=cuts.validation)
        )
        if not self.source:
            self.fit_linear(objective)
        changes = {
            "epochs": math.ceil(REFIT_EPOCHS * config.epochs),
            "learning_rate": REFIT_RATE * config.learning_rate,
        }
        return fit(self.network, objective, override(config, changes), resume_in=out)

    def digest_learned(self) -> Array:
        panel = self.data.panel
        return digest_steps(panel.between(panel.starts, self.data.cuts.validation))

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
        columns = new.columns and override(new.columns, {"static": old.columns.static})
        changes |= {"columns": columns, "mean": new.mean, "std": new.std}
    return override(old, changes)
