"""Trains a text classifier: from scratch, from a pretrained encoder, or from one of our bundles."""

from pathlib import Path
from typing import Self

import numpy as np
import torch

from seqserve.core.console import progress
from seqserve.core.errors import InputError, brief
from seqserve.encoder.classify.text.task import TextTask
from seqserve.encoder.regress.text import TextRegressorTask
from seqserve.io import texts
from seqserve.io.options import Reading, Source

from ...models.text_classifier import TextClassifier
from ..checks import Finding, Item, check_duplicates
from ..loop import TrainingLog, fit
from ..settings import Settings, TrainingConfig, override
from ..targets import Calibration, Classes, Targets, stratified_split
from ..trainer import TestFile, Trained, Trainer, source_name
from .head import fit_head, fit_on_few, plain_loss
from .objective import TextObjective, add_detector, embeddings, encode_texts
from .start import FEW, SCRATCH, choose_base, start_text_model, texts_a_class

TASKS: dict[str, type[TextTask]] = {"classifier": TextTask, "regressor": TextRegressorTask}
VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 1000  # whichever is fewer
FEWEST_STEPS, MOST_EPOCHS = 300, 20  # a small file gets more epochs
TUNED_WIDTH = 384  # of the encoder that the fine-tuning rate was chosen on
ENOUGH_STEPS = 400  # fine-tuning takes one epoch where that has so many
HEAD_ITEMS = 6000  # the most that a new head is first fitted on

FROM_SCRATCH = TrainingConfig(epochs=4, learning_rate=1e-3, weight_decay=0.1)
FINE_TUNING = TrainingConfig(epochs=2, learning_rate=1e-4)


class TextTrainer(Trainer):
    network: TextClassifier
    objective: TextObjective

    def __init__(
        self,
        name: str,
        data: texts.LabelledTexts,
        settings: Settings,
        base: str | None = None,
        kind: type[Targets] = Classes,
    ) -> None:
        self.name, self.data = name, data
        self.targets = targets = kind(data.labels)
        given = settings["training"]
        if base is None:
            designed = settings["encoder"] or settings["model"]
            base = choose_base(data.items, len(targets.names), may_start=not designed)
        base = None if base == SCRATCH else base
        recipe = FINE_TUNING if base else FROM_SCRATCH
        config = override(recipe, given)
        most = VALIDATION_ITEMS * (3 if targets.multi_label else 1)  # each label has a threshold
        share = min(VALIDATION_SHARE, most / len(data.labels))
        training, validation = stratified_split(targets.strata, share, config.seed)

        torch.manual_seed(config.seed)
        seen = [data.items[index] for index in training]
        start = start_text_model(base, seen, targets, settings)
        self.network, self.task, self.source = start.network, start.task, start.source
        self.fits_head = bool(base) and start.new_head
        few = texts_a_class(len(data.items), len(targets.names)) <= FEW
        asked = given.keys() & {"epochs", "learning_rate"}
        # An encoder that was pretrained on single texts has yet to learn to compare two.
        self.head_only = self.fits_head and few and not asked and "pair" not in data.items[0]
        targets.renumber(self.task.contract.labels)
        items = encode_texts(self.task, data.items, targets.values)
        self.objective = TextObjective(items, targets, training, validation, config.batch_size)
        if cut := np.count_nonzero(items.lengths == (limit := self.task.contract.max_tokens)):
            progress.print(f"{cut} text(s) fill the model's {limit} tokens; the rest is cut.")

        steps = self.objective.steps_per_epoch
        epochs = max(recipe.epochs, min(MOST_EPOCHS, FEWEST_STEPS // steps))
        if base and steps >= ENOUGH_STEPS:
            epochs = 1
        defaults: dict[str, float] = {"epochs": epochs, "patience": max(2, epochs // 2)}
        if base:  # wider encoders need smaller steps
            narrowness = min(1, TUNED_WIDTH / self.network.config.encoder.width)
            defaults["learning_rate"] = recipe.learning_rate * narrowness**1.5
        self.config = override(recipe, defaults | given)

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
        if not data.items:
            raise InputError(f"No row of {name} has both a text and a label.")
        return cls(name, data, settings, base, kind)

    def train(self, out: Path) -> Trained:
        targets, items = self.targets, self.data.items
        if self.head_only:
            log, count = TrainingLog(), len(items)
            calibration, novelty = fit_on_few(
                self.network, self.task, items, targets, self.config.seed
            )
        else:
            log, count = self.fit_network(out), len(self.objective.training)
            calibration, novelty = self.calibrate()
        calibration.tell(targets)
        kind = TASKS[targets.serves]
        fields = self.task.contract.model_dump(exclude={"target"}) | calibration.fields
        contract = kind.Contract.model_validate(fields | {"novelty": novelty})
        task = kind(contract, tokenizer=self.task.tokenizer)
        facts: dict[str, object] = {"file": self.name, "items": count}
        if calibration.scores:
            facts["validation"] = calibration.scores
        return Trained(task, calibration.holdout, log, facts)

    def fit_network(self, out: Path) -> TrainingLog:
        network, objective, targets = self.network, self.objective, self.targets
        if self.fits_head:  # a random head's first gradients would undo the pretraining
            progress.print("Fitting a new head on the frozen encoder")
            training = objective.training
            surplus = max(0, 1 - HEAD_ITEMS / len(training))
            some = training[stratified_split(targets.strata[training], surplus, seed=0)[0]]
            features = embeddings(network, objective.items, some)
            fit_head(
                network.head, features, torch.tensor(targets.values[some]), plain_loss(targets)
            )
        return fit(network, objective, self.config, resume_in=out)

    def calibrate(self) -> tuple[Calibration, tuple[float, ...]]:
        """On the validation items. Adds the detector, and gives the contract's `novelty` too."""
        objective, targets, held = self.objective, self.targets, self.objective.validation
        logits = objective.validation_logits(self.network)
        items, scale = [self.data.items[n] for n in held], targets.best_scale(logits, held)
        novelty = add_detector(
            self.network, objective.items, targets.strata, objective.training, held
        )
        return targets.calibrate(logits, held, items, scale, refit=False), novelty

    def learned_items(self) -> list[object]:
        return list(self.data.items)

    def check_data(self, test: TestFile | None) -> list[Finding]:
        items = named_items(self.data)
        splits = {
            "training": [items[index] for index in self.objective.training],
            "validation": [items[index] for index in self.objective.validation],
        }
        if test:
            found = texts.read_labelled_texts(*test, multi_label=self.targets.multi_label)
            splits["test"] = named_items(found)
        return check_duplicates(splits)


def named_items(data: texts.LabelledTexts) -> list[Item]:
    return [
        Item(brief(item["text"]), (item["text"], item.get("pair")), label)
        for item, label in zip(data.items, data.labels, strict=True)
    ]
