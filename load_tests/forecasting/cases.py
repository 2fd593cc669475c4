"""The public sets, and how each is cut into history and test."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

PRICES = "electricity_prices/electricity-short-with-ex-vars.csv"
KNOWN = ["Exogenous1", "Exogenous2", *(f"day_{day}" for day in range(7))]


@dataclass(frozen=True)
class Case:
    file: str
    horizon: int
    flags: dict[str, Any] = field(default_factory=dict)  # of both `train` and `evaluate`
    model: dict[str, Any] = field(default_factory=dict)  # the [model] table of the settings
    test: str | None = None
    season: int | None = None  # of a panel, whose test is the last `horizon` rows of each series
    stride: int = 1  # between the origins of the pretrained model, which is too slow for all

    def files(self, data: Path, scratch: Path, earlier: bool) -> tuple[Path, Path | None]:
        """The history, and any test file. `earlier` moves a panel's test back by one horizon."""
        if self.season is None:
            return data / self.file, data / self.test if self.test else None
        table = pd.read_csv(data / self.file)
        age = table.groupby("unique_id").cumcount(ascending=False) - earlier * self.horizon
        history, test = scratch / "history.csv", scratch / "test.csv"
        table[age >= self.horizon].to_csv(history, index=False)
        table[age.between(0, self.horizon - 1)].to_csv(test, index=False)
        return history, test


def panel(name: str, horizon: int, season: int) -> dict[str, Case]:
    return {name: Case(f"{name}/{name}.csv.gz", horizon, season=season)}


def etth1(horizon: int, **model: object) -> Case:
    flags = {"split": "8640,2880,2880", "scaled": True}
    return Case("ETTh1/ETTh1.csv", horizon, flags, model, stride=127)


# Their MASEs over seasonal naive's are summed up in one geometric mean.
HEADLINE = {
    **panel("m3_yearly", 6, 1),
    **panel("m3_quarterly", 8, 4),
    **panel("m3_monthly", 18, 12),
    **panel("hospital", 12, 12),
}
USUAL = {
    **HEADLINE,
    **panel("car_parts", 12, 12),
    **panel("m4_weekly", 13, 1),
    "m4-hourly": Case("m4_hourly/Hourly-train.csv", 48, test="m4_hourly/Hourly-test.csv"),
    "etth1-96": etth1(96),
    "electricity-alone": Case(
        PRICES, 24, {"split": "0.7,0.15,0.15"}, {"covariates": False}, stride=7
    ),
}
CASES = {
    **USUAL,
    **{f"etth1-{horizon}": etth1(horizon) for horizon in (192, 336, 720)},
    "etth1-96-no-refit": etth1(96, refit=False),  # as in papers
    "etth1-96-last": etth1(96, head="last"),
    "etth1-96-decoder": etth1(96, head="decoder"),
    "etth1-96-mixed": etth1(96, channels="mixed"),
    "air-passengers": Case("air_passengers/airline-passengers.csv", 12, {"split": "132,0,12"}),
    "electricity-covariates": Case(
        PRICES, 24, {"split": "0.7,0.15,0.15", "future": KNOWN}, stride=7
    ),
    "beijing": Case(
        "beijing_pm25/pollution.csv", 24, {"split": "0.6,0.2,0.2", "target": ["pm2.5"]}, stride=47
    ),
}
