"""What every trainer does and gives, and `--check`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from seqserve.cli.printing import describe_scores
from seqserve.core.arrays import Array
from seqserve.core.console import progress, results
from seqserve.evaluate.scoring import Holdout, read_holdout
from seqserve.io.table import quote_names
from seqserve.model import load
from seqserve.runtime.bundle import Bundle, read_learned
from seqserve.task import Task

from ..export.bundle import export_bundle
from ..models.network import Network
from .job import Job, TrainingConfig, override
from .loop import (
    Batch,
    DivergedError,
    Objective,
    TrainingLog,
    TrainingState,
    clear_resume_files,
    fit,
    to_device,
)

UPDATES, UPDATES_BETWEEN_LOOKS = 200, 10
LEARNED_SHARE = 0.95  # of a classifier's batch
LEARNED_LOSS = 0.5  # of the first loss, for any other model


@dataclass
class Trained:
    """A finished network, and all else that its bundle needs. It can be pickled."""

    network: Network
    task: Task  # calibrated
    config: TrainingConfig
    log: TrainingLog
    facts: dict[str, Any]  # about the data, for the manifest's `training`
    holdout: Holdout | None  # validation data, on which export chooses the precision
    learned: Array | None = None  # digests of all that it trained or calibrated on
    source: dict[str, Any] | None = None  # where the first weights came from
    parent: Bundle | None = None  # the version that it started from, and whose data it has learned

    def __post_init__(self) -> None:
        self.inherited = read_learned(self.parent) if self.parent else None  # its folder may go

    def export(self, out: Path, *, promote: bool = False) -> Bundle:
        """Adds a verified version to `out` (`MODELS/NAME`)."""
        log, parent, config = self.log, self.parent, self.config.model_dump(mode="json")
        training = {"config": config, "history": log.epochs, "best_epoch": log.best_epoch}
        if parent:
            training["parent"] = f"{parent.name}/{parent.version}"
        bundle = export_bundle(
            self.network,
            self.task,
            out,
            holdout=self.holdout,
            training=training | self.facts,
            source=self.source,
            learned=self.learned,
            inherited=self.inherited,
            promote=promote,
        )
        clear_resume_files(out)
        return bundle


class Finding(NamedTuple):
    subject: str
    found: str
    advice: str = ""  # only a problem has any


class Item(NamedTuple):
    name: str
    content: Hashable
    label: str | None = None


class Trainer(ABC):
    """One training run. Its constructor reads and splits the data, and sets the attributes below.

    A new kind of model needs a subclass, and an `Objective` that gives its batches and its loss.
    """

    job: Job
    network: Network
    objective: Objective[Any]
    config: TrainingConfig
    source: dict[str, Any] | None = None  # where the first weights came from

    @abstractmethod
    def train(self) -> Trained:
        """Fits and calibrates `network`."""

    def check_test(self, task: Task) -> None:
        """Refuses a test file that could not be scored, before any time goes into training."""
        if self.job.test:
            read_holdout(task, self.job.test, self.job.test_reading)

    def fit(self, objective: Objective[Any], **changes: float) -> TrainingLog:
        """Runs one stage of training, with `changes` to its settings. It can be resumed."""
        return fit(self.network, objective, override(self.config, changes), self.job.out)

    def conclude(
        self,
        task: Task,
        log: TrainingLog,
        facts: dict[str, Any],
        holdout: Holdout | None,
        learned: Array,
    ) -> Trained:
        facts, source, parent = {"file": self.job.name} | facts, self.source, self.job.parent
        return Trained(
            self.network, task, self.config, log, facts, holdout, learned, source, parent
        )

    def run(self, promote: bool = False) -> Bundle:
        """Trains, and adds a verified version to the job's `out`."""
        assert self.job.out
        return self.train().export(self.job.out, promote=promote)

    def run_command(self, *, check: bool, promote: bool) -> None:
        """Runs `--check`, or else trains and prints the scores."""
        if check:
            self.check()
            return
        bundle = self.run(promote)
        if validated := bundle.manifest.validation_scores:
            progress.print(f"On the validation part:\n{describe_scores(validated)}")
        results.print(bundle.folder)
        self.print_test_scores(bundle)

    def print_test_scores(self, bundle: Bundle) -> None:
        if self.job.test:
            model = load(bundle.folder)
            scores = read_holdout(model.task, self.job.test, self.job.test_reading).score(model)
            results.print(describe_scores(scores | {"precision": model.session.precision}))

    def check_data(self) -> list[Finding]:
        return []

    def check(self) -> None:
        """Prints what is wrong with the data or the model. It spoils the weights."""
        findings = self.check_data() + check_learning(self.network, self.objective, self.config)
        for each in findings:
            results.print(f"{'PROBLEM' if each.advice else 'ok':<8}{each.subject}: {each.found}")
            if each.advice:
                results.print(f"{'':<8}{each.advice}")
        problems = sum(bool(each.advice) for each in findings)
        results.print(f"Problems found: {problems or 'none'}. Leave out --check to train.")


def problem_if(subject: str, found: str, advice: str) -> Finding:
    """Reports a problem if anything was found, and otherwise that there is none."""
    return Finding(subject, found, advice) if found else Finding(subject, "none")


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


def check_learning(
    network: Network, objective: Objective[Any], config: TrainingConfig
) -> list[Finding]:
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
