"""Trains a series classifier: the encoder, then the filter bank, then their calibration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax

from seqserve.data.arrays import Array
from seqserve.data.console import progress
from seqserve.routes.classify.holdout import LabelledHoldout
from seqserve.routes.classify.scores import Outcome
from seqserve.routes.classify.series import SeriesTask
from seqserve.runtime.bundle import Bundle
from seqserve.tables.labelled import read_for_model
from seqserve.tables.options import Reading

from ...export.bundle import export_bundle
from ..checks import Finding, check_learning
from ..loop import fit
from ..resume import clear_checkpoints
from ..settings import Settings, override
from .blend import BankFit, bank_is_idle, fit_weights
from .checks import check_data
from .config import SeriesTraining, training_config
from .data import SeriesData, read_series
from .objective import SeriesObjective, encoder_logits
from .start import Start, open_base, start_fresh, start_from

HELD_OUT_EPOCHS = 0.45  # with `refit`, the share of the epochs that the validation items sit out


def open_training(
    file: Path,
    reading: Reading,
    settings: Settings,
    overrides: Mapping[str, Any],
    base: str | None,
) -> "SeriesRun":
    bundle = open_base(base) if base else None
    data = read_series(file, reading, bundle.manifest.contract["channels"] if bundle else ())
    return SeriesRun(data, settings, overrides, bundle)


class SeriesRun:
    """One training run, set up and ready: the split, the scaled data and the first weights."""

    def __init__(
        self,
        data: SeriesData,
        settings: Settings,
        overrides: Mapping[str, Any],
        base: Bundle | None = None,
    ) -> None:
        self.data, self.config = data, training_config(data, settings, overrides)
        self.training, self.validation = data.split(self.config.validation, self.config.seed)
        self.keep_bank = "filters" in settings["model"]
        torch.manual_seed(self.config.seed)
        self.start: Start = (
            start_from(base, data, settings) if base else start_fresh(data, self.training, settings)
        )
        self.network = self.start.network
        self.source = {"name": base.name, "revision": base.version} if base else None
        progress.print(self.summary())

    def summary(self) -> str:
        data, limit = self.data, self.start.contract.step_limit
        steps = " to ".join(f"{each:,}" for each in sorted({*np.sort(data.lengths)[[0, -1]]}))
        cut = np.count_nonzero(data.lengths > limit)
        return (
            f"{len(data.examples):,} {'windows' if data.window else 'sequences'} of {steps} steps, "
            f"{len(data.channels)} channel(s) and {len(data.labels)} classes; "
            f"{len(self.validation):,} are held out for validation."
        ) + (f" {cut:,} are cut to {limit:,} steps: raise `max_tokens`." if cut else "")

    def objective(
        self, training: Array, validation: Array, config: SeriesTraining
    ) -> SeriesObjective:
        return SeriesObjective(self.start.scaled, training, validation, config)

    def run(self, out: Path) -> Bundle:
        config, network, validation = self.config, self.network, self.validation
        refit = config.refit and len(validation) > 0 and config.epochs > 1
        first = max(1, round(HELD_OUT_EPOCHS * config.epochs)) if refit else config.epochs
        stage = override(config, {"epochs": first, "refit": refit})
        objective = self.objective(self.training, validation, stage)
        history = fit(network, objective, stage, checkpoint=out, keep_checkpoint=True)
        bank, weights, outcome = self.validate()
        places = self.training
        if refit:
            progress.print("Training on all items, now that validation has set the calibration")
            places = np.arange(len(self.data.examples))
            stage = override(config, {"epochs": config.epochs - first})
            objective = self.objective(places, validation[:0], stage)
            later = fit(network, objective, stage, checkpoint=out, keep_checkpoint=True)
            history.best_epoch = len(history.epochs) + later.best_epoch
            history.epochs += later.epochs
            if bank:
                bank.fit(places)
        if bank:
            bank.install(weights[1] / weights[0])
        record = history.describe(config) | {"file": self.data.name, "items": len(places)}
        holdout = None
        if outcome:
            labels = [self.data.labels[target] for target in outcome.truth]
            holdout = LabelledHoldout(outcome.items, labels, outcome if refit else None)
            record["validation"] = outcome.scores()
        task = SeriesTask(override(self.start.contract, {"temperature": float(1 / weights[0])}))
        bundle = export_bundle(
            network, task, out, holdout=holdout, training=record, source=self.source
        )
        clear_checkpoints(out)
        return bundle

    def check(self, test: Path | None, reading: Reading) -> list[Finding]:
        objective = self.objective(self.training, self.validation, self.config)
        splits = {"training": self.training, "validation": self.validation}
        tested = read_for_model(test, reading, self.start.contract, labelled=True) if test else ()
        return [
            *check_data(self.data, splits, list(tested)),
            *check_learning(self.network, objective, self.config),
        ]

    def validate(self) -> tuple[BankFit | None, Array, Outcome | None]:
        """Adds the bank. Gives it, the weights of the two sets of logits, and held-out answers."""
        network, places, scaled = self.network, self.validation, self.start.scaled
        targets, bank = scaled.targets[places], None
        parts = [encoder_logits(network, scaled, places).numpy()]
        if self.start.filters:
            progress.print("Fitting the filter bank")
            network.reset_bank(self.start.filters)
            bank = BankFit(network, scaled, self.training, self.config)
            parts.append(bank.logits(places))
            blended = np.stack(parts, -1) @ fit_weights(parts, targets)
            if not self.keep_bank and bank_is_idle(parts[0], blended, targets):
                progress.print("The filter bank prevents no mistake, so it is left out.")
                network.reset_bank(0)
                bank, parts = None, parts[:1]
        weights = fit_weights(parts, targets)
        if not len(places):
            return bank, weights, None
        probabilities = softmax(np.stack(parts, -1) @ weights, axis=1)
        outcome = Outcome(self.data.items(places), self.data.labels, targets, probabilities)
        accuracy = outcome.scores()["accuracy"]
        progress.print(f"Validation accuracy: {accuracy:.3f} on {len(places):,} held-out items.")
        if len(set(outcome.predicted)) == 1 < len(set(targets)):
            progress.print("Every validation item got the same label. --check looks for the cause.")
        return bank, weights, outcome
