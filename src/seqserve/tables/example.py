"""One sequence from a file, and the windows of a long one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..data.arrays import Array, Floats
from ..data.errors import InputError


@dataclass(frozen=True, slots=True)
class Example:
    values: Floats  # [steps, channels]; NaN is missing
    label: str | None = None
    id: str | None = None
    channels: tuple[str, ...] | None = None  # where the file names them
    step_labels: Array | None = None  # [steps] of str or None, where the label changes over time
    sample_rate: int | None = None
    recording: int | None = None  # for a window: which sequence it was cut from, and where
    start: int = 0

    def item(self) -> dict[str, Any]:
        """As a request would send it."""
        return {"values": self.values, "id": self.id}


@dataclass(frozen=True, slots=True)
class Expected:
    """What the caller knows, which settles layouts that a file alone leaves open."""

    labelled: bool = True
    channels: tuple[str, ...] = ()  # this and the rest come from a model
    labels: tuple[str, ...] = ()
    steps: int | None = None  # where all of its training items had one length
    columns: Mapping[str, str] = field(default_factory=dict)  # --label, --id and --time in training
    tell: Callable[[str], object] = lambda note: None  # hears how the file was understood


def windows(example: Example, number: int, size: int, stride: int) -> Iterator[Example]:
    """Views of a recording. Where labels change, a window takes that of its last step."""
    steps = len(example.values)
    size = min(size, steps)
    for start in range(0, steps - size + 1, stride):
        end = start + size
        label = example.label if example.step_labels is None else example.step_labels[end - 1]
        span = f"{start}-{end}"
        yield replace(
            example,
            values=example.values[start:end],
            label=label,
            id=span if example.id is None else f"{example.id}:{span}",
            step_labels=None,
            recording=number,
            start=start,
        )


def label_text(label: object) -> str:
    """A label that was stored as a number, as people write it: 2.0 is "2"."""
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def regression_error(where: object) -> InputError:
    return InputError(
        f"{where} is a regression file: its targets are numbers, not classes. "
        "Group the targets into classes, or give a file with class labels."
    )
