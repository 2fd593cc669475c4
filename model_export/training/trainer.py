"""The interface of every trainer, and the steps that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seqserve.core.arrays import Array
from seqserve.evaluate.learned import digest_items
from seqserve.evaluate.scoring import Holdout
from seqserve.io.options import Reading, Source
from seqserve.runtime.bundle import Bundle, holds_bundle, read_learned
from seqserve.served import open_served
from seqserve.task import Runner, Task

from ..export.bundle import export_bundle
from ..models.network import Network
from ..report.page import write_report
from .checks import Finding, check_learning
from .loop import Objective, TrainingLog, clear_resume_files
from .settings import TrainingConfig
from .targets import Targets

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

    def learned_items(self) -> Iterable[object] | None:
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
            report=write_report,
        )

    def run(self, out: Path, *, promote: bool = False) -> Bundle:
        """Trains, and adds a verified version to `out` (`MODELS/NAME`)."""
        bundle = self.exporter(self.train(out))(out, promote=promote)
        clear_resume_files(out)
        return bundle


def open_parent(base: str | None) -> Bundle | None:
    """Opens what `--from` names, if that is one of our models and not a checkpoint."""
    return open_served(base) if base and holds_bundle(Path(base)) else None
