"""Fine-tunes Chronos-Bolt or Chronos-2 on a table of series."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array, Floats
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.evaluate.backtest import Backtest, Spans
from seqserve.evaluate.metrics import mase
from seqserve.forecaster.chronos import ChronosContract, ChronosTask, Tuning
from seqserve.forecaster.spec import Training
from seqserve.kinds import open_task
from seqserve.task import Task

from ..export.bundle import load_network
from ..export.verify import TorchModel
from ..graph.chronos import ChronosFraming
from ..models.chronos import Chronos, ZeroShot
from ..pretrained import read_pretrained
from ..pretrained.checkpoint import open_checkpoint
from .forecast.data import ForecastData, PanelTrainer
from .job import Job, TrainingConfig, override, refuse_design_changes
from .loop import Batch, Objective, as_batch, in_groups, to_device
from .trainer import Trained

EPOCH_BATCHES = 50  # a larger file is sampled
VALIDATION_ROWS = 256
LARGEST_TARGET = 20.0  # in the history's standard deviations; after a flat one, any jump is huge
TRAINING = TrainingConfig(epochs=6, batch_size=16, learning_rate=3e-5, patience=2)
CONTEXT = 512  # a quarter of the work of the 2,048 steps that the checkpoints can read
COMPARED_ROWS = 128


def scale_target(
    actual: Floats, scaling: Floats, contract: ChronosContract
) -> tuple[Floats, Floats]:
    """Gives `actual` [rows, steps] in the network's units, and each row's unit [rows, 1]."""
    centre, scale = np.hsplit(scaling.reshape(-1, 2), 2)
    target = ((actual - centre) / scale).clip(-LARGEST_TARGET, LARGEST_TARGET)
    return np.arcsinh(target) if contract.arcsinh else target, scale


def compute_pinball(outputs: Batch, target: Tensor, contract: ChronosContract) -> Tensor:
    """Computes the loss of pretraining, for each value of `target` [rows, steps]."""
    levels = target.new_tensor(contract.quantiles)[:, None]
    patches = torch.unflatten(outputs["quantiles"].float(), 2, (len(levels), -1))
    errors = target[:, None] - patches.transpose(1, 2).flatten(2)[..., : target.shape[1]]
    return torch.maximum(levels * errors, (levels - 1) * errors).mean(1)


class ChronosObjective(Objective[Chronos]):
    """Chronos's batches and loss. A batch has about `batch_size` rows, one for each channel."""

    def __init__(
        self, task: ChronosTask, training: Backtest, validation: Backtest, batch_size: int
    ) -> None:
        if not len(training.windows):
            raise InputError(
                "The training part has too few values to learn from. Give a longer series, or "
                "use the pretrained model as it is."
            )
        self.task, self.training, self.batch_size = task, training, batch_size
        self.framing = ChronosFraming(task.contract)
        channels = task.count_channels(training.windows)
        self.batch_windows = max(1, batch_size // channels)
        batches = math.ceil(len(training.windows) / self.batch_windows)
        self.steps_per_epoch = min(EPOCH_BATCHES, batches)
        rng, count = np.random.default_rng(0), len(validation.windows)
        chosen = rng.choice(count, min(count, max(8, VALIDATION_ROWS // channels)), False)
        groups = in_groups(chosen, self.batch_windows)
        self.validation = [self.batch(validation, group, rng) for group in groups]

    def batch(self, part: Backtest, chosen: Array, rng: np.random.Generator) -> Batch:
        """Makes a batch from the inputs that the service would give the graph."""
        windows = part.windows.take(chosen)
        raw, actual = next(self.task.runs(windows, part.horizon)).inputs, part.actual(windows)
        covariates = self.task.count_channels(windows) - actual.shape[2]
        actual = np.pad(actual, ((0, 0), (0, 0), (0, covariates)), constant_values=np.nan)
        actual = actual.swapaxes(1, 2).reshape(-1, part.horizon)
        if self.task.bolt and len(actual) > self.batch_size:  # its channels stand alone
            rows = rng.choice(len(actual), self.batch_size, False)
            raw, actual = {name: each[rows] for name, each in raw.items()}, actual[rows]
        arrays, scaling = self.framing.frame(raw)
        target, _ = scale_target(actual, scaling, self.task.contract)
        arrays["target"] = np.nan_to_num(target).astype(np.float32)
        arrays["counted"] = ~np.isnan(target)
        return as_batch(arrays)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for _ in range(self.steps_per_epoch):
            chosen = rng.integers(len(self.training.windows), size=self.batch_windows)
            yield self.batch(self.training, chosen, rng)

    def loss(self, network: Chronos, batch: Batch) -> Tensor:
        losses = compute_pinball(network(batch), batch["target"], self.task.contract)
        return (losses * batch["counted"]).sum() / batch["counted"].sum().clamp(min=1)

    @torch.no_grad()
    def validate(self, network: Chronos) -> dict[str, float] | None:
        if not self.validation:
            return None
        losses = [self.loss(network, to_device(each, network)).item() for each in self.validation]
        weights = [len(each["target"]) for each in self.validation]
        return {"loss": float(np.average(losses, weights=weights))}


def open_chronos(job: Job) -> tuple[Chronos, ChronosContract, dict[str, Any] | None]:
    """Opens a bundle or a checkpoint. Gives its network, its contract and its origin."""
    task: Task
    if bundle := job.parent:
        network, task, source = load_network(bundle), open_task(bundle), bundle.manifest.source
    else:
        checkpoint = open_checkpoint(str(job.base))
        (network, task), source = read_pretrained(checkpoint), checkpoint.source()
    if isinstance(network, ZeroShot):  # only its Chronos-2 is tuned
        fields = task.contract.model_dump(include=set(ChronosContract.model_fields))
        return network.large, ChronosContract.model_validate(fields), source
    if not isinstance(network, Chronos):
        raise InputError(
            f"{job.base} is a {network.kind}. --from takes Chronos, or a forecaster that "
            "`seqserve train` made."
        )
    return network, task.contract, source


class ChronosTrainer(PanelTrainer):
    def __init__(self, job: Job, asked: Training) -> None:
        refuse_design_changes(job.settings)
        self.job, self.config = job, job.configure(TRAINING)
        self.network, contract, self.source = open_chronos(job)
        self.data = data = ForecastData(job, asked, None, covariates=contract.family != "bolt")
        if (asked.context or 0) > contract.context:
            raise InputError(
                f"{job.base} reads {contract.context:,} steps at most. Lower --context."
            )
        tuning = Tuning(
            horizon=data.horizon,
            columns=data.columns,
            frequency=data.panel.frequency,
            season=data.season,
            seen=data.describe_trained_rows(),
        )
        context = asked.context or min(CONTEXT, contract.context)
        changes = {"context": context, "tuning": tuning, "floored": not asked.allow_negative}
        self.contract = override(contract, changes)
        horizon = min(data.horizon, contract.horizon)
        panel, cuts = data.panel, data.cuts
        training, self.validation = (
            Backtest(panel, Spans(cuts.train, starts, stops), context, horizon, data.season, 1)
            for starts, stops in ((panel.starts + 1, cuts.train), (cuts.train, cuts.validation))
        )
        task = ChronosTask(self.contract)
        self.objective = ChronosObjective(task, training, self.validation, self.config.batch_size)

    def train(self) -> Trained:
        before = self.objective.validate(self.network)
        log = self.fit(self.objective)
        if before:
            after = log.best["loss"]
            progress.print(f"The validation loss went from {before['loss']:.4f} to {after:.4f}.")
            if after >= before["loss"]:
                progress.print("Fine-tuning did not help, so the starting weights are kept.")
                self.network = open_chronos(self.job)[0]
            self.contract = override(self.contract, {"blend": self.blending_helps()})
        holdout = self.data.backtest(self.contract.context, self.data.season)
        task, facts = ChronosTask(self.contract), {"series": len(self.data.panel)}
        return self.conclude(task, log, facts, holdout, self.digest_learned())

    def blending_helps(self) -> bool:
        """Whether the classical forecasts still lower the validation error of the tuned network."""
        errors = []
        for blend in (True, False):
            task = ChronosTask(override(self.contract, {"blend": blend}))
            model = TorchModel(self.network.cpu(), task)
            count = max(8, COMPARED_ROWS // task.count_channels(self.validation.windows))
            rows = self.validation.forecast(model, self.validation.spread(count))
            errors.append(np.nansum(mase(rows)[0]))
        helps = bool(errors[0] < errors[1])
        how = "blended with classical forecasts" if helps else "alone"
        progress.print(f"On validation the network does best {how}, and will answer so.")
        return helps
