"""A backtest's scores in plain sentences."""

from ...routes.task import Scores
from .baselines import DESCRIPTIONS

ERRORS = ("mse", "mae", "mase")
LARGE_BIAS = 0.1  # of the actual values' sum
LEAST_COVERAGE, MOST_COVERAGE = 0.7, 0.9
FEWEST_STEPS = 50  # with fewer, an exact band often falls outside those


def verdicts(scores: Scores, baselines: dict[str, Scores], steps: int) -> list[str]:
    """`steps` counts those of all the forecasts."""
    losses = [loss(scores, theirs, DESCRIPTIONS[name]) for name, theirs in baselines.items()]
    won = "The model is no worse than any baseline in MSE, MAE and MASE."
    found = list(filter(None, losses)) or [won]
    return found + list(
        filter(None, [bias(scores), band(scores) if steps >= FEWEST_STEPS else None])
    )


def loss(scores: Scores, theirs: Scores, baseline: str) -> str | None:
    lost = [
        f"{key.upper()} {scores[key]:.4g} against {theirs[key]:.4g}"
        for key in ERRORS
        if scores[key] is not None and scores[key] > theirs[key]
    ]
    if not lost:
        return None
    message = f"The model loses to {baseline}: {', '.join(lost)}."
    if scores["mean_mse"] <= theirs["mse"] < scores["mse"]:
        message += f" The model's `mean` has the lower MSE, {scores['mean_mse']:.4g}."
    return message


def bias(scores: Scores) -> str | None:
    of_points, of_means = scores["bias"], scores["mean_bias"]
    if of_points is None or max(abs(of_points), abs(of_means)) <= LARGE_BIAS:
        return None

    def off(share: float) -> str:
        return f"{abs(share):.0%} too {'high' if share > 0 else 'low'}"

    message = f"Added up, the forecasts are {off(of_points)}, and their means {off(of_means)}."
    if abs(of_means) < abs(of_points):
        message += " To add forecasts up, ask for `mean` (--mean)."
    return message


def band(scores: Scores) -> str | None:
    held = f"The 80% band held {scores['coverage']:.0%} of the values"
    if scores["coverage"] < LEAST_COVERAGE:
        return f"{held}: it is too narrow."
    if scores["coverage"] > MOST_COVERAGE:
        return f"{held}: it is too wide, or many lie on its edge, as zeros do."
    return None
