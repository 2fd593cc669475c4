"""Trains a text model: from a pretrained encoder, from one of our bundles, or from scratch.

By default a head is fitted on the frozen encoder, and a short trial shows whether tuning the
encoder too is worth its time. Budgets are in tokens, so a run is the same on every machine.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.core.console import format_score, progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Corpus
from seqserve.encoder.text import TextContract, TextInput
from seqserve.io import texts
from seqserve.io.options import Reading, Source
from seqserve.kinds import MAIN_ROUTES

from ...models.text import TextClassifier
from ..loop import TrainingLog, check_device, fit
from ..settings import Settings, TrainingConfig, override
from ..splits import (
    group_texts,
    report_copies,
    stratified_folds,
    stratified_sample,
    stratified_split,
)
from ..targets import Classes, Targets
from ..trainer import Finding, Item, TestFile, Trained, Trainer, check_duplicates, source_name
from .exits import add_exits
from .head import FrozenHead, fit_head
from .objective import (
    TextObjective,
    add_detector,
    apply_head,
    embed_texts,
    encode_texts,
    fit_text_novelty,
    score_logits,
)
from .start import TextSettings, choose_base, start_text_model

VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 1000  # whichever is fewer
FEWEST_HELD, HELD_TOKENS = 200, 100_000  # long texts get fewer validation items
FEWEST_STEPS, MOST_EPOCHS = 300, 20  # a small file gets more epochs
ENOUGH_STEPS = 400  # tuning takes one epoch where that has so many
TUNED_WIDTH = 384  # of the encoder that the tuning rate was chosen on
BATCH_TOKENS = 2048  # long texts are tuned in smaller batches

FROM_SCRATCH = TrainingConfig(epochs=4, learning_rate=1e-3, weight_decay=0.1)
TUNING = TrainingConfig(epochs=2, learning_rate=1e-4)

FROZEN_TOKENS, TRIAL_TOKENS, TUNING_TOKENS = 1_500_000, 50_000, 400_000
GPU_BUDGETS = 30  # times those
FEWEST_READ, RARE_ITEMS = 1000, 100  # however small the budget: of all texts, and of each class
STAGES = ((TRIAL_TOKENS, 3), (TUNING_TOKENS, 8))  # the most tokens and epochs of each
HEAD_ITEMS = 6000  # the most that a head is fitted on before tuning that was asked for
FEWEST_JUDGES, FEWEST_MISTAKES = 30, 5  # different validation texts, to choose anything by
# What tuning must add to the validation items' log-likelihood: in all, and for each item.
LEAST_GAIN, LEAST_GAIN_AN_ITEM = 5.0, 0.01


@dataclass(frozen=True)
class Fitted:
    """What fitting leaves to calibrate by: logits for `held` texts, from a fit without them."""

    held: Array
    logits: Array
    novelty: tuple[float, ...]
    folds: list[Array] | None = None  # of `held`, if the network has since learned those too


class TextTrainer(Trainer):
    network: TextClassifier
    objective: TextObjective

    def __init__(
        self,
        name: str,
        data: Corpus,
        settings: Settings,
        base: str | None = None,
        kind: type[Targets] = Classes,
    ) -> None:
        self.name, self.items = name, data
        self.targets = targets = kind(data.labels.tolist())
        given = settings["training"]
        check_device(config := override(TrainingConfig(), given))
        self.seed, self.allowance = config.seed, GPU_BUDGETS if config.device == "cuda" else 1
        self.groups = group_texts(data, targets.strata)
        self.copies = report_copies(self.groups)
        self.most_held = VALIDATION_ITEMS * (3 if targets.multi_label else 1)  # for thresholds
        base = choose_base(base, data, settings)
        training, validation = self.split()

        torch.manual_seed(config.seed)
        start = start_text_model(base, data.take(training), targets, settings)
        self.network, self.task, self.source = start.network, start.task, start.source
        targets.renumber(self.task.contract.labels)
        wanted = override(TextSettings(), settings["model"]).exits
        self.tries_exits = wanted and isinstance(targets, Classes)
        self.fits_head = bool(base) and start.new_head
        unasked = self.fits_head and not given.keys() & {"epochs", "learning_rate"}
        # An encoder that was pretrained on single texts has yet to learn to compare two.
        self.starts_frozen = unasked and data.pairs is None
        some = data[:: math.ceil(len(data) / 500)]
        tokens = float(encode_texts(self.task, some, targets.values).lengths.mean())
        if unasked:
            self.most_held = min(self.most_held, max(FEWEST_HELD, int(HELD_TOKENS / tokens)))
            budget = self.allowance * (FROZEN_TOKENS if self.starts_frozen else TUNING_TOKENS)
            self.keep_sample(max(FEWEST_READ, int(budget / tokens)))
            training, validation = self.split()

        recipe = FROM_SCRATCH
        if base:  # wider encoders need smaller steps
            narrowness = min(1, TUNED_WIDTH / self.network.config.encoder.width)
            size = int(np.clip(BATCH_TOKENS / tokens, 4, TUNING.batch_size))
            rate = TUNING.learning_rate * narrowness**1.5
            recipe = override(TUNING, {"learning_rate": rate, "batch_size": size})
        self.encoded = encode_texts(self.task, self.items, targets.values)
        size = override(recipe, given).batch_size
        self.objective = TextObjective(self.encoded, targets, training, validation, size)
        # The best of many epochs on a few different texts is luck, and would flatter the score.
        self.objective.restore_best = len(np.unique(self.groups[validation])) >= FEWEST_JUDGES
        steps = self.objective.steps_per_epoch
        epochs = max(recipe.epochs, min(MOST_EPOCHS, FEWEST_STEPS // steps))
        if base and steps >= ENOUGH_STEPS:
            epochs = 1
        self.config = override(recipe, {"epochs": epochs, "patience": max(2, epochs // 2)} | given)

    @classmethod
    def from_table(
        cls,
        table: Source,
        reading: Reading,
        settings: Settings,
        base: str | None,
        kind: type[Targets] = Classes,
    ) -> Self:
        name = source_name(table)
        data = texts.read_labelled_texts(table, reading, multi_label=kind.multi_label)
        progress.print("\n".join(data.notes))
        if not data:
            raise InputError(f"No row of {name} has both a text and a label.")
        return cls(name, data, settings, base, kind)

    def split(self) -> tuple[Array, Array]:
        enough = FEWEST_JUDGES / len(np.unique(self.groups))  # different texts
        share = np.clip(enough, VALIDATION_SHARE, 2 * VALIDATION_SHARE)
        share = min(share, self.most_held / len(self.items))
        return stratified_split(self.targets.strata, share, self.seed, self.groups)

    def keep_sample(self, count: int) -> None:
        """Goes on with about `count` of the texts. Rare classes are thinned last."""
        strata, total = self.targets.strata, len(self.items)
        if count >= total:
            return
        sizes = np.bincount(strata)
        quotas = np.maximum(sizes * count / total, min(RARE_ITEMS, count / len(sizes)))
        order = np.lexsort([np.random.default_rng(self.seed).random(total), strata])
        ranks = np.arange(total) - (sizes.cumsum() - sizes).repeat(sizes)
        kept = np.sort(order[ranks < quotas.repeat(sizes)])
        self.items, self.groups = self.items.take(kept), self.groups[kept]
        self.targets.keep(kept)
        progress.print(
            f"Training on {len(kept):,} of the {total:,} texts, to bound the time. "
            "With --epochs, it tunes the encoder on all of them."
        )

    def train(self, out: Path) -> Trained:
        targets, log = self.targets, TrainingLog()
        if self.starts_frozen:
            fitted = self.fit_frozen_then_tune(log, out)
        else:
            log.extend(self.fit_network(out))
            training, held = self.objective.training, self.objective.validation
            logits = self.objective.validation_logits(self.network)
            novelty = add_detector(self.network, self.encoded, targets.strata, training, held)
            fitted = Fitted(held, logits, novelty)
        held, logits, refit = fitted.held, fitted.logits, fitted.folds is not None
        items, scale = self.items.take(held), targets.best_scale(logits, held)
        calibration = targets.calibrate(logits, held, items, scale, refit=refit)
        calibration.report(targets)
        fields = self.task.contract.model_dump(exclude={"target"}) | calibration.fields
        contract = TextContract.model_validate(fields | {"novelty": fitted.novelty})
        task = TextInput(contract, MAIN_ROUTES[targets.serves], self.task.tokenizer)
        if self.tries_exits:
            task = self.fit_exits(task, fitted)
        count = len(self.items) - (0 if refit else len(held))
        facts: dict[str, object] = {"file": self.name, "items": count, "copies": self.copies}
        if calibration.scores:
            facts["validation"] = calibration.scores
        return Trained(task, calibration.holdout, log, facts)

    def fit_network(self, out: Path) -> TrainingLog:
        network, training, targets = self.network, self.objective.training, self.targets
        if self.fits_head:  # a random head's first gradients would undo the pretraining
            progress.print("Fitting a new head on the frozen encoder")
            some = stratified_sample(training, targets.strata, HEAD_ITEMS / len(training))
            features = embed_texts(network, self.encoded, some, self.config.device).mean
            fit_head(network.head, features, targets.values[some], targets)
        return fit(network, self.objective, self.config, resume_in=out)

    def fit_exits(self, task: TextInput, fitted: Fitted) -> TextInput:
        """Tries early exits. Where the folds cover a file, they leave two thirds to learn from."""
        held, everything = fitted.held, np.arange(len(self.items))
        if folds := fitted.folds:
            held = np.concatenate(folds[: max(1, len(everything) // (3 * len(folds[0])))])
        logits = fitted.logits[np.searchsorted(fitted.held, held)]
        return add_exits(
            self.network, task, self.encoded, np.delete(everything, held), held, logits
        )

    def fit_frozen_then_tune(self, log: TrainingLog, out: Path) -> Fitted:
        network, targets, everything = self.network, self.targets, np.arange(len(self.items))
        progress.print(f"Fitting a head on the frozen encoder, from {len(everything):,} texts")
        features = embed_texts(network, self.encoded, everything, self.config.device)
        folds = self.choose_folds()
        head = FrozenHead(network, self.task, features.mean, targets, folds)
        if folds and self.can_show_gain(head.logits[held := folds[0]], held):
            training = np.delete(everything, held)
            head.install(without=held)
            logits = self.tune(training, held, head.logits[held], log, out)
            if logits is not None:
                novelty = add_detector(network, self.encoded, targets.strata, training, held)
                return Fitted(held, logits, novelty)
        progress.print("The encoder stays frozen. With --epochs, it is tuned in any case.")
        head.install(without=everything[:0])
        novelty = ()
        if folds:
            detector, novelty = fit_text_novelty(features.first, targets.strata, folds)
            network.set_detector(detector)
        return Fitted(head.held, head.logits[head.held], novelty, folds)

    def choose_folds(self) -> list[Array]:
        """Draws folds until they hold enough validation items. A small file has all in them."""
        strata, groups, total = self.targets.strata, self.groups, len(self.items)
        count = 5 if total <= self.most_held else max(10, total // self.most_held)
        # Leaving out a class's only text says nothing about the fit that has it.
        different = np.bincount(np.unique(np.column_stack([strata, groups]), axis=0)[:, 0])
        only = np.isin(groups, groups[different[strata] < 2])
        swamping = np.bincount(groups)[groups] > max(FEWEST_JUDGES, total / count)  # a fold
        if not len(spare := np.flatnonzero(~only & ~swamping)):
            return []
        folds = stratified_folds(strata[spare], count, self.seed, groups[spare])
        needed = max(1, round(count * self.most_held / total))
        return [spare[fold] for fold in folds[:needed] if len(fold) < total]

    def can_show_gain(self, logits: Array, held: Array) -> bool:
        """Whether these texts are enough, and have enough mistakes, to judge tuning by."""
        mistakes = self.targets.error(logits, held) * len(held)
        flawless = isinstance(self.targets, Classes) and mistakes < FEWEST_MISTAKES
        return len(np.unique(self.groups[held])) >= FEWEST_JUDGES and not flawless

    def tune(
        self, training: Array, held: Array, frozen: Array, log: TrainingLog, out: Path
    ) -> Array | None:
        """Tunes the encoder in stages, and undoes the first that does not improve on `held`.

        Gives the held-out logits, or None if the encoder is as it was.
        """
        network, targets, best = self.network, self.targets, None
        margin = max(LEAST_GAIN, LEAST_GAIN_AN_ITEM * len(held))
        for number, (budget, most_epochs) in enumerate(STAGES):
            progress.print("Tuning it further" if number else "Trying whether tuning it helps")
            passes = self.allowance * budget / self.encoded.lengths[training].sum()
            some = stratified_sample(training, targets.strata, passes, self.seed + number)
            epochs = int(np.clip(passes, 1, min(most_epochs, self.config.epochs)))
            config = override(self.config, {"epochs": epochs})
            objective = TextObjective(self.encoded, targets, some, held[:0], config.batch_size)
            before = deepcopy(network.state_dict())
            stage = fit(network, objective, config, resume_in=out, keep_resume_file=True)
            logits = apply_head(
                network, embed_texts(network, self.encoded, held, config.device).mean
            )
            rival = frozen if best is None else best
            old, new = (score_logits(each, targets, held) for each in (rival, logits))
            changes = (
                f"{name} {format_score(old[name])} to {format_score(new[name])}" for name in new
            )
            progress.print(f"On {len(held):,} held-out texts: {', '.join(changes)}")
            gain = targets.least_misfit(rival, held) - targets.least_misfit(logits, held)
            errs_less = targets.error(logits, held) < targets.error(frozen, held)
            if not errs_less or gain <= (margin if best is None else 0):
                network.load_state_dict(before)
                break
            stage.epochs[-1] |= new
            log.extend(stage)
            best = logits
        return best

    def learned_items(self) -> Corpus:
        return self.items

    def check_data(self, test: TestFile | None) -> list[Finding]:
        tested = []
        if test:
            found = texts.read_labelled_texts(*test, multi_label=self.targets.multi_label)
            tested = name_items(found)
        return check_duplicates({"training": name_items(self.items), "test": tested})


def name_items(items: Corpus) -> list[Item]:
    contents = zip(*items.columns.values(), strict=True)
    return list(map(Item, map(quote_value, items.texts), contents, items.labels))
