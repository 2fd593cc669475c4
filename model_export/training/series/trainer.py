"""Trains a series model: its sizes, its start, the encoder, the filter bank and their blend."""

import math

import numpy as np
import torch
from scipy.optimize import minimize

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.signals import fill_gaps
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import Target
from seqserve.encoder.series import SeriesContract, SeriesInput, Statistics, plain_values
from seqserve.evaluate.learned import digest_items
from seqserve.io.labelled import read_labelled
from seqserve.io.recordings import default_channels
from seqserve.io.table import quote_names
from seqserve.kinds import kind_of, open_task
from seqserve.runtime.bundle import Bundle

from ...blocks import EncoderConfig
from ...export.bundle import load_network
from ...models.filters import TAPS
from ...models.network import copy_weights
from ...models.series import SeriesClassifier, SeriesConfig
from ..job import Job, Settings, override
from ..splits import report_copies
from ..targets import Classes, Numbers, Targets
from ..trainer import Finding, Trained, Trainer
from .bank import BankFit, add_detector
from .data import ScaledSeries, SeriesData, check_data, read_series
from .objective import SeriesObjective, SeriesTraining

# What the stem's residual convolutions read of a usual item. Long ones lose by a coarser stride.
STEM_POSITIONS, MOST_POSITIONS, HARMLESS_STRIDE = 64, 128, 4
TOKENS = 24
BANK_DILATIONS = 8
FEWEST_FILTERS, MOST_FILTERS, CLASS_FILTERS = 512, 2048, 128  # only many classes gain from more
FITTED = {"channels", "classes", "encoder", "prototypes", "signature_dilations"}
SMALL_SET = 2000  # items
LIGHT_SET = 1000  # with fewer items, the bank is always kept, and does most of the work
SPLICED = 0.4  # of the windows of recordings
FEWEST_UPDATES, FEWEST_EPOCHS, MOST_EPOCHS = 400, 40, 150
BUDGET = 1.2e7  # in `estimate_item_cost` units: about 30 s on one recent core
HELD_OUT_EPOCHS = 0.45  # with `refit`, the share of the epochs that the validation items sit out
USUAL_SPREAD = 0.4  # how far (as a log) a data set's blend tends to lie from the usual one
DECISIVE_ITEMS = 200  # this many validation items can show that the bank adds nothing
EXAMPLE_VALUES = 4096  # a larger item would swell the manifest and `/docs`
NAMED_CHANNELS = 40


