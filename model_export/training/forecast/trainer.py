"""Trains a forecaster: a linear model, a step network, and a Transformer that corrects both."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from seqserve.core.console import progress
from seqserve.core.errors import BundleError, InputError
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.baselines import DESCRIPTIONS
from seqserve.evaluate.summary import find_best_baseline
from seqserve.forecaster.dataset import Cuts
from seqserve.forecaster.spec import Training
from seqserve.forecaster.task import ForecastTask
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.kinds import open_task
from seqserve.model import load
from seqserve.runtime.bundle import Bundle, holds_bundle
from seqserve.task import Scores

from ...export.bundle import load_network
from ...export.verify import TorchModel
from ...graph.guides import CLASSICAL_GUIDES, GUIDES
from ...models.forecaster import ALL, FIRST_DISTANCE, Forecaster, make_curves
from ..job import Job, Settings, override, refuse_design_changes
from ..loop import Batch, Objective, TrainingLog, as_batch, fit
from ..trainer import Trained
from .calibration import calibrate, carry_over_widths, match_totals
from .data import ForecastData, PanelTrainer
from .defaults import (
    ModelSettings,
    choose_training,
    design_network,
    make_contract,
    update_ranges,
    use_log_scale,
)
from .objective import SHARES, FileObjective, ForecastObjective, compute_losses, forecast_batches

WINDOWS = 10_000
DESIGN_CELLS = 12_000_000  # bounds time and memory
ROUNDS = 6
RIDGE = 10.0  # in training values
SMALLEST_ERROR = 0.1  # below it the loss is quadratic
CLASSICAL = [len(GUIDES) + CLASSICAL_GUIDES.index(name) for name in ("theta", "damped")]
CLEAR_GAIN = 0.04  # over the classical forecasts; a model that gains this much keeps half
LEAST_TRUST = 0.3
STEP_BATCH = 1024
STEP_TRAINING = {"learning_rate": 6e-3, "schedule": "linear", "accumulation": 1}
CONTINUED_RATE = 0.25  # of the usual learning rate
REFIT_EPOCHS, REFIT_RATE = 1 / 3, 0.5  # of those before it
CLEARLY_LOWER = 0.98  # of the plain form's validation error, for another form to be taken

ZERO_SHOT = "zero-shot"
# A forecast costs it thousands of ours, in proportion to the values that it reads.
ZERO_SHOT_FORECASTS, ZERO_SHOT_VALUES, ZERO_SHOT_CONTEXT = 400, 200_000, 2048


class StepSample(Objective[Forecaster]):
    """Single steps of the training windows, drawn once, and the step network's loss on them."""

    steps_per_epoch = 125

    def __init__(self, network: Forecaster, objective: ForecastObjective, seed: int) -> None:
        self.curves = make_curves(network.config.horizon).numpy()
        self.terms = self.curves.shape[1] * network.config.future_features  # of the linear model
        rng, parts = np.random.default_rng(seed), []
        batches = min(WINDOWS, 8 * objective.values) // objective.batch_rows + 1
        for _ in range(batches):
            batch = objective.draw(rng)
            counted = rng.permutation(np.argwhere(batch["weight"]))
            rows, steps = counted[: DESIGN_CELLS // self.terms // batches + 1].T
            names = batch.keys() & {"future", "target", "weight", "floor"}
            own = {name: batch[name][rows, steps] for name in names}
            parts.append(own | {"widening": batch["widening"][rows, 0], "steps": steps})
        self.arrays = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        shape = self.steps_per_epoch, STEP_BATCH, 1
        for rows in rng.integers(len(self.arrays["steps"]), size=shape):
            yield as_batch({name: each.take(rows, 0) for name, each in self.arrays.items()})

    def loss(self, network: Forecaster, batch: Batch) -> Tensor:
        assert network.steps
        inputs = batch["future"], batch["steps"]
        linear = network.apply_linear_model(*inputs)[..., None]
        start = torch.nn.functional.pad(linear, (0, 2), value=FIRST_DISTANCE)
        return compute_losses(start + network.steps(*inputs), batch)[0]


def fit_fixed_weights(network: Forecaster, objective: ForecastObjective, seed: int) -> StepSample:
    """Fits the readout's fixed weights: a linear model that the networks then learn to correct.

    It minimizes the absolute error, by reweighted least squares. With classical guides, a small
    file stays near their mean, and else near seasonal naive.
    """
    sample = StepSample(network, objective, seed)
    future, steps, target, weight = (
        sample.arrays[name] for name in ("future", "steps", "target", "weight")
    )
    design = (sample.curves[steps, :, None] * future[:, None]).reshape(-1, sample.terms)
    ridge = np.eye(sample.terms) * (RIDGE * len(target) / objective.values + 1e-3)
    prior, found = np.zeros((2, sample.terms), np.float32)
    if objective.contract.classical:
        prior[CLASSICAL] = 1 / len(CLASSICAL)
    target = target - design @ prior
    for _ in range(ROUNDS):
        roots = np.sqrt(weight / np.abs(target - design @ found).clip(SMALLEST_ERROR))
        rows = design * roots[:, None]
        found = np.linalg.solve(rows.T @ rows + ridge, (roots * target) @ rows).astype(np.float32)
    weights = sample.curves @ (prior + found).reshape(sample.curves.shape[1], -1)
    network.head.readout.fixed.flatten(0, 1)[: len(weights)] = torch.from_numpy(weights)
    return sample


def choose_network_weight(network: Forecaster, objective: ForecastObjective) -> float:
    """Chooses how much of the way from the classical forecasts to the network's own to go.

    A small gain on validation is often a pattern of those years alone, and a mean of the two then
    does better later. A large gain is kept whole.
    """
    if not objective.validation:
        return 1.0
    forecast, held = forecast_batches(network, objective.validation), objective.held
    own = compute_losses(forecast, held)[1].item()
    forecast[..., 0] = torch.cat(
        [each["future"][..., CLASSICAL].mean(2) for each in objective.validation]
    )
    classical = compute_losses(forecast, held)[1].item()
    gain = max(0, 1 - own / classical) if classical else 0
    return max(LEAST_TRUST, gain**2 / (gain**2 + CLEAR_GAIN**2))


@torch.no_grad()
def lean_to_classical(network: Forecaster, trust: float) -> None:
    if trust == 1:  # the network may have no such guides
        return
    readout = network.head.readout
    readout.scale_correction(trust)
    if network.steps:
        network.steps.scale_correction(trust)
    readout.fixed *= trust
    readout.fixed[..., CLASSICAL] += (1 - trust) / len(CLASSICAL)


class ForecastTrainer(PanelTrainer):
    network: Forecaster
    objective: FileObjective
    step_share: float | None = None  # of the step network's correction, once validation has chosen

    def __init__(self, job: Job, asked: Training) -> None:
        self.job, parent, settings = job, job.parent, job.settings
        earlier = open_continued_task(parent, asked, settings) if parent else None
        self.model = model = override(ModelSettings(), settings["model"])
        spec = earlier.spec if earlier else None
        covariates = bool(spec.columns) if spec else model.covariates
        self.data = data = ForecastData(job, asked, spec, covariates=covariates)
        contract, values = make_contract(data, model), data.training_values
        if earlier:
            contract = continue_contract(earlier.contract, contract)
        config = choose_training(values, contract)
        rate = config.learning_rate * (CONTINUED_RATE if parent else 1)
        self.config = job.configure(config, learning_rate=rate)
        torch.manual_seed(self.config.seed)
        if parent:
            self.network = cast(Forecaster, load_network(parent))
            self.source = {"name": parent.name, "revision": parent.version}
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

    def train(self) -> Trained:
        network, data, is_new = self.network, self.data, not self.source
        holdout = data.backtest(self.objective.contract.context, self.objective.season)
        if is_new:
            self.choose_form(holdout)
            self.fit_step_models(self.objective)
            self.objective.shares = SHARES
        objective, contract = self.objective, self.objective.contract
        log = self.fit(objective)
        validated, share = deepcopy(network), log.best.get("correction", 1.0)
        validated.head.readout.scale_correction(share)
        trust = choose_network_weight(validated, objective) if is_new and not contract.sparse else 1
        lean_to_classical(validated, trust)
        if share * trust < 1:
            progress.print(f"Validation keeps {share * trust:.0%} of the network's correction.")
        windows = data.validation_steps / data.horizon
        calibration = calibrate(validated, objective, windows)
        found = {"seen": data.describe_trained_rows(), "example": contract.make_example()}
        contract = override(contract, found | {"calibration": calibration})
        facts: dict[str, object] = {"series": len(data.panel)}
        refit = self.model.refit and data.validation_steps > 0
        model = TorchModel(validated, TrainedTask(contract))
        if holdout:
            facts["validation"] = scores = holdout.score(model)
            rivals = score_beside_zero_shot(data, model, self.job.out)
            scores["notes"] += write_verdicts(scores, rivals, sparse=contract.sparse)
            holdout.validated, holdout.before_refit = scores, model if refit else None
        if refit:
            log.extend(self.refit())
            contract = update_ranges(contract, data.panel, data.cuts.validation)
        network.head.readout.scale_correction(share)
        lean_to_classical(network, trust)
        if refit and contract.sparse:
            calibration = match_totals(calibration, network, objective, windows)
        elif refit:
            calibration = carry_over_widths(calibration, validated, network, objective)
        task = TrainedTask(override(contract, {"calibration": calibration}))
        return self.conclude(task, log, facts, holdout, self.digest_learned())

    def fit_step_models(self, objective: FileObjective) -> None:
        """Fits the linear model, and then any step network, which it leaves frozen.

        An update of that costs a tenth of the Transformer's, and draws on many more windows.
        """
        network = self.network
        sample = fit_fixed_weights(network, objective, self.config.seed)
        if not network.steps:
            return
        network.steps.scale_outputs(ALL, 0)
        network.requires_grad_(False)
        network.steps.requires_grad_()
        fit(network, sample, override(self.config, STEP_TRAINING))
        network.requires_grad_()
        network.steps.requires_grad_(False)
        if self.step_share is None and objective.validation:
            linear = [network.apply_linear_model(each["future"]) for each in objective.validation]
            best = objective.score_shares(network, torch.cat(linear).detach(), SHARES)
            self.step_share = best["correction"]
        network.steps.scale_correction(self.step_share or 1.0)

    def choose_form(self, holdout: Backtest | None) -> None:
        """Takes the log scale, or drops the season, where the linear model then does better."""
        contract, values = self.objective.contract, self.data.training.values
        logged = use_log_scale(contract, values)
        if logged and self.model.scale == "log":
            contract = logged
        if holdout:
            error = cache(partial(self.measure_linear_error, holdout))

            def choose_better(
                plain: ForecasterContract, other: ForecasterContract | None
            ) -> ForecasterContract:
                return other if other and error(other) < CLEARLY_LOWER * error(plain) else plain

            if self.model.scale == "auto" and not contract.sparse and not (values < 0).any():
                contract = choose_better(contract, logged)
            # Where promotions drive a series, the last season shows little but the last promotions.
            if contract.future and contract.season != 1 and not self.data.asked.season:
                contract = choose_better(contract, override(contract, {"seasonal": False}))
        if contract.log_unit:
            progress.print("The model works on a log scale, so its effects are factors.")
        if not contract.seasonal:
            progress.print("The covariates explain more without the season, so it is not used.")
        if contract != self.objective.contract:
            self.objective = self.make_objective(contract, self.data.cuts)

    def measure_linear_error(self, holdout: Backtest, contract: ForecasterContract) -> float:
        objective = self.make_objective(contract, self.data.cuts)
        fit_fixed_weights(self.network, objective, self.config.seed)
        return holdout.score(TorchModel(self.network, TrainedTask(contract)))["mase"] or 0.0

    def refit(self) -> TrainingLog:
        """Goes on with the validation part too, since the newest rows matter most."""
        progress.print("Refitting on the validation part too")
        cuts, config = self.data.cuts, self.config
        objective = self.make_objective(
            self.objective.contract, replace(cuts, train=cuts.validation)
        )
        if not self.source:
            self.fit_step_models(objective)
        epochs, rate = math.ceil(REFIT_EPOCHS * config.epochs), REFIT_RATE * config.learning_rate
        return self.fit(objective, epochs=epochs, learning_rate=rate)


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


def score_beside_zero_shot(
    data: ForecastData, model: TorchModel, out: Path | None
) -> tuple[Scores, Scores] | None:
    """Scores the trained model and `zero-shot` on the same windows, if that lies beside `out`."""
    contract, panel = model.task.contract, data.panel
    steps = min(int(panel.lengths.max()), ZERO_SHOT_CONTEXT)
    affordable = ZERO_SHOT_VALUES // (steps * (1 + len(panel.past) + len(panel.future)))
    count = min(ZERO_SHOT_FORECASTS, max(affordable, 20))
    ours = data.backtest(contract.context, contract.season or 1, count)
    if not ours or not out or not holds_bundle(folder := out.parent / ZERO_SHOT):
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
    name, best = find_best_baseline(scores, key)
    figures = f"{key.upper()} {own:.4g} against {best:.4g}"
    if own >= best:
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
