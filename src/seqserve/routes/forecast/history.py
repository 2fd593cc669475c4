"""One series as every forecaster takes it: in order, one step a row, with NaN in the holes."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...data.arrays import Array, Floats
from ...data.errors import InputError, brief
from ...data.frequency import IRREGULAR, Frequency, infer_frequency
from ...data.record import Record
from ...data.times import Times
from ...tables.sequences import Form

MAX_SPARSITY = 20  # steps for each row given, once a series has more than `FREE_STEPS`
FREE_STEPS = 2000


class Columns(Record):
    """What each column of a table is for."""

    id: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    targets: tuple[str, ...]
    past: tuple[str, ...] = ()  # covariates that are known up to the origin
    future: tuple[str, ...] = ()  # covariates that are known in advance
    categorical: tuple[str, ...] = ()  # the covariates that hold text
    channels: tuple[str, ...]  # the numeric columns, in the order of an item's unnamed channels


@dataclass(slots=True)
class History:
    """Covariates are float64 with NaN, or objects that are strings or None."""

    targets: Floats  # [steps, channels]
    past: dict[str, Array] = field(default_factory=dict)  # [steps]
    future: dict[str, Array] = field(default_factory=dict)  # [steps, and as many more as known]
    times: Times | None = None
    frequency: Frequency | None = None
    given: Array | None = None  # the steps that had a row; None if all did
    names: tuple[str, ...] | None = None  # of the targets
    form: Form = "flat"
    id: str | int | None = None
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.targets)

    def window(self, start: int, origin: int, ahead: int) -> Self:
        """Steps [start, origin), and what is known in advance of the `ahead` steps after them."""
        return replace(
            self,
            targets=self.targets[start:origin],
            past={name: column[start:origin] for name, column in self.past.items()},
            future={name: column[start : origin + ahead] for name, column in self.future.items()},
            times=self.times and self.times[start:origin],
            given=None,
            warnings=list(self.warnings),
        )

    def channel(self, place: int) -> str:
        """A target, for a message."""
        return f"channel {brief(self.names[place] if self.names else place)}"

    def following(self, horizon: int) -> Times | None:
        """The times of the next steps, where they can be told."""
        if not self.times or not self.frequency or (len(self) < 2 and self.frequency == IRREGULAR):
            return None
        return self.frequency.following(self.times, horizon)

    def step_after(self, rows: int) -> int:
        """The step that follows the first `rows` rows of the file."""
        if self.given is None:
            return rows
        return int(self.given[rows]) if rows < len(self.given) else len(self)

    @property
    def rows(self) -> int:
        return len(self if self.given is None else self.given)


def in_order(times: Times) -> Array | None:
    """The order that sorts the times; None if they are sorted. Refuses a repeat."""
    if (times.instants[1:] > times.instants[:-1]).all():
        return None
    order = np.argsort(times.instants, kind="stable")
    repeats = order[1:][times.instants[order[1:]] == times.instants[order[:-1]]]
    if len(repeats):
        raise InputError(
            f"the time {times.label(repeats[0])} appears more than once. Keep one row for each "
            "time, or give times their offsets where a clock change repeats an hour."
        )
    return order


def choose_frequency(times: Times, expected: Frequency | None) -> Frequency | None:
    """`expected` where the sorted times fit it, else their own."""
    if expected is not None and (positions := expected.positions(times)) is not None:  # noqa: SIM102
        if len(times) == 1 or (np.diff(positions) == 1).any():
            return expected
    return infer_frequency(times)


def rearranged(
    history: History, steps: int, source: Array | slice, places: Array | slice
) -> History:
    """A history of `steps` steps that has the rows `source` at `places`, and holes elsewhere."""

    def move(column: Array) -> Array:
        blank = None if column.dtype == object else np.nan
        moved = np.full((steps, *column.shape[1:]), blank, column.dtype)
        moved[places] = column[: len(history)][source]
        return np.concatenate([moved, column[len(history) :]])

    return replace(
        history,
        targets=move(history.targets),
        past={name: move(column) for name, column in history.past.items()},
        future={name: move(column) for name, column in history.future.items()},
    )


def sort_steps(history: History) -> History:
    if history.times is None or (order := in_order(history.times)) is None:
        return history
    times = history.times[order]
    history = rearranged(history, len(history), order, slice(None))
    history.times = times
    history.warnings.append("The steps were sorted by time.")
    return history


def fill_holes(history: History, frequency: Frequency | None, keep: int | None = None) -> History:
    """Puts a sorted history on its grid. With `keep`, only that many of the newest steps stay."""
    times, history.frequency = history.times, frequency
    if times is None or frequency is None or frequency == IRREGULAR:
        return history
    positions = frequency.positions(times)
    if positions is None:
        raise InputError(
            f"the times are not whole steps of {frequency} apart. Choose another frequency, or "
            "`irregular`."
        )
    if positions[-1] == len(times) - 1:
        return history
    first = 0 if keep is None else int(np.searchsorted(positions, positions[-1] - keep, "right"))
    positions, times = positions[first:] - positions[first], times[first:]
    steps = int(positions[-1]) + 1
    if keep is None and steps > max(FREE_STEPS, MAX_SPARSITY * len(times)):
        widest = int(np.diff(positions).argmax())
        raise InputError(
            f"at steps of {frequency}, over 95% are missing, the most between "
            f"{times.label(widest)} and {times.label(widest + 1)}. Correct those times, or choose "
            "the frequency `irregular`."
        )
    history = rearranged(history, steps, slice(first, None), positions)
    history.times, history.given = times, positions
    if holes := steps - len(times):
        history.times = grid_times(times, positions, frequency)
        history.warnings.append(
            f"{holes} step(s) of {frequency} have no row, and count as missing values."
        )
    return history


def grid_times(times: Times, positions: Array, frequency: Frequency) -> Times:
    steps = np.arange(positions[-1] + 1)
    origins = np.searchsorted(positions, steps, "right") - 1
    grid = frequency.shift(times, origins, steps - positions[origins])
    instants, wall = grid.instants.copy(), grid.wall.copy()
    instants[positions], wall[positions] = times.instants, times.wall
    return Times(instants, wall, times.zone)
