"""`python -m load_tests.anomalies.accuracy MODELS/NAME [PART ...]`, at the default settings.

All parts but `noise` need `SEQSERVE_DATA`. The detector's constants were chosen on every second
file, from the first, so each part reports those and the others apart.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

import seqserve
from seqserve.anomalies.evaluation import join_flags, score_alarms, score_windows
from seqserve.anomalies.route import DEFAULT_LEVEL, Labelling
from seqserve.core.arrays import Array, Floats
from seqserve.io.options import Reading

from . import seasonal_noise

T = TypeVar("T")


def find_data(name: str) -> Path:
    return Path(os.environ["SEQSERVE_DATA"], name)


def report(name: str, files: Sequence[T], describe: Callable[[Sequence[T]], str]) -> None:
    for part, chosen in {"all": files, "tuned on": files[::2], "held out": files[1::2]}.items():
        print(f"{name}, {part} ({len(chosen)}): {describe(chosen)}")


def find_period(values: Floats) -> int:
    """TSB-AD's `find_length_rank`: the highest peak of the autocorrelation."""
    centred = values[:20_000] - values[:20_000].mean()
    power = np.abs(np.fft.rfft(centred, 2 * len(centred))) ** 2
    lags = np.fft.irfft(power)[3:401]
    peaks = np.flatnonzero((lags[1:-1] > lags[:-2]) & (lags[1:-1] > lags[2:])) + 1
    best = int(peaks[lags[peaks].argmax()]) if len(peaks) else 0
    return best + 3 if 3 <= best <= 300 else 125


def find_runs(labels: Array) -> Array:
    """[runs, 2]: the steps [start, stop) of each run of ones."""
    return np.flatnonzero(np.diff(labels, prepend=0, append=0)).reshape(-1, 2)


