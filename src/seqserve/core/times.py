"""The moments of a series' steps."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any, Self

import numpy as np

from .arrays import Array, Floats

MOMENT = np.dtype("datetime64[us]")
DURATION = np.dtype("timedelta64[us]")
SECOND = 1_000_000  # in microseconds, as are all lengths of time here
HOUR = 3600 * SECOND
DAY = 24 * HOUR
MANY_TIMES = 10_000


@dataclass(frozen=True, slots=True)
class Times:
    """Dates, or plain numbers such as years or step counts. Without a zone the arrays are one."""

    instants: Array  # datetime64[us], in UTC where there is a zone; or float64
    wall: Array  # what a local clock shows
    zone: tzinfo | None = None  # in which later times are written
    epoch: int = 0  # for dates given as Unix time, and so written back: its units in a second

    @classmethod
    def from_naive(cls, moments: Array) -> Self:
        """Makes times with no zone."""
        return cls(moments, moments)

    @classmethod
    def in_zone(cls, instants: Array, zone: tzinfo | None, epoch: int = 0) -> Self:
        wall = instants if zone is None else instants + zone_offsets(zone, instants)
        return cls(instants, wall, zone, epoch)

    @classmethod
    def join(cls, parts: "list[Times]") -> "Times":
        if len(parts) == 1:
            return parts[0]
        instants = wall = np.concatenate([each.instants for each in parts])
        if any(each.zone is not None for each in parts):
            wall = np.concatenate([each.wall for each in parts])
        return cls(instants, wall, parts[-1].zone, parts[-1].epoch)

    def __len__(self) -> int:
        return len(self.instants)

    def __getitem__(self, steps: slice | Array) -> Self:
        instants = self.instants[steps]
        wall = instants if self.zone is None else self.wall[steps]
        return type(self)(instants, wall, self.zone, self.epoch)

    @property
    def dated(self) -> bool:
        return self.instants.dtype.kind == "M"

    @property
    def ticks(self) -> Array:
        """The instants as int64 microseconds, or the numbers."""
        return self.instants.view(np.int64) if self.dated else self.instants

    @property
    def days(self) -> Array:
        """Whole days since 1970 on the wall clock."""
        return self.wall.view(np.int64) // DAY

    @property
    def clocks(self) -> Array:
        """Microseconds since midnight on the wall clock."""
        return np.asarray(self.wall.view(np.int64) - self.days * DAY)  # a remainder is slower

    def wall_days(self) -> Floats:
        """Gives days since 1970 on the wall clock; NaN for times that are no dates."""
        return self.wall.view(np.int64) / DAY if self.dated else np.full(len(self), np.nan)

    def move_to(self, ticks: Array, *, on_wall: bool) -> Self:
        """Gives the times with these ticks, in UTC or `on_wall`, in the same zone.

        Where the zone has no rules, each keeps the offset of the time that it broadcasts with.
        """
        moments = ticks.view(MOMENT)
        if self.zone is None:
            return type(self)(moments, moments, None, self.epoch)
        offsets = self.wall - self.instants
        if has_rules(self.zone):
            offsets = zone_offsets(self.zone, moments - offsets if on_wall else moments)
        instants, wall = (moments - offsets, moments) if on_wall else (moments, moments + offsets)
        return type(self)(instants, wall, self.zone, self.epoch)

    def as_given(self) -> "Times":
        """Turns Unix times back into their numbers, and leaves any others as they are."""
        if not self.epoch:
            return self
        seconds, rest = np.divmod(self.ticks, SECOND)
        return Times.from_naive(seconds * float(self.epoch) + rest * self.epoch / SECOND)

    def labels(
        self, *, days: bool = False, local: bool = False, starts: Array | None = None
    ) -> list[Any]:
        """Formats the times as ISO 8601 strings, or as numbers.

        With `days`, midnights with no zone are written as dates. With `local`, each time has the
        offset of its own wall clock, and not that of the zone. `starts` are the first rows of
        several series.
        """
        if self.epoch:
            return self.as_given().labels()
        if not self.dated:
            rounded = [float(f"{each:.15g}") for each in self.instants.tolist()]
            return [
                int(each) if each.is_integer() and abs(each) < 2**63 else each for each in rounded
            ]
        if self.zone is None:
            return format_times(self.wall, days, np.zeros(1, np.intp) if starts is None else starts)
        offsets = self.wall - self.instants if local else zone_offsets(self.zone, self.instants)
        clocks = (self.instants + offsets).astype(str).tolist()
        return [
            clock.removesuffix(".000000") + format_offset(offset)
            for clock, offset in zip(clocks, offsets.view(np.int64).tolist(), strict=True)
        ]

    def label(self, step: int) -> str:
        """Formats one time for a message, as the user's clock showed it."""
        return str(self[np.array([step])].labels(days=True, local=True)[0])


def format_times(wall: Array, days: bool, starts: Array) -> list[Any]:
    """Writes ISO strings. Each series has the coarsest unit that is exact for its own times."""
    if not len(wall):
        return []
    divisors = np.gcd.reduceat(wall.view(np.int64), starts)
    units = np.where(days & (divisors % DAY == 0), "D", np.where(divisors % SECOND, "us", "s"))
    labels, own = np.empty(len(wall), object), units.repeat(np.diff(starts, append=len(wall)))
    for unit in set(units.tolist()):
        labels[own == unit] = np.datetime_as_string(wall[own == unit], unit)
    return list(labels.tolist())


@lru_cache(256)
def format_offset(offset: int) -> str:
    return datetime(2000, 1, 1, tzinfo=timezone(timedelta(microseconds=offset))).isoformat()[19:]


def has_rules(zone: tzinfo | None) -> bool:
    """Whether the zone knows when its clocks change, unlike a fixed offset."""
    return zone is not None and not isinstance(zone, timezone)


def zone_offsets(zone: tzinfo, instants: Array) -> Array:
    """Gives the zone's wall clock minus UTC at these instants."""
    if not has_rules(zone):
        return np.full(instants.shape, zone.utcoffset(None), DURATION)
    if instants.ndim == 1 and instants.dtype == MOMENT and len(instants) > MANY_TIMES:
        # Look up each day, and each time only on the days when the clocks change.
        days = instants.view(np.int64) // DAY
        first, count = int(days.min()), int(np.ptp(days)) + 1
        if 4 * count < len(days):
            days -= first
            edges = zone_offsets(zone, ((first + np.arange(count + 1)) * DAY).view(MOMENT))
            offsets, changing = edges.take(days), (edges[1:] != edges[:-1]).take(days)
            offsets[changing] = zone_offsets(zone, instants[changing, None])[:, 0]
            return offsets
    import pandas as pd

    # Offsets are constant before the first of these, and a conversion may overflow past the last.
    within = instants.ravel().clip(np.datetime64("1700-01-01"), np.datetime64("9999-12-29"))
    wall = pd.DatetimeIndex(within, tz=UTC).tz_convert(zone).tz_localize(None).to_numpy()
    return np.asarray(wall - within, DURATION).reshape(instants.shape)
