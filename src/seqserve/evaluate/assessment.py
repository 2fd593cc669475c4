"""One model's results on rows whose right answers are known, for `evaluate` and `compare`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..runtime.bundle import Bundle
from ..runtime.plan import Rows
from ..task import Runner, Scores, Task

if TYPE_CHECKING:
    import pyarrow as pa


class Holdout(ABC):
    """Items whose right answers are known."""

    @abstractmethod
    def sample(self, task: "Task", count: int) -> list[Rows]:
        """The graph's inputs for at most `count` items, spread over the whole: a row each."""

    @abstractmethod
    def score(self, model: Runner) -> Scores:
        """What `evaluate --json` prints: the scores, with the baselines beside them."""

    @abstractmethod
    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        """How INT8 is measurably worse, as in "accuracy falls from 0.95 to 0.91", or None."""


class Assessment:
    """As it is, it has a holdout's scores alone. A route's judge gives one with more."""

    def __init__(self, holdout: Holdout, model: Runner) -> None:
        self.holdout, self.model = holdout, model

    @cached_property
    def scores(self) -> Scores:
        """Over all rows, with the baselines beside them."""
        return self.holdout.score(self.model)

    def details(self) -> Scores:
        """The scores of each series, step or class: lists of records, under `by_...`."""
        return {}

    def rows(self, *, spelled: bool) -> Iterator["pa.Table"]:
        """Each answer beside the right one. With `spelled`, times are strings."""
        raise InputError("These scores have no rows of answers to write. Leave out --output.")


class Comparable(Assessment, ABC):
    """Its rows fall into clusters that are about independent, and a bootstrap draws whole ones."""

    higher_is_better = False  # of every score that `weighted` gives
    counted = "items"  # the key of `scores` that says how much was scored
    member = "items"  # what `losses` has one value for
    cluster = "items"

    @property
    @abstractmethod
    def losses(self) -> Floats:
        """One for each series or item; NaN where nothing was scored."""

    @property
    @abstractmethod
    def clusters(self) -> int: ...

    @abstractmethod
    def weighted(self, weights: Floats) -> dict[str, float]:
        """The scores if each cluster counted this often, the deciding one first. May be NaN."""

    def caveats(self) -> list[str]:
        """What a reader of the bootstrap's intervals should know."""
        return []


@dataclass(frozen=True)
class Entrant:
    """One of the models in a comparison."""

    name: str
    bundle: Bundle
    task: Task


@dataclass(frozen=True)
class SharedRows:
    """The same rows for each model of a comparison."""

    holdouts: Sequence[Holdout]
    notes: list[str]  # on which models may have trained on them
    trained_on: list[str]  # the models that are known to have


def as_records(columns: Mapping[str, Array | Sequence[Any]]) -> list[Scores]:
    """Columns as the rows of a JSON list, with None for NaN."""
    lists = (each if isinstance(each, Sequence) else each.tolist() for each in columns.values())
    cells = ([cell if cell == cell else None for cell in each] for each in lists)
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def warn_of_overlap(names: Sequence[str]) -> str:
    return f"{', '.join(names)} trained on these rows, which flatters the scores."


def unknown_training(names: Sequence[str]) -> str:
    return f"It cannot be told whether {', '.join(names)} trained on these rows."
