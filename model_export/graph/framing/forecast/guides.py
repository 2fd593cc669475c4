"""The seasonal naive forecast of a window, and the guides.

The network corrects the seasonal naive forecast, in units of that forecast's own recent error.
It is handed simple alternatives to weigh, called guides, so it has little to learn from a small
file, and it stays precise on a series whose cycle is far larger than its noise.

Stored weights rely on the order of `GUIDES`. A new guide goes after the others, here and in
kernels/forecast/guides.h, and makes a new version of the operator.
"""

import numpy as np

from ...classical import Methods, Window
from ...expression import Expr, concat
from .window import LIMIT, Phases, newest_value, standardize

DECAYS = {"recent": 0.5, "middle": 0.85, "overall": 1.0}  # of a cycle's weight, for each of age
LEAST_WEIGHT = 1e-4
WEEK = 7  # cycles
GUIDE_SIZE = 2.0  # the root mean square that no guide exceeds, except the trends
LEAST_MEMORY = 8  # steps, over which recent errors fade
USUAL_ERRORS = 2  # imagined ones, that join the recent errors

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
# A model with classical guides reads these next.
CLASSICAL_GUIDES = (
    "theta",
    "damped",  # exponential smoothing with a damped trend
    "mean",  # of the window
    "recent_error",  # a constant: the log of seasonal naive's recent error over its usual one
    "zero_share",  # a constant; 0 in a window with a negative value
)


class SeasonalWindow:
    """`values` is [batch, targets, context], and `season` [batch or 1, 1, 1]."""

    def __init__(self, values: Expr, season: Expr, context: int, horizon: int) -> None:
        self.values, self.season, self.context, self.horizon = values, season, context, horizon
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

    def recent_error(self) -> Expr:
        """[batch, targets, 1]: the newest errors, as a multiple of the unit."""
        decay = 1 - 1 / self.season.at_least(LEAST_MEMORY)
        weights = decay.op("Pow", np.arange(self.context)[::-1])
        weights = (weights > LEAST_WEIGHT).where(weights, 0) * self.change.seen()
        errors = (weights * abs(self.change).filled()).sum() / self.error
        return (errors + USUAL_ERRORS) / (weights.sum() + USUAL_ERRORS)

    def guides(self, classical: Window | None) -> Expr:
        """[batch, targets, horizon, guides]. `classical` holds the same values."""
        bounded = self.profiles() | self.last_values() | self.weekly()
        guides = {name: self.in_units(each, GUIDE_SIZE) for name, each in bounded.items()}
        guides |= {name: self.in_units(each, LIMIT) for name, each in self.trends().items()}
        guides |= self.constants()
        guides |= self.classical(classical) if classical else {}
        names = GUIDES + CLASSICAL_GUIDES if classical else GUIDES
        return concat([(guides[name] + np.zeros(self.horizon)).unsqueeze(3) for name in names])

    def classical(self, window: Window) -> dict[str, Expr]:
        methods = Methods(window, (self.season <= window.size).where(self.season, 1))
        made = methods.forecast(window.size - 1, self.season.like(np.arange(1, self.horizon + 1)))

        def guide(method: int) -> Expr:
            forecast = made.slice(method, method + 1, axis=2).op("Squeeze", [2]) * window.unit
            distance = (forecast - self.centre) / self.spread - self.naive
            return self.in_units((self.spread > 0).where(distance, 0), LIMIT)

        zeros = self.values.equals(0).cast().sum() / window.count.at_least(1)
        return {
            "theta": guide(0),
            "damped": guide(1),
            "mean": self.in_units(0 - self.naive, GUIDE_SIZE),
            "recent_error": self.recent_error().log(),
            "zero_share": (window.low < 0).where(0, zeros),
        }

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
