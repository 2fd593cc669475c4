"""One sequence from a file, and what its reader is told beforehand."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...core.arrays import Floats
from ...core.errors import InputError
from ...core.items import Id
from ..cells import Tell


@dataclass(frozen=True, slots=True)
class Example:
    values: Floats  # [steps, channels]; NaN is missing
    label: str | None = None
    id: Id = None
    channels: tuple[str, ...] | None = None  # where the file names them
    sample_rate: float | None = None
    recording: int | None = None  # for a window: which sequence it was cut from, and where
    start: int = 0

    def item(self) -> dict[str, Any]:
        """As a request would send it."""
        return {"values": self.values, "id": self.id}


@dataclass(frozen=True, slots=True, kw_only=True)
class Expected:
    """What the caller knows, which settles layouts that a file alone leaves open."""

    labelled: bool = True
    numeric: bool = False  # the labels are numbers to predict, and not classes
    multi_label: bool = False  # an item has any number of labels
    channels: tuple[str, ...] = ()  # this and the next six come from a model
    labels: tuple[str, ...] = ()
    steps: int | None = None  # where all of its training items had one length
    columns: Mapping[str, str] = field(default_factory=dict)  # --label, --id and --time in training
    window: int | None = None
    sample_rate: float | None = None
    per_step: bool = False  # a number to predict changes at each step
    encoding: str | None = None
    tell: Tell = lambda note: None  # hears how the file was understood


def check_classes(where: object, expected: Expected) -> None:
    """For a file whose targets are numbers."""
    if expected.labelled and not expected.numeric:
        raise InputError(
            f"{where} is a regression file: its targets are numbers, not classes. "
            "Group the targets into classes, or give a file with class labels."
        )
