"""`--check`: finds what would spoil a training run, and says what to do about it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch

from seqserve.core.console import results
from seqserve.io.table import listed

from ..models.network import Network
from .loop import Batch, DivergedError, Objective, TrainingState, to_device
from .settings import TrainingConfig, override

UPDATES, UPDATES_BETWEEN_LOOKS = 200, 10
LEARNED_SHARE = 0.95  # of a classifier's batch
LEARNED_LOSS = 0.5  # of the first loss, for any other model


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    advice: str = ""  # only a problem has any


def problem_if(subject: str, found: str, advice: str) -> Finding:
    """A problem if anything was found."""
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
            examples = listed(pairs, 3)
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
            f"{len(clashes):,} pair(s): {listed(clashes, 3)}" if clashes else "",
            "Correct the labels, or remove these items.",
        ),
    ]


def check_constants(constant: Iterable[str], flag: str) -> Finding:
    """Reports the channels that never change. `flag` is the one that chooses channels."""
    advice = f"They tell the model nothing. Check the sensor, or name the others with {flag}."
    return problem_if("Constant channels", listed(constant), advice)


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
            found = f"at update {update}, in {listed(broken, 3) or 'the loss'}"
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