def vus_pr(scores: Floats, labels: Array, period: int) -> float:
    """The volume under the precision-recall surface (Paparrizos et al. 2022), as TSB-AD has it."""
    ranked = np.sort(-scores)
    thresholds = ranked[np.linspace(0, len(scores) - 1, 250).astype(int)]
    alarms, first = ranked.searchsorted(thresholds, "right"), thresholds.searchsorted(-scores)
    runs, areas = find_runs(labels), []
    for width in range(period + 1):
        soft, away = labels.astype(float), np.arange(1, width // 2 + 1)
        for start, stop in runs:
            for steps in (start - away, stop - 1 + away):
                inside = (steps >= 0) & (steps < len(soft))
                soft[steps[inside]] += np.sqrt(1 - away[inside] / width)
        near = np.flatnonzero(soft)
        soft = soft[near].clip(max=1)
        apart = np.r_[True, runs[:-1, 1] - 1 + width // 2 < runs[1:, 0] - width // 2]
        earliest = np.minimum.reduceat(first[near], near.searchsorted(runs[apart, 0] - width // 2))
        hits = np.bincount(first[near], soft, 250).cumsum()
        margin_hits = np.bincount(first[near], soft - labels[near], 250).cumsum()
        found = np.bincount(earliest, minlength=250).cumsum() / len(earliest)
        recall = np.minimum(hits / (labels.sum() + margin_hits / 2), 1) * found
        areas.append(np.diff(recall, prepend=0) @ (hits / alarms))
    return float(np.mean(areas))


def tsb_ad(model: seqserve.Model) -> None:
    """An event is false with no label within 100 steps. A flag from 10 steps before an incident
    to 100 after it catches it."""
    files = []
    for path in sorted(find_data("anomaly/tsb_ad").glob("*.csv.gz")):
        values, labels = pd.read_csv(path).to_numpy(float).T
        (found,) = model.anomalies([values])["anomalies"]
        scores, flags = np.nan_to_num(np.array(found["scores"], float)), np.array(found["flags"])
        spans = [(event["start"], event["end"]) for event in found["events"]]
        false = [
            sum(not labels[max(start - 100, 0) : stop + 100].any() for start, stop in each)
            for each in (spans, join_flags(flags))
        ]
        caught = [flags[max(start - 10, 0) : stop + 100].any() for start, stop in find_runs(labels)]
        area = vus_pr(scores, labels, find_period(values))
        files.append((area, np.mean(caught), max(false), len(values) / 1000))

    def describe(part: Sequence[Any]) -> str:
        area, caught, false, steps = np.mean(part, axis=0)
        return f"VUS-PR {area:.3f}, {false / steps:.3f} false in 1,000 steps, {caught:.1%} caught"

    report("TSB-AD", files, describe)


def nab(model: seqserve.Model) -> None:
    folder = find_data("anomaly/nab")
    results = score_windows(model, folder, Reading(), Labelling(windows=folder / "windows.json"))

    def describe(part: Sequence[Any]) -> str:
        scores = score_alarms([each["model"] for each in part], DEFAULT_LEVEL)
        return f"{scores['nab']:.1f}, and {scores['best_nab']:.1f} at the best level"

    report("NAB", results.series, describe)
    print({name: round(each["best_nab"], 1) for name, each in results.scores["baselines"].items()})


def skab(model: seqserve.Model) -> None:
    files = []
    for path in sorted(find_data("anomaly/skab").glob("*.csv.gz")):
        table = pd.read_csv(path, parse_dates=["datetime"])
        labels = table.pop("label").to_numpy(bool)
        (found,) = model.anomalies([table], reference=400)["anomalies"]
        files.append(np.array([found["flags"], labels])[:, 400:])

    def describe(part: Sequence[Array]) -> str:
        flags, labels = np.hstack(part)
        f1 = 2 * (flags & labels).sum() / (flags.sum() + labels.sum())
        return f"F1 {f1:.3f}, {flags[~labels].mean():.1%} of the healthy rows flagged"

    report("SKAB", files, describe)


def m3(model: seqserve.Model) -> None:
    """One spike in each series after its 30th month, of 8 times its median change over a year."""
    table = pd.read_csv(next(find_data("forecasting/m3_monthly").glob("*.csv.gz")))
    rng, files = np.random.default_rng(1), []
    for _, series in table.groupby("unique_id"):
        values, times = series["y"].to_numpy(float), series["ds"].tolist()
        step, spiked = rng.integers(30, len(values)), values.copy()
        spiked[step] += rng.choice([-8, 8]) * np.median(np.abs(values[12:] - values[:-12]))
        items = [{"values": each, "timestamps": times} for each in (values, spiked)]
        clean, planted = model.anomalies(items)["anomalies"]
        files.append((sum(clean["flags"]), len(values) - 10, planted["flags"][step]))

    def describe(part: Sequence[Any]) -> str:
        flagged, steps, found = np.mean(part, axis=0)
        return f"{flagged / steps:.2%} of the scored steps flagged, {found:.1%} of the spikes found"

    report("M3 monthly", files, describe)


def noise(model: seqserve.Model) -> None:
    rng, shape, levels = np.random.default_rng(0), (40, 2500), (0.95, 0.99, 0.999, 0.9999)
    kinds = {
        "A season with normal noise": seasonal_noise(*shape, 24),
        "Student's t, 3 degrees": rng.standard_t(3, shape),
        "Log-normal": rng.lognormal(size=shape),
        "Counts, mean 20": rng.poisson(20, shape),
        "Counts, mean 0.5": rng.poisson(0.5, shape),
        "Rounded to the noise's size": rng.normal(20, 1, shape).round(),
    }
    print("Flagged share over 1 - level, at levels", *levels)
    for name, series in kinds.items():
        found = model.anomalies(series)["anomalies"]
        scores = np.array([each["scores"][10:] for each in found], float)
        print(f"{name}:", *(f"{(scores > level).mean() / (1 - level):.1f}" for level in levels))


def main() -> None:
    parts = {each.__name__: each for each in (tsb_ad, nab, skab, m3, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(parts)}. By default, all.")
    given = parser.parse_args()
    model = seqserve.load(given.model, threads=1)
    for name in given.parts or parts:
        parts[name](model)


if __name__ == "__main__":
    main()
