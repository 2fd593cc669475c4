"""The seasonal naive forecast of a window, and the guides.

The network corrects the seasonal naive forecast, in units of that forecast's own recent error.
It is handed simple alternatives to weigh, called guides, so it has little to learn from a small
file, and it stays precise on a series whose cycle is far larger than its noise.

Stored weights rely on the order of `GUIDES`. A new guide goes after the others, here and in
kernels/forecast/guides.h, and makes a new version of the operator.
"""

import numpy as np

from ...expression import Expr, concat
from .window import LIMIT, Phases, newest_value, standardize

DECAYS = {"recent": 0.5, "middle": 0.85, "overall": 1.0}  # of a cycle's weight, for each of age
LEAST_WEIGHT = 1e-4
WEEK = 7  # cycles
GUIDE_SIZE = 2.0  # the root mean square that no guide exceeds, except the trends

GUIDES = (
    # Forecasts, as distances from the seasonal naive one.
    *(f"{name}_level" for name in DECAYS),  # the mean of a profile: the weighted mean cycle
    *(f"{name}_shape" for name in DECAYS),  # that profile, less its mean
    "last_value",
    "last_change",  # over a season
    "trend",  # the mean change over a season, for each cycle ahead
    "recent_trend",  # the same, from the newest cycle
    "weekly_profile",  # the recent profile of a period of seven cycles
    "weekly_change",  # how the newest cycle differs from the one a week before it
    # Constants that say how well the cycle, the last value and a trend explain the window.
    "cycle_error",
    "step_error",
    "trend_share",
    "coverage",
)


class SeasonalWindow:
    """`values` is [batch, targets, context], and `season` [batch or 1, 1, 1]."""

    def __init__(self, values: Expr, season: Expr, context: int, horizon: int) -> None:
        self.season, self.context, self.horizon = season, context, horizon
        self.x, self.centre, self.spread = standardize(values, context)
        self.phases = Phases(season, context, horizon)
        self.change = self.changes(season)
        # The spread counts as one more error, which keeps the unit of an exact cycle above 0.
        self.error = (abs(self.change).filled().sum() + 1) / (self.change.seen().sum() + 1)
        self.last = newest_value(self.x, context)
        cycle = self.phases.newest(self.x).filled(self.last)
        self.naive = cycle.at(self.phases.ahead)
        self.deviation = self.x - cycle.at(self.phases.past)

    def changes(self, lag: Expr | int) -> Expr:
        return self.x - self.x.at(np.arange(self.context) - lag)

    def base(self) -> Expr:
        """[batch, targets, horizon]: the seasonal naive forecast, in the user's units."""
        return self.centre + self.spread * self.naive

    def unit(self) -> Expr:
        """[batch, targets, 1]: its mean error in the user's units, which is 0 for a constant."""
        return self.spread * self.error

    def history(self) -> Expr:
        """[batch, targets, context, 3]: the value, its change over a season, and 1 for a hole."""
        features = self.x.filled(), (self.change / self.error).filled(), 1 - self.x.seen()
        return concat([each.unsqueeze(3) for each in features]).limited(LIMIT)

    def guides(self) -> Expr:
        """[batch, targets, horizon, len(GUIDES)]."""
        bounded = self.profiles() | self.last_values() | self.weekly()
        guides = {name: self.in_units(each, GUIDE_SIZE) for name, each in bounded.items()}
        guides |= {name: self.in_units(each, LIMIT) for name, each in self.trends().items()}
        guides |= self.constants()
        return concat([(guides[name] + np.zeros(self.horizon)).unsqueeze(3) for name in GUIDES])

    def in_units(self, guide: Expr, largest: float) -> Expr:
        size = (guide * guide).mean_seen().sqrt()
        return guide / self.error.at_least(size / largest)

    def profile(self, phases: Phases, decay: float) -> Expr:
        return phases.mean(self.deviation, (decay**phases.cycles_ago).at_least(LEAST_WEIGHT))

    def profiles(self) -> dict[str, Expr]:
        guides = {}
        for name, decay in DECAYS.items():
            profile = self.profile(self.phases, decay)
            guides[f"{name}_level"] = level = profile.sum() / self.season
            guides[f"{name}_shape"] = profile.at(self.phases.ahead) - level
        return guides

    def last_values(self) -> dict[str, Expr]:
        last_change = self.change.slice(self.context - 1, self.context).filled()
        return {"last_value": self.last - self.naive, "last_change": last_change}

    def trends(self) -> dict[str, Expr]:
        recent = self.season.at_least(4) > np.arange(self.context)[::-1]
        recent_change = recent.where(self.change, np.nan)
        return {
            "trend": self.change.mean_seen() * self.phases.cycles_ahead,
            "recent_trend": recent_change.mean_seen() * self.phases.cycles_ahead,
        }

    def weekly(self) -> dict[str, Expr]:
        week = WEEK * self.season
        phases, fits = Phases(week, self.context, self.horizon), week + self.season <= self.context
        profile = self.profile(phases, DECAYS["recent"]).at(phases.ahead)
        change = self.changes(week).at(self.context - 1 - self.phases.ahead).filled()
        return {"weekly_profile": fits.where(profile, 0), "weekly_change": fits.where(change, 0)}

    def constants(self) -> dict[str, Expr]:
        step_error = abs(self.changes(1)).mean_seen()
        return {
            "cycle_error": self.error.log() / 2,
            "step_error": ((step_error + 0.01) / (self.error + 0.01)).log() / 2,
            "trend_share": abs(self.change.mean_seen()) / (abs(self.change).mean_seen() + 1e-4),
            "coverage": (self.x.seen().sum() / self.context + 1e-3).log() / 4,
        }
