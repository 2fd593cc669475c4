"""Fine-tunes Chronos-Bolt on a table of series."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqserve.data.arrays import Array
from seqserve.data.console import progress
from seqserve.data.errors import InputError
from seqserve.routes.forecast.chronos import ChronosTask
from seqserve.routes.forecast.chronos_inputs import ChronosContract, Tuning, fit_scaling, patch_rows
from seqserve.routes.forecast.seasons import usual_season
from seqserve.routes.forecast.split import Seen, fingerprint, training_cut
from seqserve.routes.task import Task
from seqserve.runtime.bundle import Bundle, holds_bundle, open_bundle
from seqserve.tables.histories import Dataset
from seqserve.tables.options import Reading

from ...export.bundle import export_bundle, load_network
from ...models.chronos import ChronosBolt
from ...models.network import Network
from ...pretrained.checkpoint import open_checkpoint
from ...pretrained.importing import read_pretrained
from ..checks import check_learning, print_findings
from ..forecast.checks import check_data
from ..forecast.windows import Part, Windows, validation_backtest
from ..loop import Batch, Objective, TrainingConfig, fit, to_device
from ..settings import Settings, override

TRAINING = TrainingConfig(epochs=6, batch_size=16, learning_rate=3e-5, patience=2)
CONTEXT = 512  # a quarter of the work of the 2,048 steps that the checkpoints can read
EPOCH_BATCHES = 50  # a larger file is sampled
VALIDATION_WINDOWS = 256
LARGEST_TARGET = 20.0  # in the history's standard deviations; after a flat one, any jump is huge


class BoltObjective(Objective):
    def __init__(self, contract: ChronosContract, windows: Windows, batch_size: int) -> None:
        self.contract, self.windows, self.batch_size = contract, windows, batch_size
        self.steps_per_epoch = min(
            EPOCH_BATCHES, math.ceil(self.count(windows.training) / batch_size)
        )
        count = self.count(windows.validation)
        chosen = np.random.default_rng(0).choice(count, min(count, VALIDATION_WINDOWS), False)
        self.validation = [
            self.batch(windows.validation, chosen[start : start + batch_size])
            for start in range(0, len(chosen), batch_size)
        ]

    def count(self, part: Part) -> int:
        return len(part.origins) * len(self.windows.values)

    def batch(self, part: Part, chosen: Array) -> Batch:
        origins, channels = np.divmod(chosen, len(self.windows.values))
        places = self.windows.places(part, part.origins[origins])
        history, actual = np.hsplit(
            self.windows.values[channels[:, None], places], [self.windows.context]
        )
        history = history[:, np.isnan(history).all(0).argmin() :]  # short series cost less
        scaling = fit_scaling(history, self.contract.arcsinh)
        target = scaling.apply(actual).clip(-LARGEST_TARGET, LARGEST_TARGET)
        arrays = patch_rows(self.contract, scaling.apply(history)).inputs
        arrays["target"] = np.nan_to_num(target).astype(np.float32)
        arrays["counted"] = ~np.isnan(target)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        part = self.windows.training
        for _ in range(self.steps_per_epoch):
            yield self.batch(part, rng.integers(self.count(part), size=self.batch_size))

    def loss(self, network: Network, batch: Batch) -> Tensor:
        """The pinball loss, as in pretraining."""
        target, counted = batch["target"][:, None], batch["counted"][:, None]
        levels = target.new_tensor(self.contract.quantiles)[:, None]
        quantiles = network(batch)["quantiles"].float().reshape(len(target), len(levels), -1)
        errors = target - quantiles[..., : target.shape[2]]
        losses: Tensor = torch.maximum(levels * errors, (levels - 1) * errors) * counted
        return losses.mean(1).sum() / counted.sum().clamp(min=1)

    @torch.no_grad()
    def validate(self, network: Network) -> dict[str, float] | None:
        if not self.validation:
            return None
        losses = [self.loss(network, to_device(each, network)).item() for each in self.validation]
        weights = [len(each["target"]) for each in self.validation]
        return {"loss": float(np.average(losses, weights=weights))}


def open_bolt(base: str) -> tuple[ChronosBolt, ChronosContract, dict[str, Any] | None]:
    """The network, its contract, and the checkpoint that it comes from."""
    task: Task
    if holds_bundle(Path(base)):
        bundle = open_bundle(base)
        network, task, source = load_network(bundle), bundle.task(), bundle.manifest.source
    else:
        checkpoint = open_checkpoint(base)
        (network, task), source = read_pretrained(checkpoint), checkpoint.source()
    if not isinstance(network, ChronosBolt):
        raise InputError(
            f"{base} is a {network.kind}. --from takes Chronos-Bolt, or a forecaster that "
            "`seqserve train` made."
        )
    return network, task.contract, source


def fine_tune_forecaster(
    base: str,
    dataset: Dataset,
    out: Path,
    *,
    reading: Reading,
    context: int | None,
    settings: Settings,
    training_overrides: Mapping[str, Any],
    check: bool,
) -> Bundle | None:
    if settings["model"] or settings["encoder"]:
        raise InputError("--from keeps the model's design. Remove [model] and [encoder].")
    config = override(override(TRAINING, settings["training"]), training_overrides)
    network, contract, source = open_bolt(base)
    if context and context > contract.context:
        raise InputError(f"{base} reads {contract.context:,} steps at most. Lower --context.")
    if dataset.columns.past or dataset.columns.future:
        progress.print("Chronos-Bolt reads no covariates, so they are left out.")
    dataset = dataset.without_covariates()
    histories, horizon = dataset.histories, reading.horizon or contract.horizon
    cuts = [training_cut(each, reading.split, horizon) for each in histories]
    parts = [each.window(0, cut.train, 0) for each, cut in zip(histories, cuts, strict=True)]
    season = reading.season or usual_season(parts)
    seen = Seen(fingerprint=fingerprint(parts[0]), steps=cuts[0].validation, split=reading.split)
    tuning = Tuning(
        horizon=horizon,
        columns=dataset.columns,
        frequency=dataset.frequency,
        season=season,
        seen=seen,
    )
    context = context or min(CONTEXT, contract.context)
    contract = override(contract, {"context": context, "tuning": tuning})
    windows = Windows(histories, cuts, context, min(horizon, contract.horizon), season)
    objective = BoltObjective(contract, windows, config.batch_size)
    if check:
        print_findings([*check_data(dataset, cuts), *check_learning(network, objective, config)])
        return None

    before = objective.validate(network)
    history = fit(network, objective, config, checkpoint=out)
    if before:
        after = history.epochs[history.best_epoch - 1]["loss"]
        progress.print(f"The validation loss went from {before['loss']:.4f} to {after:.4f}.")
        if after >= before["loss"]:
            progress.print("Fine-tuning did not help, so the starting weights are kept.")
            network = open_bolt(base)[0]
    holdout = validation_backtest(histories, cuts, context, horizon, season)
    record = history.describe(config) | {"series": len(histories)}
    task = ChronosTask(contract)
    return export_bundle(network, task, out, holdout=holdout, training=record, source=source)
