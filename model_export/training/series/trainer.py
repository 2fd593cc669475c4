"""Trains a series model: its start, the encoder, the filter bank, calibration and the detector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.signals import fill_gaps
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import Target
from seqserve.encoder.series import SeriesContract, SeriesInput, Statistics, plain_values
from seqserve.io.labelled import read_labelled
from seqserve.io.options import Reading, Source
from seqserve.io.recordings import Sequences, default_channels
from seqserve.io.table import quote_names
from seqserve.kinds import MAIN_ROUTES, kind_of, open_task
from seqserve.runtime.bundle import Bundle, holds_bundle
from seqserve.served import open_served

from ...export.bundle import load_network
from ...models.network import copy_weights
from ...models.series import SeriesClassifier, SeriesConfig
from ..loop import TrainingLog, fit
from ..settings import Settings, override
from ..splits import report_copies
from ..targets import Classes, Targets
from ..trainer import Finding, TestFile, Trained, Trainer
from .bank import BankFit, add_detector, bank_adds_nothing, fit_weights
from .config import SeriesTraining, model_config, training_config
from .data import ScaledSeries, SeriesData, check_data, read_series
from .objective import SeriesObjective, encoder_logits

EXAMPLE_VALUES = 4096  # a larger item would swell the manifest and `/docs`


@dataclass(frozen=True)
class Start:
    network: SeriesClassifier  # with no bank yet
    filters: int  # that its bank is to have
    contract: SeriesContract
    scaled: ScaledSeries


def open_base(base: str) -> Bundle:
    if holds_bundle(Path(base)) and kind_of(bundle := open_served(base)).task is SeriesInput:
        return bundle
    raise InputError(
        f"{base} is not a series classifier's bundle, and this file holds sequences of numbers. "
        "Give --from a MODELS/NAME that was trained on such a file, or name a text column with "
        "--text."
    )


def make_contract(data: SeriesData, statistics: Statistics, config: SeriesConfig) -> SeriesContract:
    example = fill_gaps(data.sequences.arrays[0], statistics.mean)
    return SeriesContract(
        **statistics.model_dump(),
        labels=data.targets.names,
        target=Target() if data.kind.serves == "regressor" else None,
        channels=data.channels,
        min_steps=int(data.lengths.min()),
        max_steps=int(data.lengths.max()),
        step_limit=config.encoder.max_tokens // config.bands * config.token_steps,
        token_steps=config.token_steps,
        window=data.window,
        per_step=data.per_step,
        columns=dict(data.columns),
        sample_rate=data.sequences.recordings.sample_rate,
        example=plain_values(example) if example.size <= EXAMPLE_VALUES else None,
    )


def start_fresh(data: SeriesData, training: Array, settings: Settings) -> Start:
    config = model_config(data, settings)
    contract = make_contract(data, data.statistics(training), config)
    scaled = data.scale_items(contract, contract.step_limit)
    network = SeriesClassifier(override(config, {"filters": 0}))
    changes = scaled.differences(training)[0]
    network.differences.gain.copy_(torch.tensor(1 / np.where(changes > 1e-6, changes, 1)))
    return Start(network, config.filters, contract, scaled)


def start_from(base: Bundle, data: SeriesData, settings: Settings) -> Start:
    """Starts from a bundle's weights, sizes and scaling. Known labels keep their head rows."""
    if settings["encoder"] or settings["model"].keys() - {"filters"}:
        raise InputError("With --from, sizes come from that model. Remove [model] and [encoder].")
    old, known = load_network(base), open_task(base).contract
    assert isinstance(old, SeriesClassifier)
    config = override(
        old.config, {"classes": len(data.targets.names), "prototypes": 0} | settings["model"]
    )
    network = SeriesClassifier(override(config, {"filters": 0}))
    copy_weights(old, network, skip="head.")
    with torch.no_grad():
        for index, label in enumerate(data.targets.names):
            if label in known.labels:
                network.head.weight[index] = old.head.weight[known.labels.index(label)]
                network.head.bias[index] = old.head.bias[known.labels.index(label)]
    statistics = Statistics(mean=known.mean, std=known.std, amplitude=known.amplitude)
    contract = make_contract(data, statistics, config)
    return Start(network, config.filters, contract, data.scale_items(contract, contract.step_limit))


HELD_OUT_EPOCHS = 0.45  # with `refit`, the share of the epochs that the validation items sit out
NAMED_CHANNELS = 40


