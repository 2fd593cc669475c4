"""Items with known sets of labels, and how good a multi-label model's answers are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError, brief
from ...io.label_sets import split_labels
from ...routes.task import Runner, Scores
from .holdout import ItemHoldout, class_probabilities, order_labels, respell

# INT8 does harm when a score falls by more than this, and by more than one label's worth.
ALLOWED_FALL = {"micro_f1": 0.01, "macro_f1": 0.03}


@dataclass(frozen=True)
class SetOutcome:
    labels: Sequence[str]
    truth: Array  # bool [items, labels]
    chosen: Array  # the same, as the model answered

    def by_label(self) -> tuple[Floats, Floats, Floats]:
        """Precision, recall and F1, each [labels]; 0 where they are undefined."""
        hits = (self.truth & self.chosen).sum(0)
        actual, claimed = self.truth.sum(0), self.chosen.sum(0)
        return hits / claimed.clip(1), hits / actual.clip(1), 2 * hits / (actual + claimed).clip(1)

    def f1_scores(self) -> dict[str, float]:
        """Macro F1 is over the labels that occur or are chosen. `accuracy` counts whole sets."""
        truth, chosen = self.truth, self.chosen
        present = (truth | chosen).any(0)
        return {
            "macro_f1": float(self.by_label()[2][present].sum() / max(1, present.sum())),
            "micro_f1": float(2 * (truth & chosen).sum() / max(1, truth.sum() + chosen.sum())),
            "accuracy": float((truth == chosen).all(1).mean()),
        }

    def scores(self) -> Scores:
        everything = SetOutcome(self.labels, self.truth, np.ones_like(self.truth))
        baselines = {"every_label": everything.f1_scores()}
        return {**self.f1_scores(), "items": len(self.truth), "baselines": baselines}


def membership(sets: Sequence[Sequence[str]], labels: Sequence[str]) -> Array:
    """bool [items, labels]."""
    places = {label: place for place, label in enumerate(labels)}
    found = np.zeros((len(sets), len(labels)), bool)
    items = np.arange(len(sets)).repeat([len(each) for each in sets])
    found[items, [places[label] for each in sets for label in each]] = True
    return found


class LabelSetHoldout(ItemHoldout):
    """Where training went on to learn from these items, `before_refit` has the earlier answers."""

    def __init__(
        self, items: Sequence[object], cells: Sequence[str], before_refit: SetOutcome | None = None
    ) -> None:
        super().__init__(items)
        self.sets, self.before_refit = list(map(split_labels, cells)), before_refit

    def outcome(self, model: Runner) -> SetOutcome:
        """Runs each model once. Labels that it does not know come last, and count as missed."""
        if model not in self._outcomes:
            known = list(model.task.contract.labels)
            given = order_labels(label for each in self.sets for label in each)
            meant = dict(zip(given, respell(given, known), strict=True))
            if given and set(known).isdisjoint(meant.values()):
                raise InputError(
                    f"The file's labels are {brief(given)}, and the model's are {brief(known)}. "
                    "Spell them as the model does."
                )
            labels = list(dict.fromkeys([*known, *meant.values()]))
            truth = membership([[meant[label] for label in each] for each in self.sets], labels)
            chosen = np.zeros_like(truth)
            shares = class_probabilities(model, self.items)
            chosen[:, : len(known)] = shares >= model.task.contract.thresholds
            self._outcomes[model] = SetOutcome(labels, truth, chosen)
        return cast(SetOutcome, self._outcomes[model])

    def score(self, model: Runner) -> Scores:
        outcome = self.outcome(model)
        scores = outcome.scores()
        if unknown := outcome.labels[len(model.task.contract.labels) :]:
            scores["unknown_labels"] = list(unknown)
        return scores | {"seen_in_training": True} if self.before_refit else scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if (fp32["micro_f1"] - int8["micro_f1"]) * sum(map(len, self.sets)) < 1.5:
            return None
        for name, allowed in ALLOWED_FALL.items():
            if fp32[name] - int8[name] > allowed:
                return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
        return None
