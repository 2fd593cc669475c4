"""Trains a text classifier: from scratch, from a pretrained encoder, or from one of our bundles."""

from pathlib import Path
from typing import Self, cast

import numpy as np
import torch

from seqserve.data.console import progress
from seqserve.data.errors import InputError, brief
from seqserve.routes.classify.text.task import TextContract, TextTask
from seqserve.routes.regress.text import TextRegressorTask
from seqserve.tables import texts
from seqserve.tables.options import Reading, Source

from ...models.text_classifier import TextClassifier
from ..batching import EncodedSet
from ..checks import Finding, Item, check_duplicates
from ..classes import stratified_split
from ..loop import fit
from ..settings import Settings, TrainingConfig, override
from ..targets import Classes, Targets
from ..trainer import TestFile, Trained, Trainer, source_name
from .novelty import add_detector
from .objective import TextObjective, embeddings, fit_head
from .start import start_text_model

TASKS: dict[str, type[TextTask]] = {"classifier": TextTask, "regressor": TextRegressorTask}
VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 1000  # whichever is fewer
FEWEST_STEPS, MOST_EPOCHS = 300, 20  # a small file gets more epochs
TUNED_WIDTH = 384  # of the encoder that the fine-tuning rate was chosen on
HEAD_ITEMS = 20_000  # the most that a new head is first fitted on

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
        recipe = FINE_TUNING if base else FROM_SCRATCH
        config = override(recipe, settings["training"])
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(data.labels))
        training, validation = stratified_split(targets.strata, share, config.seed)

        torch.manual_seed(config.seed)
        seen = [data.items[index] for index in training]
        start = start_text_model(base, seen, targets.names, settings)
        self.network, self.task, self.source = start.network, start.task, start.source
        self.fits_head = bool(base) and start.new_head
        contract = self.task.contract
        if isinstance(targets, Classes):
            targets.renumber(contract.labels)
        inputs = self.task.parse(data.items)
        rows = self.task.item_rows(inputs)
        inputs.roster.raise_first()
        items = EncodedSet(list(rows.values()), targets.values)
        self.objective = TextObjective(items, targets, training, validation, config.batch_size)
        if cut := np.count_nonzero(items.lengths == (limit := contract.max_tokens)):
            progress.print(f"{cut} text(s) fill the model's {limit} tokens; the rest is cut.")

        enough = min(MOST_EPOCHS, FEWEST_STEPS // self.objective.steps_per_epoch)
        epochs = max(recipe.epochs, enough)
        defaults: dict[str, float] = {"epochs": epochs, "patience": max(2, epochs // 2)}
        if base:  # wider encoders need smaller steps
            narrowness = min(1, TUNED_WIDTH / self.network.config.encoder.width)
            defaults["learning_rate"] = recipe.learning_rate * narrowness**1.5
        self.config = override(recipe, defaults | settings["training"])

    @classmethod
    def from_table(
        cls,
        table: Source,
        reading: Reading,
        settings: Settings,
        base: str | None,
        kind: type[Targets] = Classes,
    ) -> Self:
        data, name = texts.read_labelled_texts(table, reading), source_name(table)
        progress.print("\n".join(data.notes))
        if not data.items:
            raise InputError(f"No row of {name} has both a text and a label.")
        return cls(name, data, settings, base, kind)

    def train(self, out: Path) -> Trained:
        network, objective, targets = self.network, self.objective, self.targets
        items, training, held = objective.items, objective.training, objective.validation
        if self.fits_head:
            progress.print("Fitting a new head on the frozen encoder")
            some = np.random.default_rng(self.config.seed).permutation(training)[:HEAD_ITEMS]
            features, wanted = embeddings(network, items, some), torch.tensor(items.targets[some])
            fit_head(network.head, features, wanted, targets.loss(some, smoothing=0, balance=0))
        log = fit(network, objective, self.config, resume_in=out)

        logits, held_items = (
            objective.validation_logits(network),
            [self.data.items[n] for n in held],
        )
        scale = targets.best_scale(logits, held)
        calibration = targets.calibrate(logits, held, held_items, scale, refit=False)
        calibration.tell(targets)
        novelty = add_detector(network, items, targets.strata, training, held)
        kind = TASKS[targets.serves]
        fields = self.task.contract.model_dump(exclude={"target"}) | calibration.fields
        contract = kind.Contract.model_validate(fields | {"novelty": novelty})
        task = kind(cast(TextContract, contract), tokenizer=self.task.tokenizer)
        return Trained(task, calibration.holdout, log, {"file": self.name, "items": len(training)})

    def check_data(self, test: TestFile | None) -> list[Finding]:
        items = named_items(self.data)
        splits = {
            "training": [items[index] for index in self.objective.training],
            "validation": [items[index] for index in self.objective.validation],
        }
        if test:
            splits["test"] = named_items(texts.read_labelled_texts(*test))
        return check_duplicates(splits)


def named_items(data: texts.LabelledTexts) -> list[Item]:
    return [
        Item(brief(item["text"]), (item["text"], item.get("pair")), label)
        for item, label in zip(data.items, data.labels, strict=True)
    ]
