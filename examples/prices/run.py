"""Forecasts tomorrow's open, high, low, close and volume, and whether the close goes up.

    python examples/prices/run.py PRICES.csv --out models

The file has the columns Date, Open, High, Low, Close and Volume, one trading day a row.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import seqserve
from seqserve.model_export import train_classifier, train_forecaster

PRICES = ["Open", "High", "Low", "Close"]
COLUMNS = [*PRICES, "Volume"]
TEST_SHARE = 0.15  # the newest days
CONTEXT, WINDOW = 96, 20  # days that the forecaster and the classifier read


def log_returns(days: pd.DataFrame) -> pd.DataFrame:
    """Each price against the close before it, so `Open` is the overnight gap.

    Unlike prices, these keep their size over the years.
    """
    logs = days[COLUMNS].where(days[COLUMNS] > 0).apply(np.log)
    returns = logs[PRICES].sub(logs["Close"].shift(), axis=0)
    return returns.assign(Volume=logs["Volume"].diff()).iloc[1:]


def report_forecaster(returns: pd.DataFrame, first: int, out: Path, epochs: int | None) -> None:
    file, folder = out / "returns.csv", out / "prices"
    returns.iloc[:first].to_csv(file)
    # With `irregular`, trading days follow each other, and the time between them is a feature.
    bundle = train_forecaster(
        file, folder, horizon=1, context=CONTEXT, frequency="irregular", epochs=epochs
    )
    histories = [returns.iloc[:day].tail(CONTEXT) for day in range(first, len(returns))]
    forecasts = seqserve.load(bundle.folder).forecast(histories)["forecasts"]

    def table(values: list[Any]) -> pd.DataFrame:
        return pd.DataFrame(values, returns.index[first:]).map(lambda steps: steps[0])

    actual, point = returns.iloc[first:], table([each["point"] for each in forecasts])
    low, high = (
        table([each["quantiles"][level] for each in forecasts]) for level in ("0.1", "0.9")
    )
    # Yesterday's value of each column, as a return on yesterday's close.
    repeated = returns[PRICES].sub(returns["Close"], axis=0).shift().assign(Volume=0.0).iloc[first:]
    scores = {
        "model": (actual - point).abs().mean(),
        "last value": (actual - repeated).abs().mean(),
        "last close": actual[PRICES].abs().mean(),
        "in the 80% band": (actual.ge(low) & actual.le(high)).mean(),
    }
    print(f"Mean absolute log error over the last {len(actual)} days, and coverage, in percent:")
    print((100 * pd.DataFrame(scores).loc[COLUMNS]).round(3).to_string(na_rep=""))


def report_classifier(returns: pd.DataFrame, first: int, out: Path, epochs: int | None) -> None:
    steps = returns.assign(Days=returns.index.to_series().diff().dt.days).reset_index(drop=True)
    labels = np.where(returns["Close"] > 0, "up", "down")
    windows = {day: steps.iloc[day - WINDOW : day] for day in range(WINDOW, len(steps))}
    file, folder = out / "windows.csv", out / "direction"
    training = (windows[day].assign(id=day, label=labels[day]) for day in range(WINDOW, first))
    pd.concat(training).to_csv(file, index=False)
    bundle = train_classifier(file, folder, epochs=epochs)
    reply = seqserve.load(bundle.folder).classify(
        [windows[day] for day in range(first, len(steps))]
    )
    predicted, actual = [each["label"] for each in reply["predictions"]], labels[first:]
    majority = pd.Series(labels[:first]).mode()[0]
    print(
        f"Direction: the model is right on {np.mean(actual == predicted):.1%} of days, and always "
        f"saying {majority!r} on {np.mean(actual == majority):.1%}. Chance alone moves either by "
        f"up to {len(actual) ** -0.5:.1%} (two standard errors)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--out", type=Path, default=Path("models"))
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    days = pd.read_csv(arguments.file, index_col="Date", parse_dates=True).sort_index()
    returns = log_returns(days)
    first = round(len(returns) * (1 - TEST_SHARE))
    arguments.out.mkdir(parents=True, exist_ok=True)
    report_forecaster(returns, first, arguments.out, arguments.epochs)
    report_classifier(returns, first, arguments.out, arguments.epochs)


if __name__ == "__main__":
    main()
