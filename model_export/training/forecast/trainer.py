"""Trains a forecaster on a table, from scratch or from one of our bundles, and validates it."""

import math
from copy import deepcopy
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import cast

import torch

from seqserve.core.console import progress
from seqserve.core.errors import BundleError, InputError
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.baselines import DESCRIPTIONS
from seqserve.forecaster.dataset import Cuts
from seqserve.forecaster.spec import Training
from seqserve.forecaster.task import ForecastTask
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.io.options import Reading, Source
from seqserve.kinds import open_task
from seqserve.model import load
from seqserve.runtime.bundle import Bundle, holds_bundle
from seqserve.task import Scores

from ...export.bundle import load_network
from ...export.sections import Validation
from ...export.verify import TorchModel
from ...models.forecaster import ALL, Forecaster
from ..loop import TrainingLog, fit
from ..settings import Settings, override, refuse_design_changes
from ..trainer import Trained
from .calibration import calibrate, carry_over_widths, match_totals
from .config import (
    ModelSettings,
    choose_training,
    describe_data,
    design_network,
    drop_season,
    update_ranges,
    use_log_scale,
)
from .data import ForecastData, PanelTrainer
from .objective import SHARES, FileObjective
from .steps import (
    StepSample,
    choose_network_weight,
    choose_step_share,
    fit_fixed_weights,
    fit_step_network,
    lean_to_classical,
)

ZERO_SHOT = "zero-shot"
# A forecast costs it thousands of ours, in proportion to the values that it reads.
ZERO_SHOT_FORECASTS, ZERO_SHOT_VALUES, ZERO_SHOT_CONTEXT = 400, 200_000, 2048


def validate(
    data: ForecastData, backtest: Backtest, model: TorchModel, models: Path, *, refit: bool
) -> Validation:
    """Scores the model on the validation part, beside the baselines and `zero-shot`.

    `models` is the folder that may hold `zero-shot`.
    """
    scores = backtest.score(model)
    rivals = score_beside_zero_shot(data, model, models / ZERO_SHOT)
    scores["notes"] += write_verdicts(scores, rivals, sparse=model.task.contract.sparse)
    own = {each.name: getattr(backtest, each.name) for each in fields(backtest)}
    return Validation(**own, model=model, scores=scores, refit=refit)


def score_beside_zero_shot(
    data: ForecastData, model: TorchModel, folder: Path
) -> tuple[Scores, Scores] | None:
    """Scores the trained model and `zero-shot` on the same windows, if `folder` holds that."""
    contract, panel = model.task.contract, data.panel
    steps = min(int(panel.lengths.max()), ZERO_SHOT_CONTEXT)
    affordable = ZERO_SHOT_VALUES // (steps * (1 + len(panel.past) + len(panel.future)))
    count = min(ZERO_SHOT_FORECASTS, max(affordable, 20))
    ours = data.backtest(contract.context, contract.season or 1, count)
    if not ours or not holds_bundle(folder):
        return None
    try:
        rival = load(folder, device="cpu")
        if not isinstance(rival.task, ForecastTask) or rival.task.spec.columns:
            return None
        theirs = replace(ours, context=rival.task.spec.context)
        return ours.score(model), theirs.score(rival)
    except (BundleError, InputError):
        return None


