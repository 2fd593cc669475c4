"""What stands between a user's items and a graph, for each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from ..data.errors import BundleError
from ..data.record import Record
from ..runtime.plan import Plan
from ..tables.options import Reading, Source

if TYPE_CHECKING:
    from ..model import Model

# Stored in manifests, so the names on the left never change.
TASKS = {
    "series_classifier": "classify.series:SeriesTask",
    "text_classifier": "classify.text:TextTask",
    "image_classifier": "classify.image:ImageTask",
    "forecaster": "forecast.trained:TrainedTask",
    "chronos": "forecast.chronos:ChronosTask",
}

Route = Literal["classify", "forecast"]
Scores = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Options:
    """A request's options. They travel with each item, never with a batch."""

    top_k: int | None = None
    explain: bool = False
    truncate: bool = True  # False refuses an item that is longer than the model reads
    horizon: int | None = None
    quantiles: tuple[float, ...] | None = None


class Holdout(ABC):
    """Items whose right answers are known."""

    @abstractmethod
    def sample(self, count: int) -> Sequence[object]:
        """At most `count` request items, spread over the whole."""

    @abstractmethod
    def score(self, model: "Model") -> Scores:
        """What `evaluate --json` prints: the scores, with the baselines beside them."""

    @abstractmethod
    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        """How INT8 is measurably worse, as in "accuracy falls from 0.95 to 0.91", or None."""


class Task(ABC):
    """Prepares and finishes items. Training, the commands and the service all go through it."""

    kind: ClassVar[str]
    route: ClassVar[Route]
    field: ClassVar[Literal["sequences", "texts", "images"]]
    Contract: ClassVar[type[Record]]

    def __init__(self, contract: Any, folder: Path | None = None) -> None:
        """`folder` holds the task's own files, such as a tokenizer."""
        self.contract = contract

    def save(self, folder: Path) -> None:  # noqa: B027
        """Writes the files that `__init__` reads."""

    @abstractmethod
    def prepare(self, item: object, options: Options) -> Plan:
        """Validates one item. An `InputError` from here does not name the item: the caller does."""

    @abstractmethod
    def probes(self) -> list[object]:
        """Made-up items of several lengths, as plain JSON, for warm-up and checks without data."""

    @abstractmethod
    def read_items(self, source: Source, reading: Reading) -> Iterator[object]:
        """The items in a file, a data frame, or the body of a `text/csv` request."""

    @abstractmethod
    def read_holdout(self, path: Path, reading: Reading) -> Holdout: ...


def open_task(kind: str, contract: dict[str, Any], folder: Path) -> Task:
    if kind not in TASKS:
        raise BundleError(f"{folder} holds a {kind!r} model. Upgrade seqserve to open it.")
    task = resolve_name(f"{__package__}.{TASKS[kind]}")
    return cast(Task, task(task.Contract.model_validate(contract), folder))