def design_network(data: SeriesData, settings: Settings) -> SeriesConfig:
    """Chooses the sizes from the shape of the data alone."""
    given, steps = settings["model"], data.usual_steps
    if fixed := given.keys() & FITTED:
        raise InputError(f"`{min(fixed)}` cannot be set under [model]. Remove it.")
    spread = np.geomspace(1, max(1, (steps - 1) / (TAPS - 1)), BANK_DILATIONS)
    outputs = len(data.targets.names)
    wanted_filters = CLASS_FILTERS * (outputs // len(data.channels))  # each reads every channel
    wanted_stride = min(math.ceil(steps / STEM_POSITIONS), HARMLESS_STRIDE)
    config = SeriesConfig(
        channels=len(data.channels),
        classes=outputs,
        stride=max(wanted_stride, math.ceil(steps / MOST_POSITIONS)),
        dilations=(1, 2, 4, 8) if steps > 40 else (1, 2),
        filters=min(max(FEWEST_FILTERS, wanted_filters), MOST_FILTERS),
        filter_dilations=sorted(set(spread.astype(int).tolist())),
    )
    is_small = data.kind is Classes and not data.window and len(data.sequences) < LIGHT_SET
    if is_light := is_small and not given and not settings["encoder"]:
        dilations = (1, 3, 9) if steps > 40 else (1, 2)
        config = override(config, {"stem_width": 48, "dilations": dilations})
    config = override(config, given)
    positions = steps / config.stride if config.stem == "convolution" else steps
    config = override(config, {"patch": max(1, round(positions / TOKENS))} | given)
    longest = math.ceil(data.lengths.max() / config.token_steps) * config.bands
    encoder = EncoderConfig(
        layers=1 if is_light else 2, ff_width=128, dropout=0.0, max_tokens=max(256, 2 * longest)
    )
    return override(config, {"encoder": override(encoder, settings["encoder"])})


def estimate_item_cost(data: SeriesData) -> float:
    """Estimates the default model's time to train on one item, in steps of its stem."""
    steps, padding = data.usual_steps, 1.0 if np.ptp(data.lengths) == 0 else 1.8
    first = steps * (0.15 + 0.015 * len(data.channels))
    return padding * (first + 1.5 * min(steps, MOST_POSITIONS)) + 150


def choose_training(data: SeriesData, job: Job) -> SeriesTraining:
    items = len(data.sequences)
    small = items < SMALL_SET
    # Labels that change within a recording give mixed windows already, each with its last step's.
    is_unmixed = data.kind is Classes and data.sequences.step_labels is None
    config = SeriesTraining(
        batch_size=16 if items < 400 else 32,
        learning_rate=3e-3,
        weight_decay=0.05,
        validation=0.2 if small else min(0.1, SMALL_SET / items),
        refit=small,
        average=0.2 if small else 0.0,
        patience=None if small else 8,
        splicing=SPLICED if data.window and is_unmixed else 0,
    )
    batches = math.ceil(items / job.configure(config).batch_size)
    wanted = max(FEWEST_EPOCHS, FEWEST_UPDATES / batches)
    affordable = max(3, BUDGET / (items * estimate_item_cost(data)))
    return job.configure(config, epochs=round(min(wanted, affordable, MOST_EPOCHS)))


# The network, which has no bank yet; the sizes that it is to have; its scaling; and the items.
Start = tuple[SeriesClassifier, SeriesConfig, Statistics, ScaledSeries]


def find_step_limit(config: SeriesConfig) -> int:
    return config.encoder.max_tokens // config.bands * config.token_steps


def start_fresh(data: SeriesData, training: Array, settings: Settings) -> Start:
    config, statistics = design_network(data, settings), data.measure_statistics(training)
    scaled = data.scale_items(statistics, find_step_limit(config))
    network = SeriesClassifier(override(config, {"filters": 0}))
    changes = scaled.measure_changes(training)[0]
    network.differences.gain.copy_(torch.tensor(1 / np.where(changes > 1e-6, changes, 1)))
    return network, config, statistics, scaled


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
    return network, config, statistics, data.scale_items(statistics, find_step_limit(config))


def fit_blend(parts: list[Array], targets: Targets, indices: Array) -> tuple[Array, Array]:
    """Fits a weight for each part's logits, and gives the weights and the weighted sum.

    A few validation items move them only a little from the usual ones.
    """
    usual = np.log(targets.usual_weights[len(parts)])
    stacked = np.stack(parts, -1)

    def loss(logs: Array) -> float:
        doubt = np.square((logs - usual) / USUAL_SPREAD).sum() / 2
        return targets.misfit(stacked @ np.exp(logs), indices) + float(doubt)

    weights = np.exp(minimize(loss, usual, bounds=[(-8, 4)] * len(parts)).x)
    return weights, stacked @ weights


class SeriesTrainer(Trainer):
    network: SeriesClassifier
    objective: SeriesObjective
    config: SeriesTraining

    def __init__(self, job: Job, kind: type[Targets] = Classes) -> None:
        parent, settings = job.parent, job.settings
        if job.base and not (parent and kind_of(parent).task is SeriesInput):
            raise InputError(
                f"{job.base} is not a series classifier's bundle, and this file holds sequences of "
                "numbers. Give --from a MODELS/NAME that was trained on such a file, or name a "
                "text column with --text."
            )
        data = read_series(job, kind, parent.manifest.contract["channels"] if parent else ())
        self.job, self.data, self.config = job, data, choose_training(data, job)
        self.training, self.validation = data.split(self.config.validation, self.config.seed)
        torch.manual_seed(self.config.seed)
        if parent:
            start = start_from(parent, data, settings)
            self.source = {"name": parent.name, "revision": parent.version}
        else:
            start = start_fresh(data, self.training, settings)
        self.network, self.sizes, statistics, self.scaled = start
        example = fill_gaps(data.sequences.arrays[0], statistics.mean)
        self.contract = SeriesContract(
            **statistics.model_dump(),
            labels=data.targets.names,
            target=Target() if kind is Numbers else None,
            channels=data.channels,
            min_steps=int(data.lengths.min()),
            max_steps=int(data.lengths.max()),
            step_limit=find_step_limit(self.sizes),
            token_steps=self.sizes.token_steps,
            window=data.window,
            per_step=data.per_step,
            columns=job.reading.model_dump(include={"label", "id", "time"}, exclude_none=True),
            sample_rate=data.sequences.sample_rate,
            example=plain_values(example) if example.size <= EXAMPLE_VALUES else None,
        )
        self.check_test(SeriesInput(self.contract, data.targets.route))
        self.objective = self.make_objective(self.training, self.validation)
        self.print_summary()
        self.copies = report_copies(data.copies)

    def make_objective(self, training: Array, validation: Array) -> SeriesObjective:
        return SeriesObjective(self.scaled, self.data.targets, training, validation, self.config)

    def print_summary(self) -> None:
        data, limit = self.data, self.contract.step_limit
        steps = " to ".join(f"{each:,}" for each in sorted({*np.sort(data.lengths)[[0, -1]]}))
        classes = f" and {len(data.targets.names)} classes" if data.kind is Classes else ""
        progress.print(
            f"{len(data.sequences):,} {'windows' if data.window else 'sequences'} "
            f"of {steps} steps, {len(data.channels)} channel(s){classes}; "
            f"{len(self.validation):,} are held out for validation."
        )
        if data.channels != default_channels(len(data.channels)):
            names = quote_names(data.channels, NAMED_CHANNELS)
            progress.print(f"The channels, in the order that a request gives them: {names}.")
        if cut := np.count_nonzero(data.lengths > limit):
            remedy = "train without --from" if self.source else "raise `max_tokens`"
            progress.print(f"{cut:,} are cut to {limit:,} steps. To read them whole, {remedy}.")

    def train(self) -> Trained:
        network, data, config, held = self.network, self.data, self.config, self.validation
        refit = config.refit and len(held) > 0 and config.epochs > 1
        epochs = max(1, round(HELD_OUT_EPOCHS * config.epochs)) if refit else config.epochs
        self.objective.restore_best = not refit
        log = self.fit(self.objective, epochs=epochs)
        bank, weights, logits = self.add_bank()
        fields, facts, holdout = data.targets.calibrate(
            logits / weights[0], held, data.sequences.take(held), float(weights[0]), refit=refit
        )
        indices = np.arange(len(data.sequences)) if refit else self.training
        if refit:
            progress.print("Training on all items, now that validation has set the calibration")
            everything = self.make_objective(indices, held[:0])
            log.extend(self.fit(everything, epochs=config.epochs - epochs))
            if bank:
                bank.fit(data, indices, config)
        if bank:
            bank.scale_logits(weights[1] / weights[0])
        if config.novelty:
            fields["novelty"] = add_detector(network, data, self.scaled, held, config.seed)
        task = SeriesInput(override(self.contract, fields), data.targets.route)
        facts |= {"items": len(indices), "copies": self.copies}
        return self.conclude(task, log, facts, holdout, digest_items(data.sequences))

    def add_bank(self) -> tuple[BankFit | None, Array, Array]:
        """Adds the bank, unless validation shows that it costs time and prevents no mistake.

        Gives it, the weight of each part, and the weighted held-out logits.
        """
        network, held, targets = self.network, self.validation, self.data.targets
        alone = self.objective.predict_held_out(network).numpy()
        if self.sizes.filters:
            progress.print("Fitting the filter bank")
            network.reset_bank(self.sizes.filters)
            bank = BankFit(network, self.scaled, self.training, self.config.seed)
            bank.fit(self.data, self.training, self.config)
            own = bank.bank.head(bank.measure_rates(held)).numpy()
            weights, blended = fit_blend([alone, own], targets, held)
            may_go = len(held) >= DECISIVE_ITEMS and "filters" not in self.job.settings["model"]
            if not may_go or targets.error(blended, held) < targets.error(alone, held):
                return bank, weights, blended
            progress.print("The filter bank prevents no mistake, so it is left out.")
            network.reset_bank(0)
        return None, *fit_blend([alone], targets, held)

    def check_data(self) -> list[Finding]:
        test, reading = self.job.test, self.job.test_reading
        expected = SeriesInput(self.contract, CLASSIFY).describe_expected()
        return check_data(self.data, read_labelled(test, reading, expected) if test else None)
