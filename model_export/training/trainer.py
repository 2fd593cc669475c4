"""The interface of every trainer, and the steps that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seqserve.encoder.classify.judging.learned import item_digests
from seqserve.io.options import Reading, Source
from seqserve.routes.task import Holdout, Task
from seqserve.runtime.bundle import Bundle

from ..export.bundle import export_bundle
from ..models.network import Network
from ..report.page import write_report
from .checks import Finding, check_learning
from .loop import Objective, TrainingLog
from .resume import clear_resume_files
from .settings import TrainingConfig

TestFile = tuple[Path, Reading]


def source_name(table: Source) -> str:
    """What messages and the manifest call the training data."""
    return table.name if isinstance(table, Path) else "a data frame"


@dataclass(frozen=True)
class Trained:
    """What a bundle needs besides the network."""

    task: Task  # calibrated
    holdout: Holdout | None  # validation data, on which export chooses the precision
    log: TrainingLog
    facts: dict[str, Any]  # about the data, for the manifest's `training`


class Trainer(ABC):
    """One training run. Its constructor splits the data and sets the attributes below.

    A new kind of model needs a subclass, and an `Objective` that gives its batches and its loss.
    """

    network: Network
    objective: Objective
    config: TrainingConfig
    source: dict[str, Any] | None = None  # where the first weights came from

    @abstractmethod
    def train(self, out: Path) -> Trained:
        """Fits and calibrates `network`. An interrupted run keeps its progress in `out`."""

    def check_data(self, test: TestFile | None) -> list[Finding]:
        return []

    def check(self, test: TestFile | None = None) -> list[Finding]:
        """`--check`. It spoils the weights, so the trainer cannot be run afterwards."""
        return self.check_data(test) + check_learning(self.network, self.objective, self.config)

    def learned_items(self) -> Iterable[object] | None:
        """All that it trains or calibrates on, as a holdout would have them; None if unknown."""
        return None

    def exporter(self, trained: Trained) -> Callable[[Path], Bundle]:
        """A function that adds a verified version to `MODELS/NAME`, and can be pickled."""
        items = self.learned_items()
        return partial(
            export_bundle,
            self.network,
            trained.task,
            holdout=trained.holdout,
            training=trained.log.describe(self.config) | trained.facts,
            source=self.source,
            learned=None if items is None else np.unique(item_digests(items)),
            report=write_report,
        )

    def run(self, out: Path) -> Bundle:
        """Trains, and adds a verified version to `out` (`MODELS/NAME`)."""
        bundle = self.exporter(self.train(out))(out)
        clear_resume_files(out)
        return bundle
