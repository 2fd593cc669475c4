"""`python -m load_tests.anomalies MODELS/NAME [nab] [noise] [cost]`. NAB needs `SEQSERVE_DATA`."""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np

import seqserve
from load_tests.timing import interleave
from seqserve.anomalies.evaluation import assess
from seqserve.anomalies.nab import score_at
from seqserve.anomalies.options import Labelling
from seqserve.anomalies.reader import WindowTest
from seqserve.anomalies.route import ANOMALIES
from seqserve.cli.evaluate import describe
from seqserve.core.arrays import Floats
from seqserve.io.options import Reading

LEVELS = (0.95, 0.99, 0.999)


def seasonal_noise(count: int, steps: int, season: float, amplitude: float = 5) -> Floats:
    """[count, steps]: a sine in any phase, with standard normal noise."""
    rng = np.random.default_rng(0)
    angles = 2 * np.pi * (np.arange(steps) / season + rng.random((count, 1)))
    return 50 + amplitude * np.sin(angles) + rng.normal(size=(count, steps))


def nab(model: seqserve.Model, _: argparse.Namespace) -> None:
    """The constants were chosen on every second file, from the first."""
    folder = Path(os.environ["SEQSERVE_DATA"], "anomaly/nab")
    reader, windows = ANOMALIES.reader(model.task), folder / "windows.json"
    results = assess(WindowTest(reader, folder, Reading(), windows, Labelling().level), model)
    files, scores = results.series, results.scores
    print(describe(scores))
    for name, part in {"development": files[::2], "held-out": files[1::2]}.items():
        found = score_at([each["model"] for each in part], scores["best_level"])
        print(f"{len(part)} {name} files, at that best level: {found:.1f}")
    for level in (0.9997, 0.9999):
        print(f"At level {level}: {score_at([each['model'] for each in files], level):.1f}")


def noise(model: seqserve.Model, _: argparse.Namespace) -> None:
    print("Flagged share over 1 - level, at levels", *LEVELS)
    for steps, season in ((120, 12), (500, 24), (2000, 24), (2000, 50.5), (2000, 288)):
        found = model.anomalies(seasonal_noise(20_000 // steps, steps, season))["anomalies"]
        scores = np.array([each["scores"] for each in found], float)
        shares = [(scores[~np.isnan(scores)] > level).mean() / (1 - level) for level in LEVELS]
        print(f"{steps} steps, season {season}:", *(f"{share:.2f}" for share in shares))


def cost(model: seqserve.Model, given: argparse.Namespace) -> None:
    """From lists to the reply's dictionary, on one thread."""
    for steps in given.steps:
        series = seasonal_noise(given.series, steps, 24).tolist()
        jobs = {
            "forecast": partial(model.forecast, series),
            "newest": partial(model.anomalies, series, last=1),
        }
        forecast, newest = interleave(jobs, given.seconds).values()
        print(
            f"{given.series:,} series of {steps} steps: forecast {forecast:.4f} s, newest "
            f"step {newest:.4f} s, {newest / forecast:.2f} times"
        )
    history = seasonal_noise(1, given.history, 24).tolist()
    (whole,) = interleave({"": partial(model.anomalies, history)}, given.seconds).values()
    print(f"A history of {given.history:,} steps: {given.history / whole:,.0f} steps a second")


def main() -> None:
    parts = {each.__name__: each for each in (nab, noise, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(parts)}. By default, all.")
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 500])
    parser.add_argument("--history", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=2)
    given = parser.parse_args()
    model = seqserve.load(given.model, threads=1)
    for name in given.parts or parts:
        parts[name](model, given)


if __name__ == "__main__":
    main()
