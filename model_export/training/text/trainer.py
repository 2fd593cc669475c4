"""Trains a text model: from a pretrained encoder, from one of our bundles, or from scratch.

By default a head is fitted on the frozen encoder, and a short trial shows whether tuning the
encoder too is worth its time. Budgets are in tokens, so a run is the same on every machine.
"""

import math
import re
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array
from seqserve.core.console import format_score, progress
from seqserve.core.errors import InputError, quote_value
from seqserve.core.items import Corpus
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.text import TextInput
from seqserve.evaluate.learned import digest_items
from seqserve.io.texts import read_labelled_texts

from ...models.text import TextClassifier
from ..heads import fit_head, predict_out_of_fold
from ..job import Job, TrainingConfig, override
from ..loop import TrainingLog, check_device
from ..splits import (
    group_texts,
    report_copies,
    stratified_folds,
    stratified_sample,
    stratified_split,
)
from ..targets import Classes, Targets
from ..trainer import Finding, Item, Trained, Trainer, check_duplicates
from .exits import add_exits
from .objective import (
    FIRST,
    MEAN,
    TextObjective,
    add_detector,
    apply_head,
    embed_in_torch,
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
WORD_BREAK = re.compile(r"[_\-./]+|(?<=[a-z])(?=[A-Z])")
NAMED_ITEMS = 50  # for each label; beside more, its name makes no difference


class Fitted(NamedTuple):
    """What fitting leaves to calibrate by."""

    folds: list[Array]  # of the validation texts
    logits: Array  # [texts, outputs]: each fold's come from a fit without it, and others are 0
    novelty: tuple[float, ...]
    refit: bool = False  # the network has since learned the folds too


def read_corpus(job: Job, kind: type[Targets]) -> Corpus:
    items = read_labelled_texts(job.table, job.reading, multi_label=kind.multi_label)
    progress.print("\n".join(items.notes))
    if not items:
        raise InputError(f"No row of {job.name} has both a text and a label.")
    return items


class TextTrainer(Trainer):
    network: TextClassifier
    objective: TextObjective

    def __init__(self, job: Job, kind: type[Targets] = Classes) -> None:
        self.items = items = read_corpus(job, kind)
        self.targets = targets = kind(items.labels.tolist())
        self.config = job.configure(TrainingConfig())  # its seed and its device are final
        check_device(self.config)
        self.allowance = GPU_BUDGETS if self.config.device == "cuda" else 1
        self.groups = group_texts(items, targets.strata)
        self.copies = report_copies(self.groups)
        self.most_held = VALIDATION_ITEMS * (3 if targets.multi_label else 1)  # for thresholds
        self.job = job = choose_base(job, items)
        training, validation = self.split()

        torch.manual_seed(self.config.seed)
        start = start_text_model(job, items.take(training), targets)
        self.network, self.task, self.source, new_head = start
        self.check_test(self.task)
        targets.renumber(self.task.contract.labels)
        self.fits_head = bool(job.base) and new_head
        asked = job.settings["training"].keys() & {"epochs", "learning_rate"}
        unasked = self.fits_head and not asked
        # An encoder that was pretrained on single texts has yet to learn to compare two.
        self.starts_frozen = unasked and items.pairs is None
        some = items[:: math.ceil(len(items) / 500)]
        tokens = float(encode_texts(self.task, some, targets.values).lengths.mean())
        if unasked:
            self.most_held = min(self.most_held, max(FEWEST_HELD, int(HELD_TOKENS / tokens)))
            budget = self.allowance * (FROZEN_TOKENS if self.starts_frozen else TUNING_TOKENS)
            self.keep_sample(max(FEWEST_READ, int(budget / tokens)))
            training, validation = self.split()

        recipe = FROM_SCRATCH
        if job.base:
            size = int(np.clip(BATCH_TOKENS / tokens, 4, TUNING.batch_size))
            rate = start.adapt_rate(TUNING.learning_rate)
            recipe = override(TUNING, {"learning_rate": rate, "batch_size": size})
        self.encoded = encode_texts(self.task, self.items, targets.values)
        size = job.configure(recipe).batch_size
        self.objective = TextObjective(self.encoded, targets, training, validation, size)
        # The best of many epochs on a few different texts is luck, and would flatter the score.
        self.objective.restore_best = len(np.unique(self.groups[validation])) >= FEWEST_JUDGES
        steps = self.objective.steps_per_epoch
        epochs = max(recipe.epochs, min(MOST_EPOCHS, FEWEST_STEPS // steps))
        if job.base and steps >= ENOUGH_STEPS:
            epochs = 1
        self.config = job.configure(recipe, epochs=epochs, patience=max(2, epochs // 2))

    def split(self) -> tuple[Array, Array]:
        enough = FEWEST_JUDGES / len(np.unique(self.groups))  # different texts
        share = np.clip(enough, VALIDATION_SHARE, 2 * VALIDATION_SHARE)
        share = min(share, self.most_held / len(self.items))
        return stratified_split(self.targets.strata, share, self.config.seed, self.groups)

    def keep_sample(self, count: int) -> None:
        """Goes on with about `count` of the texts. Rare classes are thinned last."""
        strata, total = self.targets.strata, len(self.items)
        if count >= total:
            return
        sizes = np.bincount(strata)
        quotas = np.maximum(sizes * count / total, min(RARE_ITEMS, count / len(sizes)))
        order = np.lexsort([np.random.default_rng(self.config.seed).random(total), strata])
        ranks = np.arange(total) - (sizes.cumsum() - sizes).repeat(sizes)
        kept = np.sort(order[ranks < quotas.repeat(sizes)])
        self.items, self.groups = self.items.take(kept), self.groups[kept]
        self.targets.keep(kept)
        progress.print(
            f"Training on {len(kept):,} of the {total:,} texts, to bound the time. "
            "With --epochs, it tunes the encoder on all of them."
        )

    def train(self) -> Trained:
        targets, log, everything = self.targets, TrainingLog(), np.arange(len(self.items))
        fit_network = self.fit_frozen_then_tune if self.starts_frozen else self.tune_on_all
        folds, logits, novelty, refit = fit_network(log)
        held = join_folds(folds)
        scale = targets.find_best_scale(logits[held], held)
        fields, facts, holdout = targets.calibrate(
            logits[held], held, self.items.take(held), scale, refit=refit
        )
        contract = override(self.task.contract, fields | {"novelty": novelty})
        task = TextInput(contract, targets.route, self.task.tokenizer)
        facts |= {"items": len(everything) - (0 if refit else len(held)), "copies": self.copies}
        wanted = override(TextSettings(), self.job.settings["model"]).exits
        if wanted and isinstance(targets, Classes):
            if len(folds) > 1:  # where they cover a file, two thirds are left to learn from
                held = np.concatenate(folds[: max(1, len(everything) // (3 * len(folds[0])))])
            training = np.delete(everything, held)
            task = add_exits(self.network, task, self.encoded, training, held, logits[held])
        return self.conclude(task, log, facts, holdout, digest_items(self.items))

    def tune_on_all(self, log: TrainingLog) -> Fitted:
        network, targets = self.network, self.targets
        training, held = self.objective.training, self.objective.validation
        if self.fits_head:  # a random head's first gradients would undo the pretraining
            progress.print("Fitting a new head on the frozen encoder")
            some = stratified_sample(training, targets.strata, HEAD_ITEMS / len(training))
            vectors = embed_texts(network, self.encoded, some, self.config.device)
            fit_head(network.head, vectors[:, MEAN], targets.values[some], targets)
        log.extend(self.fit(self.objective))
        return self.finish_tuning(
            held, apply_head(network, embed_in_torch(network, self.encoded, held))
        )

    def finish_tuning(self, held: Array, held_logits: Array) -> Fitted:
        """Adds the detector to a network that has learned all texts but those `held`."""
        logits = np.zeros((len(self.items), held_logits.shape[1]), np.float32)
        logits[held], training = held_logits, np.delete(np.arange(len(logits)), held)
        novelty = add_detector(self.network, self.encoded, self.targets.strata, training, held)
        return Fitted([held], logits, novelty)

    def fit_frozen_then_tune(self, log: TrainingLog) -> Fitted:
        network, targets, everything = self.network, self.targets, np.arange(len(self.items))
        progress.print(f"Fitting a head on the frozen encoder, from {len(everything):,} texts")
        vectors = embed_texts(network, self.encoded, everything, self.config.device)
        folds = self.choose_folds()
        features, values, logits = self.choose_examples(vectors[:, MEAN], folds)
        if folds and self.can_show_gain(logits[held := folds[0]], held):
            others = np.delete(np.arange(len(values)), held)
            fit_head(network.head, features[others], values[others], targets)
            tuned = self.tune(np.delete(everything, held), held, logits[held], log)
            if tuned is not None:
                return self.finish_tuning(held, tuned)
        progress.print("The encoder stays frozen. With --epochs, it is tuned in any case.")
        fit_head(network.head, features, values, targets)
        novelty: tuple[float, ...] = ()
        if folds:
            detector, novelty = fit_text_novelty(vectors[:, FIRST], targets.strata, folds)
            network.set_detector(detector)
        return Fitted(folds, logits, novelty, refit=True)

    def choose_examples(self, features: Tensor, folds: list[Array]) -> tuple[Tensor, Array, Array]:
        """Gives the features and values to fit a head on, and the texts' out-of-fold logits.

        Each label's name serves as one more example of it, where that lowers the folds' loss:
        `card_lost` says as much as an example, and `3` nothing.
        """
        targets, count = self.targets, len(self.targets.names)
        choices = [(features, targets.values)]
        if targets.route is CLASSIFY and len(features) <= NAMED_ITEMS * count:
            names = [WORD_BREAK.sub(" ", name).strip() or name for name in targets.names]
            own = np.eye(count, dtype=bool) if targets.multi_label else np.arange(count)
            encoded = encode_texts(self.task, names, own)
            named = embed_in_torch(self.network, encoded, np.arange(count))[:, MEAN]
            choices.append((torch.cat([features, named]), np.concatenate([targets.values, own])))
        tried = [predict_out_of_fold(*choice, targets, folds) for choice in choices]
        if len(held := join_folds(folds)):
            best = int(np.argmin([targets.find_least_misfit(each[held], held) for each in tried]))
        else:
            best = -all(len(name) > 2 and name[-1].isalpha() for name in targets.names)
        return *choices[best], tried[best]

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
        folds = stratified_folds(strata[spare], count, self.config.seed, groups[spare])
        needed = max(1, round(count * self.most_held / total))
        return [spare[fold] for fold in folds[:needed] if len(fold) < total]

    def can_show_gain(self, logits: Array, held: Array) -> bool:
        """Whether these texts are enough, and have enough mistakes, to judge tuning by."""
        mistakes = self.targets.error(logits, held) * len(held)
        flawless = isinstance(self.targets, Classes) and mistakes < FEWEST_MISTAKES
        return len(np.unique(self.groups[held])) >= FEWEST_JUDGES and not flawless

    def tune(self, training: Array, held: Array, frozen: Array, log: TrainingLog) -> Array | None:
        """Tunes the encoder in stages, and undoes the first that does not improve on `held`.

        Gives the held-out logits, or None if the encoder is as it was.
        """
        network, targets, config, best = self.network, self.targets, self.config, None
        margin = max(LEAST_GAIN, LEAST_GAIN_AN_ITEM * len(held))
        for number, (budget, most_epochs) in enumerate(STAGES):
            progress.print("Tuning it further" if number else "Trying whether tuning it helps")
            passes = self.allowance * budget / self.encoded.lengths[training].sum()
            some = stratified_sample(training, targets.strata, passes, config.seed + number)
            epochs = int(np.clip(passes, 1, min(most_epochs, config.epochs)))
            objective = TextObjective(self.encoded, targets, some, held[:0], config.batch_size)
            before = deepcopy(network.state_dict())
            stage = self.fit(objective, epochs=epochs)
            logits = apply_head(network, embed_texts(network, self.encoded, held, config.device))
            rival = frozen if best is None else best
            old, new = (score_logits(each, targets, held) for each in (rival, logits))
            changes = (
                f"{name} {format_score(old[name])} to {format_score(new[name])}" for name in new
            )
            progress.print(f"On {len(held):,} held-out texts: {', '.join(changes)}")
            gain = targets.find_least_misfit(rival, held) - targets.find_least_misfit(logits, held)
            errs_less = targets.error(logits, held) < targets.error(frozen, held)
            if not errs_less or gain <= (margin if best is None else 0):
                network.load_state_dict(before)
                break
            stage.epochs[-1] |= new
            log.extend(stage)
            best = logits
        return best

    def check_data(self) -> list[Finding]:
        splits = {"training": name_items(self.items)}
        if test := self.job.test:
            reading, several = self.job.test_reading, self.targets.multi_label
            splits["test"] = name_items(read_labelled_texts(test, reading, multi_label=several))
        return check_duplicates(splits)


def join_folds(folds: list[Array]) -> Array:
    return np.sort(np.concatenate([np.zeros(0, int), *folds]))


def name_items(items: Corpus) -> list[Item]:
    contents = zip(*items.columns.values(), strict=True)
    return list(map(Item, map(quote_value, items.texts), contents, items.labels))
