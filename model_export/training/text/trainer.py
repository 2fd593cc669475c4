"""Trains a text classifier: from scratch, from a pretrained encoder, or from one of our bundles."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from seqserve.data.arrays import Array
from seqserve.data.console import progress
from seqserve.data.errors import InputError, brief
from seqserve.routes.classify.holdout import LabelledHoldout
from seqserve.routes.classify.text import TextTask
from seqserve.routes.task import Options
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.plan import Rows, collate
from seqserve.tables import texts
from seqserve.tables.options import Reading
from seqserve.tables.table import read_chunks

from ...export.bundle import export_bundle
from ...models.network import Network
from ...models.text_classifier import TextClassifier
from ..checks import Finding, Item, check_duplicates, check_learning
from ..classes import class_weights, encode_labels, fit_temperature, stratified_split
from ..loop import Batch, Objective, TrainingConfig, fit, to_device
from ..settings import Settings, override
from .start import start_text_model

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".xlsx", ".parquet")
VALIDATION_SHARE, VALIDATION_ITEMS = 0.1, 1000  # whichever is fewer
FEWEST_STEPS, MOST_EPOCHS = 300, 20  # a small file gets more epochs
TUNED_WIDTH = 384  # of the encoder that the fine-tuning rate was chosen on
SORTED_BATCHES = 32  # batches are cut from runs of this many, sorted by length, to save padding
LABEL_SMOOTHING = 0.05
HEAD_ITEMS = 20_000  # the most that a new head is first fitted on

FROM_SCRATCH = TrainingConfig(epochs=4, learning_rate=1e-3, weight_decay=0.1)
FINE_TUNING = TrainingConfig(epochs=2, learning_rate=1e-4)


def holds_text(file: Path, reading: Reading) -> bool:
    if reading.text:
        return True
    is_table = file.is_file() and file.suffix.lower() in TABLE_SUFFIXES
    return is_table and texts.holds_text(next(read_chunks(file)), reading)


class TextObjective(Objective):
    def __init__(
        self,
        rows: Sequence[Rows],
        targets: Array,
        training: Array,
        validation: Array,
        batch_size: int,
    ) -> None:
        self.rows, self.targets, self.batch_size = rows, targets, batch_size
        self.widths = np.array([each.width for each in rows])
        self.weights = torch.tensor(class_weights(targets, targets.max() + 1), dtype=torch.float32)
        self.training, self.validation = training, validation
        self.steps_per_epoch = math.ceil(len(training) / self.batch_size)

    def by_length(self, places: Array) -> list[Array]:
        ordered = places[np.argsort(self.widths[places], kind="stable")]
        return np.split(ordered, range(self.batch_size, len(ordered), self.batch_size))

    def batch(self, places: Array) -> Batch:
        arrays = collate([self.rows[place] for place in places]) | {"targets": self.targets[places]}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        run = self.batch_size * SORTED_BATCHES
        runs = np.split(rng.permutation(self.training), range(run, len(self.training), run))
        groups = [group for each in runs for group in self.by_length(each)]
        return (self.batch(groups[place]) for place in rng.permutation(len(groups)))

    def loss(self, network: Network, batch: Batch) -> Tensor:
        logits, targets = network(batch)["logits"], batch["targets"]
        losses = nn.functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        return (losses * self.weights.to(targets.device)[targets]).mean()

    @torch.no_grad()
    def features(self, network: TextClassifier, places: Array) -> tuple[Tensor, Tensor]:
        """What the head reads for these items, and their targets."""
        batches = [to_device(self.batch(group), network) for group in self.by_length(places)]
        found = torch.cat([network.eval().features(batch) for batch in batches])
        return found, torch.cat([batch["targets"] for batch in batches])

    def validate(self, network: Network) -> dict[str, float] | None:
        if not len(self.validation):
            return None
        logits, targets, _ = self.calibrated(network)
        loss = nn.functional.cross_entropy(logits, targets).item()
        return {"loss": loss, "accuracy": (logits.argmax(1) == targets).float().mean().item()}

    @torch.no_grad()
    def calibrated(self, network: Network) -> tuple[Tensor, Tensor, float]:
        """Validation logits at their best temperature, so overconfidence alone stops nothing."""
        assert isinstance(network, TextClassifier)
        features, targets = self.features(network, self.validation)
        logits, targets = network.head(features).cpu(), targets.cpu()
        temperature = fit_temperature(logits.numpy(), targets.numpy())
        return logits / temperature, targets, temperature


def fit_head(head: nn.Linear, features: Tensor, targets: Tensor) -> None:
    """Logistic regression. A random head's first gradients would undo the pretraining."""
    centre = features.mean(0)
    spread = (features - centre).norm(dim=1).mean().clamp(min=1e-6)
    inputs = (features - centre) / spread
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = 0.05 * head.weight.square().sum() / len(inputs)
        total = nn.functional.cross_entropy(head(inputs), targets) + penalty
        torch.autograd.backward(total)
        return total

    optimizer.step(loss)
    with torch.no_grad():
        head.weight.div_(spread)
        head.bias.sub_(head.weight @ centre)


