"""Puts scores into words: a backtest's notes, a report's verdict, and what each score means."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ..runtime.bundle import GraphEntry
from ..task import Scores
from . import baselines

FEW_ITEMS = 100
LARGE_BIAS = 0.1  # of the actual values' sum
LEAST_COVERAGE, MOST_COVERAGE = 0.7, 0.9
FEWEST_STEPS = 50  # with fewer, an exact band often falls outside those
BASELINES = baselines.DESCRIPTIONS | {
    "majority": "always giving the commonest label",
    "every_label": "giving every label to every item",
    "no_entities": "finding no entities",
}
# Each score's name and meaning, in the order that a report shows them.
TERMS = {
    "entity_f1": ("Entity F1", "Balances precision and recall, from 0 to 1. Higher is better."),
    "entity_precision": ("Precision", "The share of the entities found that are right."),
    "entity_recall": ("Recall", "The share of the true entities that are found."),
    "accuracy": ("Accuracy", "The share of items that are labelled exactly right."),
    "macro_f1": (
        "Macro F1",
        "How well each label is found, from 0 to 1, averaged so that rare ones count as much.",
    ),
    "micro_f1": ("Micro F1", "As macro F1, but a label counts as often as it occurs."),
    "calibration_error": (
        "Calibration error",
        "How far the model's confidence is from its accuracy, on average. Lower is better.",
    ),
    "log_loss": (
        "Log loss",
        "Penalizes a low probability for the true label: 0 is perfect, and an even guess "
        "between two labels gets 0.69.",
    ),
    "mase": (
        "MASE",
        "The mean error, over that of repeating the last season in the history. Lower is better.",
    ),
    "rmse": ("RMSE", "The size of an error, with large ones counting more. Lower is better."),
    "mae": ("MAE", "The mean size of an error. Lower is better."),
    "coverage": (
        "Coverage",
        "The share of values inside the {band} band. It should be near that.",
    ),
    "wape": ("WAPE", "The summed errors, as a share of the summed actual values."),
    "smape": ("sMAPE", "The mean error as a percentage of each value, from 0 to 200."),
    "bias": ("Bias", "How much too high the median forecast is in sum. It should be near 0."),
    "mse": ("MSE", "The mean squared error of the median forecast."),
    "mean_bias": (
        "Bias of the expected value",
        "As bias, for the forecast that the option `mean` adds. That one is made to add up.",
    ),
    "mean_mse": ("MSE of the expected value", "As MSE, for the forecast that `mean` adds."),
    "pinball": (
        "Pinball loss",
        "Scores the quantiles. It is lower for a band that is narrow and still holds.",
    ),
    "wql": ("WQL", "Twice the pinball loss, as a share of the actual values."),
}
SHARES = {"accuracy", "calibration_error", "coverage", "wape", "bias", "mean_bias"}
SHARES |= {"entity_precision", "entity_recall"}
ERRORS = ("mase", "rmse", "mae", "mse", "mean_mse")  # lower is better


def format_number(value: float | None) -> str:
    if value is None:
        return "n/a"
    if 1e7 <= abs(value) < 1e21:
        return f"{value:,.0f}"
    if 100 <= abs(value) < 1e7:
        return f"{value:,.1f}"
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:.3g}"


def format_score(key: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if key in SHARES else format_number(value)


@dataclass(frozen=True)
class ScoreRow:
    name: str
    meaning: str
    own: str
    baseline: str  # empty if it has no such score


@dataclass(frozen=True)
class Summary:
    verdict: str  # one sentence
    basis: str  # what was scored, and what the baseline is
    rows: list[ScoreRow]
    key: str  # of the score that the verdict rests on
    baseline: str | None  # what the best one does


def find_best_baseline(scores: Scores, key: str) -> tuple[str, Any]:
    """Gives the name and the score of the best baseline in this score, or "" and None."""
    theirs = key.removeprefix("mean_")  # a baseline's point is its mean too
    rivals = [(name, each.get(theirs)) for name, each in (scores.get("baselines") or {}).items()]
    defined = (each for each in rivals if each[1] is not None)
    return (min if key in ERRORS else max)(defined, key=itemgetter(1), default=("", None))


def summarize_scores(scores: Scores, *, sparse: bool = False) -> Summary:
    """Judges the scores against the best baseline's. It uses only numbers, so no data shows.

    A `sparse` forecaster's series are mostly zero, as is their median, so its mean is judged.
    """
    keys = [key for key in TERMS if isinstance(scores.get(key), int | float)]
    if not keys:
        return Summary("This version has no validation scores to judge it by.", "", [], "", None)
    is_backtest = "windows" in scores
    key = "macro_f1" if "micro_f1" in keys else keys[0]
    key = "mean_mse" if sparse and "mean_mse" in keys else key
    name, rival = find_best_baseline(scores, key)
    best = scores["baselines"][name] if name else {}
    baseline = BASELINES.get(name, name.replace("_", " ")) if name else None
    if name == "mean" and not is_backtest:
        baseline = "always answering the mean"
    band = "80%" if is_backtest else "90%"
    rows = [
        ScoreRow(
            TERMS[each][0],
            TERMS[each][1].format(band=band).replace("`", '"'),
            format_score(each, scores[each]),
            format_score(each, best.get(each)),
        )
        for each in sorted(keys, key=lambda each: each != key)
    ]
    verdict = write_verdict(scores, key, rival, baseline)
    return Summary(verdict, describe_basis(scores, baseline), rows, key, baseline)


def write_verdict(scores: Scores, key: str, rival: float | None, baseline: str | None) -> str:
    own = scores[key]
    if rival is None:
        return "This version has validation scores, but no baseline to judge them by."
    if own >= rival if key in ERRORS else own <= rival:
        return f"This model is no better than {baseline}, so it is not worth serving."
    if key in ERRORS:
        ratio = (own / rival) ** (0.5 if key == "mean_mse" else 1)
        saved = f"{min(1 - ratio, 0.99):.0%}" if ratio < 0.99 else "barely"
        return f"This model's errors are {saved} smaller than those of {baseline}."
    if key == "accuracy":
        right = f"{round(own * scores['items']):,} of {scores['items']:,} validation items"
        return f"This model labels {right} correctly, which beats {baseline}."
    return f"This model does better than {baseline}."


def describe_basis(scores: Scores, baseline: str | None) -> str:
    if "windows" in scores:
        units = "training z-scores" if scores.get("scaled") else "the data's units"
        parts = [
            f"The scores are of {scores['windows']:,} forecast(s) of {scores['horizon']:,} steps "
            f"on validation data. Errors are in {units}."
        ]
    else:
        parts = [f"The scores are of {scores['items']:,} validation items."]
        if scores["items"] < FEW_ITEMS:
            parts.append("That is few, so confirm them with seqserve evaluate on a test file.")
    if scores.get("seen_in_training"):
        parts.append("The model has trained on these items, so the scores lean high.")
    if baseline:
        which = "the best simple baseline" if len(scores["baselines"]) > 1 else "a simple baseline"
        parts.append(f"Beside them are those of {which}: {baseline}.")
    return " ".join(parts)


def compare_graphs(graph: GraphEntry, fp32: GraphEntry, key: str) -> str:
    """Says how a graph's score differs from the fp32 graph's.

    Both may be of items that the final weights have trained on, so only the change is given.
    """
    own, reference = (graph.scores or {}).get(key), (fp32.scores or {}).get(key)
    if own is None or reference is None:
        return "not measured"
    if key in ERRORS:
        change, unit = 100 * (own / reference - 1) if reference else 0, "%"
    else:
        change, unit = 100 * (own - reference), " points"
    if abs(change) < 0.05:
        return "the same"
    return f"{abs(change):.1f}{unit} {'worse' if (change > 0) == (key in ERRORS) else 'better'}"


def write_notes(scores: Scores) -> list[str]:
    """Says where a backtest's scores fall short, in plain sentences."""
    notes = list(describe_losses(scores))
    notes = notes or ["The model is no worse than any baseline in MSE, MAE and MASE."]
    of_points, of_means = shares = scores["bias"], scores["mean_bias"]
    if of_points is not None and max(abs(of_points), abs(of_means)) > LARGE_BIAS:
        points, means = (f"{abs(x):.0%} too {'high' if x > 0 else 'low'}" for x in shares)
        advice = " To add forecasts up, ask for `mean` (--mean)." * (abs(of_means) < abs(of_points))
        notes.append(f"Added up, the forecasts are {points}, and their means {means}.{advice}")
    if scores["windows"] * scores["horizon"] >= FEWEST_STEPS:
        held = f"The 80% band held {scores['coverage']:.0%} of the values"
        if scores["coverage"] < LEAST_COVERAGE:
            notes.append(f"{held}: it is too narrow.")
        if scores["coverage"] > MOST_COVERAGE:
            notes.append(f"{held}: it is too wide, or many lie on its edge, as zeros do.")
    return notes


def describe_losses(scores: Scores) -> Iterator[str]:
    """Yields a sentence for each baseline that beats the model in some score."""
    for name, theirs in scores["baselines"].items():
        lost = [
            f"{key.upper()} {scores[key]:.4g} against {theirs[key]:.4g}"
            for key in ("mse", "mae", "mase")
            if scores[key] is not None and scores[key] > theirs[key]
        ]
        message = f"The model loses to {BASELINES[name]}: {', '.join(lost)}."
        if scores["mean_mse"] <= theirs["mse"] < scores["mse"]:
            message += f" The model's `mean` has the lower MSE, {scores['mean_mse']:.4g}."
        if lost:
            yield message