def write_verdicts(
    scores: Scores, rivals: tuple[Scores, Scores] | None, *, sparse: bool
) -> list[str]:
    """Says whether the model is worth serving.

    The median of mostly-zero series is 0, so there the mean and the quantiles are judged.
    """
    own, key = (scores["mean_mse"], "mse") if sparse else (scores["mase"], "mase")
    if own is None:
        return []
    name, best = min(scores["baselines"].items(), key=lambda each: each[1][key])
    figures = f"{key.upper()} {own:.4g} against {best[key]:.4g}"
    if own >= best[key]:
        return [
            f"This model is not worth serving: it is no better than {DESCRIPTIONS[name]} "
            f"({figures}). Give it more history, more series or covariates, or use {ZERO_SHOT}."
        ]
    found = f"It beats the best baseline, {DESCRIPTIONS[name]}: {figures}."
    key = "wql" if sparse else "mase"
    if not rivals or rivals[0][key] is None:
        return [found, f"To compare it with {ZERO_SHOT} too, keep that in the same models folder."]
    ours, theirs = rivals
    figures = f"{key.upper()} {ours[key]:.4g} against {theirs[key]:.4g}"
    figures += f" on {ours['windows']:,} forecast(s)"
    if ours[key] < theirs[key]:
        return [found, f"It beats {ZERO_SHOT}: {figures}."]
    return [
        found,
        f"It is no better than {ZERO_SHOT} ({figures}), so it is not worth serving, except for "
        "its speed.",
    ]


CONTINUED_RATE = 0.25  # of the usual learning rate
REFIT_EPOCHS, REFIT_RATE = 1 / 3, 0.5  # of those before it
CLEARLY_LOWER = 0.98  # of the plain form's validation error, for another form to be taken