class TextRun:
    """One training run, set up and ready: the split, the tokens and the first weights."""

    def __init__(
        self,
        file: Path,
        reading: Reading,
        settings: Settings,
        overrides: Mapping[str, Any],
        base: str | None,
    ) -> None:
        self.file, self.data = file, texts.read_labelled_texts(file, reading)
        items = self.data.items
        progress.print("\n".join(self.data.notes))
        if not items:
            raise InputError(f"{file} has no row with both a text and a label.")
        labels, targets = encode_labels(self.data.labels)
        recipe = FINE_TUNING if base else FROM_SCRATCH
        config = override(override(recipe, settings["training"]), overrides)
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(targets))
        training, validation = stratified_split(targets, share, config.seed)

        torch.manual_seed(config.seed)
        self.start = start_text_model(base, [items[place] for place in training], labels, settings)
        self.network, task = self.start.network, self.start.task
        targets = np.array([task.contract.labels.index(label) for label in labels])[targets]
        rows = [cast(Rows, task.prepare(item, Options()).rows) for item in items]
        self.objective = TextObjective(rows, targets, training, validation, config.batch_size)
        limit = task.contract.max_tokens
        if cut := int((self.objective.widths == limit).sum()):
            progress.print(f"{cut} text(s) fill the model's {limit} tokens; the rest is cut.")

        enough = min(MOST_EPOCHS, FEWEST_STEPS // self.objective.steps_per_epoch)
        epochs = max(recipe.epochs, enough)
        defaults: dict[str, float] = {"epochs": epochs, "patience": max(2, epochs // 2)}
        if base:  # wider encoders need smaller steps
            narrowness = min(1, TUNED_WIDTH / self.network.config.encoder.width)
            defaults["learning_rate"] = recipe.learning_rate * narrowness**1.5
        self.config = override(override(recipe, defaults | settings["training"]), overrides)
        self.fits_head = bool(base) and self.start.new_head

    def run(self, out: Path) -> Bundle:
        network, task, objective = self.network, self.start.task, self.objective
        if self.fits_head:
            progress.print("Fitting a new head on the frozen encoder")
            some = np.random.default_rng(self.config.seed).permutation(objective.training)
            fit_head(network.head, *objective.features(network, some[:HEAD_ITEMS]))
        history = fit(network, objective, self.config, checkpoint=out)

        holdout = None
        if len(held := objective.validation):
            contract = override(task.contract, {"temperature": objective.calibrated(network)[2]})
            task = TextTask(contract, tokenizer=task.tokenizer)
            items, labels = self.data.items, self.data.labels
            holdout = LabelledHoldout([items[at] for at in held], [labels[at] for at in held])
        record = history.describe(self.config)
        record |= {"file": self.file.name, "items": len(objective.training)}
        source = self.start.source
        return export_bundle(network, task, out, holdout=holdout, training=record, source=source)

    def check(self, test: Path | None, reading: Reading) -> list[Finding]:
        items = named_items(self.data)
        splits = {
            "training": [items[place] for place in self.objective.training],
            "validation": [items[place] for place in self.objective.validation],
        }
        if test:
            splits["test"] = named_items(texts.read_labelled_texts(test, reading))
        learning = check_learning(self.network, self.objective, self.config)
        return [*check_duplicates(splits), *learning]


def named_items(data: texts.LabelledTexts) -> list[Item]:
    return [
        Item(brief(item["text"]), (item["text"], item.get("pair")), label)
        for item, label in zip(data.items, data.labels, strict=True)
    ]
