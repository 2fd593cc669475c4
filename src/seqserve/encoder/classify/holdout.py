"""Items with known labels."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError, brief
from ...io.cells import loose
from ...routes.route import Route
from ...routes.task import Holdout, Runner, Scores, Task
from ...runtime.plan import Rows
from .scores import Outcome

# INT8 does harm when a score falls by more than this, and by more than one item's worth.
ALLOWED_FALL = {"accuracy": 0.005, "macro_f1": 0.02}


class ItemHoldout(Holdout):
    """Its items are as a request would give them."""

    def __init__(self, items: Sequence[object]) -> None:
        if len(items) == 0:
            raise InputError("There are no labelled items to score. Give a file that has some.")
        self.items = items

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_outcomes"}

    @cached_property
    def _outcomes(self) -> WeakKeyDictionary[Runner, Any]:
        """What each model answered."""
        return WeakKeyDictionary()

    def spread(self, count: int) -> list[object]:
        """At most `count` items, from the first to the last."""
        places = np.linspace(0, len(self.items) - 1, min(count, len(self.items)))
        return [self.items[round(place)] for place in places]

    def sample(self, task: Task, count: int) -> list[Rows]:
        return task.first_rows(self.spread(count))


class LabelledHoldout(ItemHoldout):
    """The model's contract must have `labels`.

    Where training went on to learn from these items too, `before_refit` holds the answers from
    before it did.
    """

    def __init__(
        self, items: Sequence[object], labels: Sequence[str], before_refit: Outcome | None = None
    ) -> None:
        super().__init__(items)
        self.labels, self.before_refit = labels, before_refit

    def outcome(self, model: Runner) -> Outcome:
        """Runs each model once, however often it is asked."""
        if model not in self._outcomes:
            known = list(model.task.contract.labels)
            truth = respell(self.labels, known)
            if set(truth).isdisjoint(known):
                raise InputError(
                    f"The file's labels are {brief(order_labels(truth))}, and the model's are "
                    f"{brief(known)}. Spell them as the model does."
                )
            places = {label: place for place, label in enumerate(dict.fromkeys(known + truth))}
            probabilities = np.zeros((len(truth), len(places)))
            probabilities[:, : len(known)] = class_probabilities(model, self.items)
            classes = np.array([places[label] for label in truth])
            self._outcomes[model] = Outcome(self.items, list(places), classes, probabilities)
        return cast(Outcome, self._outcomes[model])

    def score(self, model: Runner) -> Scores:
        outcome = self.outcome(model)
        scores = outcome.scores()
        if unknown := outcome.labels[len(model.task.contract.labels) :]:
            scores["unknown_labels"] = list(unknown)  # their items count as mistakes
        if self.before_refit:
            scores["seen_in_training"] = True
        return scores

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        if (fp32["accuracy"] - int8["accuracy"]) * len(self.items) < 1.5:
            return None
        for name, allowed in ALLOWED_FALL.items():
            if fp32[name] - int8[name] > allowed:
                return f"{name} falls from {fp32[name]:.3f} to {int8[name]:.3f}"
        return None


class Answerer(Runner, Protocol):
    """A runner that knows the route of its task."""

    @property
    def main_route(self) -> Route: ...


def answered(model: Runner, items: Sequence[object]) -> Iterator[tuple[Array, Any]]:
    """The groups of answers, each with its places among the items. A bad item is an error."""
    route = cast(Answerer, model).main_route
    for inputs in model.task.parse_in_pieces(items):
        answers = model.run(route.plan(model.task, inputs, route.options()))
        inputs.roster.raise_first()
        yield from ((inputs.roster.first + group.places, group) for group in answers.groups)


def class_probabilities(model: Runner, items: Sequence[object]) -> Floats:
    """[items, classes]."""
    found = np.empty((len(items), len(model.task.contract.labels)))
    for places, group in answered(model, items):
        found[places] = group.probabilities
    return found


def order_labels(labels: Iterable[str]) -> list[str]:
    """The distinct labels, with "2" before "10"."""
    return sorted(set(labels), key=lambda label: (loose(label), label))


def respell(labels: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each label as the model spells it, where exactly one of the model's matches."""
    matches: dict[tuple[float, str], list[str]] = {}
    for label in known:
        matches.setdefault(loose(label), []).append(label)
    found = {label: matches.get(loose(label), []) for label in set(labels)}
    return [found[label][0] if len(found[label]) == 1 else label for label in labels]
