"""Trains a text classifier: from scratch, from a pretrained encoder, or from one of our bundles."""

from pathlib import Path
from typing import Self

import numpy as np
import torch

from seqserve.data.console import progress
from seqserve.data.errors import InputError, brief
from seqserve.routes.classify.holdout import LabelledHoldout
from seqserve.routes.classify.text.task import TextTask
from seqserve.tables import texts
from seqserve.tables.options import Reading, Source

from ...models.text_classifier import TextClassifier
from ..batching import EncodedSet
from ..checks import Finding, Item, check_duplicates
from ..classes import accuracy, encode_labels, stratified_split
from ..loop import fit
from ..settings import Settings, TrainingConfig, override
from ..trainer import TestFile, Trained, Trainer, source_name
from .objective import TextObjective, fit_head
from .start import start_text_model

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
        self, name: str, data: texts.LabelledTexts, settings: Settings, base: str | None = None
    ) -> None:
        self.name, self.data = name, data
        labels, targets = encode_labels(data.labels)
        recipe = FINE_TUNING if base else FROM_SCRATCH
        config = override(recipe, settings["training"])
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
        training, validation = stratified_split(targets, share, config.seed)

        torch.manual_seed(config.seed)
        start = start_text_model(base, [data.items[index] for index in training], labels, settings)
        self.network, self.task, self.source = start.network, start.task, start.source
        self.fits_head = bool(base) and start.new_head
        contract = self.task.contract
        targets = np.array([contract.labels.index(label) for label in labels])[targets]
        inputs = self.task.parse(data.items)
        rows = self.task.item_rows(inputs)
        inputs.roster.raise_first()
        items = EncodedSet(list(rows.values()), targets)
        self.objective = TextObjective(items, training, validation, config.batch_size)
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
        cls, table: Source, reading: Reading, settings: Settings, base: str | None
    ) -> Self:
        data, name = texts.read_labelled_texts(table, reading), source_name(table)
        progress.print("\n".join(data.notes))
        if not data.items:
            raise InputError(f"No row of {name} has both a text and a label.")
        return cls(name, data, settings, base)

    def train(self, out: Path) -> Trained:
        network, task, objective = self.network, self.task, self.objective
        if self.fits_head:
            progress.print("Fitting a new head on the frozen encoder")
            some = np.random.default_rng(self.config.seed).permutation(objective.training)
            fit_head(network.head, *objective.features(network, some[:HEAD_ITEMS]))
        log = fit(network, objective, self.config, resume_in=out)

        holdout = None
        if len(held := objective.validation):
            logits, targets, temperature = objective.calibrated(network)
            score = accuracy(logits, targets)
            progress.print(f"Validation accuracy: {score:.3f} on {len(held):,} held-out items.")
            contract = override(task.contract, {"temperature": temperature})
            task = TextTask(contract, tokenizer=task.tokenizer)
            items, labels = self.data.items, self.data.labels
            holdout = LabelledHoldout([items[at] for at in held], [labels[at] for at in held])
        return Trained(task, holdout, log, {"file": self.name, "items": len(objective.training)})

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
