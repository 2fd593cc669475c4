"""The interface of every trainer, the steps that they share, and `--check`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.core.console import results
from seqserve.core.items import Examples
from seqserve.evaluate.items import digest_items
from seqserve.evaluate.scoring import Holdout
from seqserve.io.options import Reading, Source
from seqserve.io.table import quote_names
from seqserve.runtime.bundle import Bundle, holds_bundle, read_learned
from seqserve.served import open_served
from seqserve.task import Runner, Task

from ..export.bundle import export_bundle
from ..models.network import Network
from .loop import (
    Batch,
    DivergedError,
    Objective,
    TrainingLog,
    TrainingState,
    clear_resume_files,
    to_device,
)
from .settings import TrainingConfig, override
from .targets import Targets

UPDATES, UPDATES_BETWEEN_LOOKS = 200, 10
LEARNED_SHARE = 0.95  # of a classifier's batch
LEARNED_LOSS = 0.5  # of the first loss, for any other model


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str = ""  # only a problem has any


def problem_if(subject: str, found: str, advice: str) -> Finding:
    """Reports a problem if anything was found, and otherwise that there is none."""
    return Finding(subject, found, advice) if found else Finding(subject, "none")


@dataclass(frozen=True)
class Item:
    name: str
    content: Hashable
    label: str | None = None


def print_findings(findings: Sequence[Finding]) -> None:
    for each in findings:
        results.print(f"{'PROBLEM' if each.advice else 'ok':<8}{each.subject}: {each.found}")
        if each.advice:
            results.print(f"{'':<8}{each.advice}")
    problems = sum(bool(each.advice) for each in findings)
    results.print(f"Problems found: {problems or 'none'}. Leave out --check to train.")


def check_duplicates(splits: Mapping[str, Sequence[Item]]) -> list[Finding]:
    """Finds equal items in two splits, and equal items with different labels."""
    shared = []
    for (first, known), (second, items) in combinations(splits.items(), 2):
        names = {item.content: item.name for item in known}
        pairs = [f"{each.name} = {names[each.content]}" for each in items if each.content in names]
        if pairs:
            examples = quote_names(pairs, 3)
            shared.append(f"{len(pairs):,} {second} item(s) are in {first} too ({examples})")
    firsts: dict[Hashable, Item] = {}
    clashes = [
        f"{item.name} and {firsts[item.content].name}"
        for items in splits.values()
        for item in items
        if firsts.setdefault(item.content, item).label != item.label
    ]
    return [
        problem_if(
            "Duplicates across splits",
            "; ".join(shared),
            "Remove the copies: they make the scores look better than they are.",
        ),
        problem_if(
            "Equal items with different labels",
            f"{len(clashes):,} pair(s): {quote_names(clashes, 3)}" if clashes else "",
            "Correct the labels, or remove these items.",
        ),
    ]


def check_constants(constant: Iterable[str], flag: str) -> Finding:
    """Reports the channels that never change. `flag` is the one that chooses channels."""
    advice = f"They tell the model nothing. Check the sensor, or name the others with {flag}."
    return problem_if("Constant channels", quote_names(constant), advice)


def check_learning(network: Network, objective: Objective, config: TrainingConfig) -> list[Finding]:
    """Overfits one batch, which any working model can. It spoils the network's weights.

    A classifier is judged by its accuracy on the batch's `targets`.
    """
    steady = {"epochs": 2 * UPDATES, "schedule": "step", "warmup": 0, "average": 0}  # one rate
    state = TrainingState(network, objective, override(config, steady))
    torch.manual_seed(config.seed)
    batch = to_device(next(objective.batches(np.random.default_rng(config.seed))), network)
    for update in range(1, UPDATES + 1):
        network.train()
        try:
            state.update([batch])
        except DivergedError:
            gradients = ((name, each.grad) for name, each in network.named_parameters())
            broken = [n for n, each in gradients if each is not None and not each.isfinite().all()]
            found = f"at update {update}, in {quote_names(broken, 3) or 'the loss'}"
            advice = "Lower `learning_rate` under [training], and turn off `mixed_precision`."
            return [Finding("Non-finite gradients", found, advice)]
        if update % UPDATES_BETWEEN_LOOKS == 0:
            with torch.no_grad():
                outputs = objective.predict(network.eval(), batch)
            findings = judge_overfit(outputs, batch, state.losses)
            if not any(each.advice for each in findings):
                break
    return [Finding("Non-finite gradients", "none"), *findings]


def judge_overfit(outputs: Batch, batch: Batch, losses: Sequence[float]) -> list[Finding]:
    found = f"the loss went from {losses[0]:.3g} to {losses[-1]:.3g} in {len(losses)} updates"
    if "logits" in outputs and batch["targets"].ndim == 1:  # one class for each item
        predicted, targets = outputs["logits"].argmax(1), batch["targets"]
        right = int((predicted == targets).sum())
        found += f", with {right} of {len(targets)} right"
        learned = right >= LEARNED_SHARE * len(targets)
        constant = len(predicted.unique()) == 1 < len(targets.unique())
    else:
        learned = losses[-1] <= LEARNED_LOSS * losses[0]
        constant = all(len(each) > 1 and each.allclose(each[:1]) for each in outputs.values())
    return [
        Finding(
            "Overfitting a tiny subset",
            found,
            "" if learned else "Look for wrong labels, then try another `learning_rate`.",
        ),
        problem_if(
            "Constant predictions",
            "every item gets the same answer" if constant else "",
            "Check that the items differ, and that the right columns were read.",
        ),
    ]


TestFile = tuple[Path, Reading]


def source_name(table: Source) -> str:
    """Names the training data, for messages and the manifest."""
    return table.name if isinstance(table, Path) else "a data frame"


@dataclass(frozen=True)
class Trained:
    """What a bundle needs besides the network."""

    task: Task  # calibrated
    holdout: Holdout | None  # validation data, on which export chooses the precision
    log: TrainingLog
    facts: dict[str, Any]  # about the data, for the manifest's `training`
    before_refit: Runner | None = None  # a forecaster that has not learned `holdout` yet


class Trainer(ABC):
    """One training run. Its constructor splits the data and sets the attributes below.

    A new kind of model needs a subclass, and an `Objective` that gives its batches and its loss.
    """

    network: Network
    objective: Objective
    config: TrainingConfig
    source: dict[str, Any] | None = None  # where the first weights came from
    parent: Bundle | None = None  # the version that it started from, and whose data it has learned

    @abstractmethod
    def train(self, out: Path) -> Trained:
        """Fits and calibrates `network`. An interrupted run keeps its progress in `out`."""

    def check_data(self, test: TestFile | None) -> list[Finding]:
        return []

    def check(self, test: TestFile | None = None) -> list[Finding]:
        """Runs `--check`. It spoils the weights, so the trainer cannot be run afterwards."""
        return self.check_data(test) + check_learning(self.network, self.objective, self.config)

    def learned_items(self) -> Examples | None:
        """Lists all that it trains or calibrates on, as a holdout would. None if unknown."""
        return None

    def digest_learned(self) -> Array | None:
        items = self.learned_items()
        return None if items is None else digest_items(items)

    def list_trained_labels(self, task: Task) -> list[str]:
        """Lists the labels that the data has. A head that was kept with `--from` may have more."""
        targets = getattr(self, "targets", None)
        if not isinstance(targets, Targets):
            return list(task.contract.labels)
        places = np.nonzero(targets.values)[1] if targets.multi_label else targets.values
        return [targets.names[place] for place in np.unique(places)]

    def exporter(self, trained: Trained) -> Callable[..., Bundle]:
        """Gives `export_bundle` with all but `out` and `promote` filled in. It can be pickled."""
        training = trained.log.describe(self.config) | trained.facts
        if self.parent:
            training["parent"] = f"{self.parent.name}/{self.parent.version}"
        if trained.task.serves == "classifier":
            training["labels"] = self.list_trained_labels(trained.task)
        return partial(
            export_bundle,
            self.network,
            trained.task,
            holdout=trained.holdout,
            training=training,
            source=self.source,
            learned=self.digest_learned(),
            inherited=read_learned(self.parent) if self.parent else None,
            before_refit=trained.before_refit,
        )

    def run(self, out: Path, *, promote: bool = False) -> Bundle:
        """Trains, and adds a verified version to `out` (`MODELS/NAME`)."""
        bundle = self.exporter(self.train(out))(out, promote=promote)
        clear_resume_files(out)
        return bundle


def open_parent(base: str | None) -> Bundle | None:
    """Opens what `--from` names, if that is one of our models and not a checkpoint."""
    return open_served(base) if base and holds_bundle(Path(base)) else None