class ForecastTrainer(PanelTrainer):
    network: Forecaster
    objective: FileObjective
    step_share: float | None = None  # of the step network's correction, once validation has chosen

    def __init__(
        self,
        table: Source,
        reading: Reading,
        asked: Training,
        settings: Settings,
        base: Bundle | None = None,
    ) -> None:
        earlier = open_continued_task(base, asked, settings) if base else None
        self.model = model = override(ModelSettings(), settings["model"])
        spec = earlier.spec if earlier else None
        covariates = bool(spec.columns) if spec else model.covariates
        self.data = data = ForecastData(table, reading, asked, spec, covariates=covariates)
        values = data.training_values()
        contract = describe_data(data, model)
        config = choose_training(values, earlier.contract if earlier else contract)
        defaults = {"learning_rate": CONTINUED_RATE * config.learning_rate} if base else {}
        self.config = override(config, defaults | settings["training"])
        torch.manual_seed(self.config.seed)
        if base and earlier:
            contract = continue_contract(earlier.contract, contract)
            self.network = cast(Forecaster, load_network(base))
            self.source = {"name": base.name, "revision": base.version}
        else:
            self.network = Forecaster(design_network(contract, values, model, settings))
        self.objective = self.make_objective(contract, data.cuts)
        progress.print(
            f"Training on {len(data.training.values):,} steps, and validating on the "
            f"{data.validation_steps:,} after them. The model reads {contract.context:,} steps, "
            f"with a season of {contract.season}."
        )

    def make_objective(self, contract: ForecasterContract, cuts: Cuts) -> FileObjective:
        return FileObjective(contract, self.data.panel, cuts, self.config.batch_size)

    def train(self, out: Path) -> Trained:
        network, data = self.network, self.data
        holdout = data.backtest(self.objective.contract.context, self.objective.season)
        if not self.source:
            self.choose_form(holdout)
            self.fit_step_models(self.objective)
            self.objective.shares = SHARES
        objective = self.objective
        log = fit(network, objective, self.config, resume_in=out, keep_resume_file=True)
        share = log.best.get("correction", 1.0)
        validated = deepcopy(network)
        validated.head.readout.scale_correction(share)
        trust = (
            1.0
            if self.source or objective.contract.sparse
            else choose_network_weight(validated, objective)
        )
        lean_to_classical(validated, trust)
        if share * trust < 1:
            progress.print(f"Validation keeps {share * trust:.0%} of the network's correction.")
        windows, sparse = data.validation_steps / data.horizon, objective.contract.sparse
        calibration = calibrate(
            validated, objective, windows, long=bool(objective.contract.profile)
        )
        if sparse:
            calibration = match_totals(calibration, validated, objective, windows)
        found = {
            "calibration": calibration,
            "seen": data.describe_trained_rows(),
            "example": objective.contract.make_example(),
        }
        contract = override(objective.contract, found)
        facts, refit = data.facts(), self.model.refit and data.validation_steps > 0
        model = TorchModel(validated, TrainedTask(contract))
        if holdout:
            holdout = validate(data, holdout, model, out.parent, refit=refit)
            facts["validation"] = holdout.scores
        if refit:
            log.extend(self.refit(out))
            contract = update_ranges(contract, data.panel, data.cuts.validation)
        network.head.readout.scale_correction(share)
        lean_to_classical(network, trust)
        if refit and sparse:
            calibration = match_totals(calibration, network, objective, windows)
        elif refit:
            calibration = carry_over_widths(calibration, validated, network, objective)
        contract = override(contract, {"calibration": calibration})
        return Trained(TrainedTask(contract), holdout, log, facts, model)

    def fit_linear(self, objective: FileObjective) -> StepSample:
        sample = StepSample(self.network, objective, self.config.seed)
        fit_fixed_weights(self.network, sample, classical=objective.contract.classical)
        return sample

    def fit_step_models(self, objective: FileObjective) -> None:
        network, sample = self.network, self.fit_linear(objective)
        if network.steps:
            network.steps.scale_outputs(ALL, 0)
            fit_step_network(network, sample, self.config)
            self.step_share = self.step_share or choose_step_share(network, objective)
            network.steps.scale_correction(self.step_share)

    def choose_form(self, holdout: Backtest | None) -> None:
        """Takes the log scale, or drops the season, where the linear model then does better."""
        contract, values = self.objective.contract, self.data.training.values
        logged = use_log_scale(contract, values)
        if logged and self.model.scale == "log":
            contract = logged
        if holdout:
            error = cache(partial(self.linear_error, holdout))

            def choose_better(
                plain: ForecasterContract, other: ForecasterContract | None
            ) -> ForecasterContract:
                return other if other and error(other) < CLEARLY_LOWER * error(plain) else plain

            if self.model.scale == "auto" and not contract.sparse and not (values < 0).any():
                contract = choose_better(contract, logged)
            if not self.data.asked.season:
                contract = choose_better(contract, drop_season(contract))
        if contract.log_unit:
            progress.print("The model works on a log scale, so its effects are factors.")
        if not contract.seasonal:
            progress.print("The covariates explain more without the season, so it is not used.")
        if contract != self.objective.contract:
            self.objective = self.make_objective(contract, self.data.cuts)

    def linear_error(self, holdout: Backtest, contract: ForecasterContract) -> float:
        self.fit_linear(self.make_objective(contract, self.data.cuts))
        return holdout.score(TorchModel(self.network, TrainedTask(contract)))["mase"] or 0.0

    def refit(self, out: Path) -> TrainingLog:
        """Goes on with the validation part too, since the newest rows matter most."""
        progress.print("Refitting on the validation part too")
        cuts, config = self.data.cuts, self.config
        objective = self.make_objective(
            self.objective.contract, replace(cuts, train=cuts.validation)
        )
        if not self.source:
            self.fit_step_models(objective)
        changes = {
            "epochs": math.ceil(REFIT_EPOCHS * config.epochs),
            "learning_rate": REFIT_RATE * config.learning_rate,
        }
        return fit(self.network, objective, override(config, changes), resume_in=out)


def open_continued_task(base: Bundle, asked: Training, settings: Settings) -> TrainedTask:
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


def continue_contract(old: ForecasterContract, new: ForecasterContract) -> ForecasterContract:
    """Keeps the old inputs, which the weights rely on, and takes the new data's description."""
    changes: dict[str, object] = {"season": old.season or new.season, "frequency": new.frequency}
    if old.columns:
        columns = new.columns and override(new.columns, {"static": old.columns.static})
        changes |= {"columns": columns, "mean": new.mean, "std": new.std}
    return override(old, changes)