class SeriesTrainer(Trainer):
    network: SeriesClassifier
    config: SeriesTraining

    def __init__(self, data: SeriesData, settings: Settings, base: Bundle | None = None) -> None:
        self.data, self.config = data, training_config(data, settings)
        self.training, self.validation = data.split(self.config.validation, self.config.seed)
        self.keep_bank = "filters" in settings["model"]
        torch.manual_seed(self.config.seed)
        if base:
            self.start = start_from(base, data, settings)
            self.source = {"name": base.name, "revision": base.version}
        else:
            self.start = start_fresh(data, self.training, settings)
        self.network = self.start.network
        self.objective = SeriesObjective(
            self.start.scaled, data.targets, self.training, self.validation, self.config
        )
        progress.print(self.summary())
        self.copies = report_copies(data.copies)

    @classmethod
    def from_table(
        cls,
        table: Source,
        reading: Reading,
        settings: Settings,
        base: str | None,
        kind: type[Targets] = Classes,
    ) -> Self:
        bundle = open_base(base) if base else None
        channels = bundle.manifest.contract["channels"] if bundle else ()
        return cls(read_series(table, reading, channels, kind), settings, bundle)

    def summary(self) -> str:
        data, limit = self.data, self.start.contract.step_limit
        steps = " to ".join(f"{each:,}" for each in sorted({*np.sort(data.lengths)[[0, -1]]}))
        cut = np.count_nonzero(data.lengths > limit)
        classes = f" and {len(data.targets.names)} classes" if data.kind is Classes else ""
        lines = [
            f"{len(data.sequences):,} {'windows' if data.window else 'sequences'} "
            f"of {steps} steps, {len(data.channels)} channel(s){classes}; "
            f"{len(self.validation):,} are held out for validation."
        ]
        if data.channels != default_channels(len(data.channels)):
            names = quote_names(data.channels, NAMED_CHANNELS)
            lines.append(f"The channels, in the order that a request gives them: {names}.")
        if cut:
            remedy = "train without --from" if self.source else "raise `max_tokens`"
            lines.append(f"{cut:,} are cut to {limit:,} steps. To read them whole, {remedy}.")
        return "\n".join(lines)

    def train(self, out: Path) -> Trained:
        config, indices, targets = self.config, self.training, self.data.targets
        refit = config.refit and len(self.validation) > 0 and config.epochs > 1
        epochs = max(1, round(HELD_OUT_EPOCHS * config.epochs)) if refit else config.epochs
        log = self.fit_encoder(indices, self.validation, out, epochs=epochs, refit=refit)
        bank, weights, logits = self.blend()
        held, scale = self.validation, float(weights[0])
        calibration = targets.calibrate(
            logits, held, self.data.sequences.take(held), scale, refit=refit
        )
        calibration.report(targets)
        if refit:
            progress.print("Training on all items, now that validation has set the calibration")
            indices = np.arange(len(self.data.sequences))
            log.extend(self.fit_encoder(indices, indices[:0], out, epochs=config.epochs - epochs))
            if bank:
                bank.fit(indices)
        if bank:
            bank.install(weights[1] / weights[0])

        facts: dict[str, object] = {
            "file": self.data.name,
            "items": len(indices),
            "copies": self.copies,
        }
        if calibration.scores:
            facts["validation"] = calibration.scores
        fields = dict(calibration.fields)
        if config.novelty:
            scaled = self.start.scaled
            fields["novelty"] = add_detector(self.network, self.data, scaled, held, config.seed)
        contract = override(self.start.contract, fields)
        task = SeriesInput(contract, MAIN_ROUTES[targets.serves])
        return Trained(task, calibration.holdout, log, facts)

    def fit_encoder(
        self, training: Array, validation: Array, out: Path, **changes: int
    ) -> TrainingLog:
        config = override(self.config, changes)
        objective = SeriesObjective(
            self.start.scaled, self.data.targets, training, validation, config
        )
        return fit(self.network, objective, config, resume_in=out, keep_resume_file=True)

    def blend(self) -> tuple[BankFit | None, Array, Array]:
        """Adds the bank. Gives it, the weight of each part, and the network's held-out logits."""
        network, indices, scaled = self.network, self.validation, self.start.scaled
        targets, bank = self.data.targets, None
        parts = [encoder_logits(network, scaled, indices).numpy()]
        if self.start.filters:
            progress.print("Fitting the filter bank")
            network.reset_bank(self.start.filters)
            bank = BankFit(network, self.data, scaled, self.training, self.config)
            parts.append(bank.logits(indices))
            blended = np.stack(parts, -1) @ fit_weights(parts, targets, indices)
            if not self.keep_bank and bank_adds_nothing(parts[0], blended, targets, indices):
                progress.print("The filter bank prevents no mistake, so it is left out.")
                network.reset_bank(0)
                bank, parts = None, parts[:1]
        weights = fit_weights(parts, targets, indices)
        return bank, weights, np.stack(parts, -1) @ weights / weights[0]

    def learned_items(self) -> Sequences:
        return self.data.sequences

    def check_data(self, test: TestFile | None) -> list[Finding]:
        tested = (
            read_labelled(*test, SeriesInput(self.start.contract, CLASSIFY).describe_expected())
            if test
            else None
        )
        return check_data(self.data, tested)
