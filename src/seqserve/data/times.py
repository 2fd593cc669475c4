"""The moments of a series' steps."""

from dataclasses import dataclass
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any, Self

import numpy as np

from .arrays import Array

MOMENT = "datetime64[us]"


@dataclass(frozen=True, slots=True)
class Times:
    """Dates, or plain numbers such as years or step counts. Without a zone the arrays are equal."""

    instants: Array  # datetime64[us], in UTC where there is a zone; or float64
    wall: Array  # what a local clock shows
    zone: tzinfo | None = None  # in which later times are written

    def __len__(self) -> int:
        return len(self.instants)

    def __getitem__(self, steps: slice | Array) -> Self:
        return type(self)(self.instants[steps], self.wall[steps], self.zone)

    @property
    def dated(self) -> bool:
        return self.instants.dtype.kind == "M"

    def then(self, later: "Times") -> "Times":
        instants = np.concatenate([self.instants, later.instants])
        return Times(instants, np.concatenate([self.wall, later.wall]), later.zone)

    def labels(self, *, days: bool = False) -> list[Any]:
        """ISO 8601 strings, or numbers. With `days`, local midnights are written as dates."""
        if not self.dated:
            rounded = [float(f"{each:.15g}") for each in self.instants]
            return [
                int(each) if each.is_integer() and abs(each) < 2**63 else each for each in rounded
            ]
        if self.zone is None:
            units = ("D", "s") if days else ("s",)
            exact = (u for u in units if (self.wall == self.wall.astype(f"M8[{u}]")).all())
            return list(self.wall.astype(f"M8[{next(exact, 'us')}]").astype(str).tolist())
        local = [each.replace(tzinfo=UTC).astimezone(self.zone) for each in self.instants.tolist()]
        return [each.isoformat() for each in local]

    def label(self, step: int) -> str:
        """One time for a message, as the user's clock showed it."""
        one = self[np.array([step])]
        if self.zone is not None:
            offset: timedelta = (one.wall - one.instants).item()
            one = Times(one.instants, one.wall, timezone(offset))
        return str(one.labels(days=True)[0])
