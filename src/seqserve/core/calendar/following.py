"""The times of forecasts, made once for each distinct case."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..arrays import Array, Floats
from ..frequency import Frequency
from ..panel import Panel
from ..times import DAY, MOMENT, Times, has_rules
from .steps import habits, is_elapsed, shift

LAST_MOMENT = np.datetime64("9999-12-30", "us").astype(np.int64).item()
KEPT_HORIZON = 256  # the longest whose times are kept from one call to the next


@dataclass(frozen=True)
class Following:
    times: Times  # [cases * horizon]
    which: Array  # int [forecasts]: each one's case
    too_late: Array  # bool [forecasts]: it would pass the year 9999, and its times mean nothing
    horizon: int
    frequency: Frequency

    def labels(self) -> list[list[Any]]:
        """For each case, its times as ISO 8601 strings or as numbers. Copy before changing."""
        return self._labels

    @cached_property
    def days(self) -> Floats:
        """[forecasts, horizon]: days since 1970 on the wall clock. Copy before changing."""
        return np.asarray(self.times.wall_days().reshape(-1, self.horizon)[self.which])

    @cached_property
    def _labels(self) -> list[list[Any]]:
        times, horizon, days = self.times, self.horizon, self.frequency.unit != "us"
        # Offsets name no zone. Elapsed steps are then in UTC, but a midnight must keep its date.
        local = not is_elapsed(self.frequency) and not has_rules(times.zone)
        labels = times.labels(days=days, local=local, starts=np.arange(0, len(times), horizon))
        return [labels[start : start + horizon] for start in range(0, len(labels), horizon)]


def following(panel: Panel, series: Array, origins: Array, horizon: int) -> Following | None:
    """The times of the `horizon` steps after the panel's row `origins[i] - 1`, in `series[i]`."""
    times, frequency = panel.times, panel.frequency
    if times is None or frequency is None:
        return None
    if frequency.unit == "irregular" and len(times) == len(panel):
        return None
    habit = habits(frequency, times, panel.offsets)
    if len(origins) == 1 and times.zone is None and horizon <= KEPT_HORIZON:
        own = None if habit is None else habit.item(series.item())
        tick = times.ticks.item(origins.item() - 1)
        return after_one(frequency, tick, times.dated, times.epoch, own, horizon)
    last = times[origins - 1]
    habit = None if habit is None else habit[series]
    cases, which = distinct([last.ticks, None if last.zone is None else last.wall, habit])
    return after(frequency, last[cases], None if habit is None else habit[cases], which, horizon)


@lru_cache(256, typed=True)
def after_one(
    frequency: Frequency, tick: float, dated: bool, epoch: int, habit: float | None, horizon: int
) -> Following:
    """Requests for one series mostly end at the same few times, so they share this work too."""
    last = np.array([tick], MOMENT if dated else np.float64)
    habits = None if habit is None else np.array([habit])
    return after(frequency, Times(last, last, epoch=epoch), habits, np.zeros(1, np.intp), horizon)


def after(
    frequency: Frequency, last: Times, habit: Array | None, which: Array, horizon: int
) -> Following:
    """`last` and `habit` have a row for each case."""
    late = np.zeros(len(last), bool)
    if last.dated:
        step = frequency.days * DAY if habit is None or frequency.unit == "month" else habit
        late = last.wall.view(np.int64) > LAST_MOMENT - float(horizon) * step
    steps = np.where(late[:, None], 0, np.arange(1, horizon + 1))
    column = np.arange(len(last))[:, None]
    grid = shift(frequency, last[column], steps, None if habit is None else habit[column])
    later = Times(grid.instants.ravel(), grid.wall.ravel(), grid.zone, grid.epoch)
    return Following(later, which, late[which], horizon, frequency)


def distinct(columns: list[Array | None]) -> tuple[Array, Array]:
    """A row for each distinct combination of the columns, and which of those each row equals."""
    keys = [column for column in columns if column is not None]
    order = np.lexsort(keys)
    new = np.arange(len(order)) == 0
    for key in keys:
        new[1:] |= key[order[1:]] != key[order[:-1]]
    which = np.empty(len(order), np.intp)
    which[order] = new.cumsum() - 1
    return order[new], which
