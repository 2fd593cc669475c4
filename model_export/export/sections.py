"""The report's charts, and its section on the validation data for each kind of model."""

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from seqserve.core.arrays import Array, Floats
from seqserve.core.windows import Windows
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.items import LabelledItems
from seqserve.evaluate.metrics import (
    EntityRows,
    LabelRows,
    NumberRows,
    confusion_matrix,
    mase,
    reliability,
    score_each_label,
)
from seqserve.forecaster.calendar import HOLIDAY_NAME
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.trained import MEDIAN, TrainedTask
from seqserve.runtime.plan import Plan, Runs
from seqserve.task import Runner, Task

MOST_POINTS = 600  # a longer line keeps each stretch's lowest and highest point
HEAT = np.array([(245, 248, 255), (147, 184, 250), (37, 99, 235), (15, 23, 72)])


@dataclass(frozen=True)
class Line:
    x: ArrayLike
    y: ArrayLike  # NaN leaves a gap
    style: str  # a CSS class; "band" is filled
    name: str = ""


class Axis:
    def __init__(self, values: Floats, start: int, end: int, *, whole: bool = False) -> None:
        """Maps the values' range onto pixels `start` to `end`."""
        known = values[np.isfinite(values)]
        low, high = (float(known.min()), float(known.max())) if len(known) else (0.0, 1.0)
        flat = high - low <= 1e-9 * abs(high)
        margin = max(abs(high) * 0.05, 0.05) if flat else 0.03 * (high - low)
        self.low, self.high, self.start, self.end = low - margin, high + margin, start, end
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(each * power for each in (1, 2, 5, 10) if each * power >= rough)
        self.step = max(step, 1) if whole else step

    def __call__(self, values: ArrayLike) -> Floats:
        share = (np.asarray(values, float) - self.low) / (self.high - self.low)
        return np.asarray(np.round(self.start + share * (self.end - self.start), 1))

    def ticks(self) -> list[tuple[Floats, str]]:
        counts = range(math.ceil(self.low / self.step), math.floor(self.high / self.step) + 1)
        return [(self(count * self.step), f"{count * self.step:,.10g}") for count in counts]


class Chart:
    width, top = 440, 8

    def __init__(
        self,
        title: str,
        x_name: str,
        lines: Sequence[Line],
        *,
        mark: tuple[float, str] | None = None,
        counted: bool = False,
        height: int = 220,
    ) -> None:
        """Lays out the lines. `mark` is a labelled upright one, and `counted` makes x whole."""
        self.title, self.x_name, self.mark, self.height = title, x_name, mark, height
        self.lines = [line for line in lines if np.size(line.y)]
        self.bottom = height - (38 if x_name else 22)
        self.y = Axis(np.hstack([line.y for line in lines], dtype=float), self.bottom, self.top)
        self.left = 14 + 7 * max((len(text) for _, text in self.y.ticks()), default=1)
        xs = np.hstack([line.x for line in lines], dtype=float)
        self.x = Axis(xs, self.left, self.width - 12, whole=counted)

    def points(self, line: Line) -> Floats:
        points = np.column_stack([self.x(line.x), self.y(line.y)])
        return np.asarray(points[np.isfinite(points[:, 1])])

    def path(self, line: Line) -> str:
        x, y = self.x(line.x), self.y(line.y)
        if len(y) > MOST_POINTS and line.style != "band":
            starts = np.linspace(0, len(y), MOST_POINTS // 2, endpoint=False).astype(int)
            ends = np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)
            x, y = x[starts].repeat(2), np.column_stack(ends).ravel()
        known = np.isfinite(y)
        fresh = ~np.concatenate([[False], known[:-1]])
        # "h0" with round caps draws a point that has no neighbour.
        steps = zip(x[known], y[known], fresh[known], strict=True)
        return "".join(f"M{a:g} {b:g}h0" if new else f"L{a:g} {b:g}" for a, b, new in steps)


def draw_heat_map(shares: Array) -> str:
    """Draws [rows, columns] between 0 and 1 as a `data:` URL, one pixel a cell."""
    image = Image.fromarray((np.nan_to_num(shares).clip(0, 1) * 63).round().astype(np.uint8))
    stops = np.linspace(0, 63, len(HEAT))
    palette = [np.interp(np.arange(64), stops, channel) for channel in HEAT.T]
    image.putpalette(np.column_stack(palette).astype(np.uint8).tobytes())
    image.save(file := BytesIO(), "PNG")
    return "data:image/png;base64," + b64encode(file.getvalue()).decode()


TABLE_CLASSES = 20  # with more, the confusion matrix is an image
IMAGE_CLASSES = 400
PAIRS, MISTAKES, CHANNELS, CHARACTERS = 10, 6, 4, 400
MIN_CONFIDENCES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
STYLES = ("first", "second", "third", "plain")

Section = dict[str, Any]  # for a template


def describe_id(item: object, task: Task) -> Section:
    return {
        "id": item.get("id") if isinstance(item, Mapping) else None,
        "text": None,
        "chart": None,
    }


def describe_text(item: object, task: Task) -> Section:
    fields: Mapping[str, Any] = item if isinstance(item, Mapping) else {"text": item}
    texts = (fields.get(key) or "" for key in ("text", "pair"))
    cut = (text[:CHARACTERS] + "…" * (len(text) > CHARACTERS) for text in texts if text)
    return describe_id(item, task) | {"text": " | ".join(cut)}


def describe_sequence(item: object, task: Task) -> Section:
    values, names = task.parse([item]).groups[0].values, task.contract.channels
    lines = [
        Line(np.arange(len(values)), channel, style, name if len(names) > 1 else "")
        for channel, style, name in zip(values.T[:CHANNELS], STYLES, names, strict=False)
    ]
    return describe_id(item, task) | {"chart": Chart("", "", lines, counted=True, height=150)}


def build_class_section(holdout: LabelledItems, rows: LabelRows, task: Task) -> Section:
    labels, wrong, records = rows.labels, rows.losses > 0, score_each_label(rows)
    if rows.multi_label:
        own = zip(records, task.contract.thresholds, strict=False)  # of the model's own labels
        return {"template": "label_sets", "rows": list(own)}
    present = [records[each] for each in np.union1d(rows.actual, rows.predicted)]
    mistakes = np.stack([rows.actual, rows.predicted], 1)[wrong]
    pairs, counts = np.unique(mistakes, axis=0, return_counts=True)
    confident = ((least, rows.confidence >= least) for least in MIN_CONFIDENCES)
    return {
        "template": "classes",
        "rows": sorted(present, key=lambda each: each["f1"]),
        "pairs": [
            (*(labels[each] for each in pairs[place]), int(counts[place]))
            for place in np.argsort(-counts, kind="stable")[:PAIRS]
        ],
        "confusion": count_confusions(rows),
        "reliability": draw_reliability(rows),
        "coverage": [
            (x, kept.mean(), (~wrong[kept]).mean()) for x, kept in confident if kept.any()
        ],
        "mistakes": find_worst_mistakes(rows, holdout.items),
        "wrong": int(wrong.sum()),
    }


def count_confusions(rows: LabelRows) -> dict[str, Any]:
    """Counts true classes down against answers across. A large matrix becomes an image."""
    present, counts = confusion_matrix(rows, IMAGE_CLASSES)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    if len(counts) > TABLE_CLASSES:
        return {"image": draw_heat_map(shares**0.5)}
    labels = [rows.labels[each] for each in present]
    return {"image": None, "labels": labels, "counts": counts.tolist(), "shares": shares.tolist()}


def draw_reliability(rows: LabelRows) -> Chart:
    _, confidence, accuracy = reliability(rows)
    lines = [
        Line([0, 1], [0, 1], "guide", "honest"),
        Line(confidence, accuracy, "first dotted", "this model"),
    ]
    return Chart("Accuracy by confidence", "confidence", lines)


def find_worst_mistakes(rows: LabelRows, items: Sequence[object]) -> list[dict[str, Any]]:
    """Finds the items whose true class got the least: the mistakes, or else the closest calls."""
    truths, predicted = rows.actual_probability, rows.predicted
    order = np.argsort(truths, kind="stable")
    wrong = order[(predicted != rows.actual)[order]]
    return [
        {
            "truth": rows.labels[rows.actual[place]],
            "answer": rows.labels[predicted[place]],
            "confidence": rows.confidence[place],
            "item": items[place],
        }
        for place in (wrong[:MISTAKES] if len(wrong) else order[: MISTAKES // 2])
    ]


def build_entity_section(holdout: LabelledItems, rows: EntityRows, task: Task) -> Section:
    return {"template": "entities", "rows": score_each_label(rows)}


def build_estimate_section(holdout: LabelledItems, rows: NumberRows, task: Task) -> Section:
    truth, values = rows.actual, rows.point
    shown = np.argsort(values)[:: -(-len(values) // MOST_POINTS)]
    lines = [
        Line(values[shown], truth[shown], "first dotted scattered", "items"),
        Line(values[shown], values[shown], "guide", "exact"),
    ]
    if rows.band is not None:
        low, high = rows.band[:, shown]
        lines += [
            Line(values[shown], low, "second", "interval"),
            Line(values[shown], high, "second"),
        ]
    mistakes = [
        {"truth": truth[n], "answer": values[n], "item": holdout.items[n]}
        for n in np.argsort(-rows.losses, kind="stable")[:MISTAKES]
    ]
    chart = Chart("True value by answer", "answer", lines)
    return {"template": "estimates", "chart": chart, "mistakes": mistakes}


FORECASTS = 200  # windows times channels
MOST_COVARIATES = 40
MOST_CATEGORIES = 16
EXAMPLES, WORST, CANDIDATES = 4, 2, 500
HISTORY_STEPS = 60  # at least; or else three horizons


class CovariateTrials:
    """Forecasts of some windows, to compare with those from changed inputs."""

    def __init__(self, backtest: Backtest, model: Runner, task: TrainedTask) -> None:
        channels = backtest.panel.values.shape[1]
        windows = backtest.spread(max(2, FORECASTS // channels))
        self.model, self.rows = model, next(task.runs(windows, task.contract.horizon))
        self.actual = backtest.actual(windows)[:, : task.contract.horizon]
        self.scales = backtest.mase_scales[windows.series, None]
        self.usual = self.forecast_medians([])

    def forecast_medians(self, changes: Sequence[tuple[str, int, Floats | float]]) -> Floats:
        """Forecasts with new values in some columns of the named inputs."""
        inputs = {name: array.copy() for name, array in self.rows.inputs.items()}
        for name, column, values in changes:
            inputs[name][..., column] = values

        def runs() -> Runs[Floats]:
            outputs = yield replace(self.rows, inputs=inputs)
            return outputs["quantiles"][:, MEDIAN, : self.actual.shape[1]]

        return self.model.run(Plan(runs(), self.rows.tokens))

    def measure_error_rise(self, columns: dict[str, int]) -> float | None:
        """Measures the share by which MASE rises when these columns are shuffled over windows."""
        order, inputs = np.random.default_rng(0).permutation(self.rows.count), self.rows.inputs
        changed = [(name, n, inputs[name][order, ..., n]) for name, n in columns.items()]
        before, after = (
            float(np.nansum(np.abs(self.actual - each) / self.scales))
            for each in (self.usual, self.forecast_medians(changed))
        )
        return after / before - 1 if before else None

    def try_changes(self, covariate: Covariate, column: int) -> list[tuple[str, float]]:
        """Changes the coming values, and gives the share by which each change moves forecasts."""

        def forecast_medians(values: Floats | float) -> Floats:
            return self.forecast_medians([("future", column, values)])

        coming, size = self.rows.inputs["future"][..., column], np.abs(self.usual).sum() or 1.0
        if covariate.categories is not None:
            plain = forecast_medians(0 if covariate.name != HOLIDAY_NAME else -1)
            names = covariate.categories[:MOST_CATEGORIES]
            changes = [(name, forecast_medians(place) - plain) for place, name in enumerate(names)]
        elif np.isin(coming[~np.isnan(coming)], (0, 1)).all():
            changes = [("1 in place of 0", forecast_medians(1) - forecast_medians(0))]
        else:
            higher = forecast_medians(coming + covariate.std)
            changes = [(f"{covariate.std:.3g} higher", higher - self.usual)]
        return [(name, float(change.sum() / size)) for name, change in changes]


def measure_covariate_effects(backtest: Backtest, model: Runner) -> list[dict[str, Any]]:
    """Gives a row for each covariate, from the one that the forecasts rely on most."""
    task = cast(TrainedTask, model.task)
    contract = task.contract
    if not (contract.past or contract.static or contract.known):
        return []
    trials, rows = CovariateTrials(backtest, model, task), []
    first_known = len(contract.past) + bool(contract.gap)
    roles = [
        *(
            (each, "known in advance", {"future": place, "covariates": first_known + place})
            for place, each in enumerate(contract.known)
        ),
        *((each, "static", {"static": place}) for place, each in enumerate(contract.static)),
        *((each, "past", {"covariates": place}) for place, each in enumerate(contract.past)),
    ]
    for covariate, role, columns in roles[:MOST_COVARIATES]:
        what_ifs = trials.try_changes(covariate, columns["future"]) if "future" in columns else []
        rise = trials.measure_error_rise(columns)
        rows.append({"name": covariate.name, "role": role, "rise": rise, "what_ifs": what_ifs})
    return sorted(rows, key=lambda row: -(row["rise"] or 0))


def build_forecast_section(backtest: Backtest, model: Runner, task: Task) -> Section:
    shown, worst = backtest.spread(EXAMPLES), find_worst_windows(backtest, model)
    examples, mistakes = backtest.forecast(model, shown), backtest.forecast(model, worst)
    channels, furthest = examples.actual.shape[2], find_worst_channels(mistakes)
    return {
        "template": "forecasts",
        "effects": [],
        "examples": [draw_forecast(shown, examples, n, n % channels) for n in range(len(shown))],
        "worst": [draw_forecast(worst, mistakes, *each) for each in enumerate(furthest)],
    }


def build_covariate_section(backtest: Backtest, model: Runner, task: Task) -> Section:
    """Adds the effects of covariates to the section of a forecaster that was trained here."""
    effects = measure_covariate_effects(backtest, model)
    return build_forecast_section(backtest, model, task) | {"effects": effects}


def find_worst_windows(backtest: Backtest, model: Runner) -> Windows:
    """Finds the forecasts with the largest scaled error, among some that do not overlap."""
    windows = replace(backtest, stride=max(backtest.stride, backtest.horizon)).spread(CANDIDATES)
    errors = np.nan_to_num(mase(backtest.forecast(model, windows))[0]).mean((1, 2))
    return windows.take(np.argsort(errors)[::-1][:WORST])


def find_worst_channels(found: NumberRows) -> list[int]:
    """Finds each window's channel whose error is largest for the width of its band."""
    assert found.band is not None
    widths = (found.band[1] - found.band[0]).sum(1).clip(1e-12)
    return list((np.nansum(found.losses, 1) / widths).argmax(1).tolist())


def draw_forecast(windows: Windows, found: NumberRows, index: int, channel: int) -> Chart:
    assert found.band is not None
    panel, median = windows.panel, found.point[index, :, channel]
    low, high = found.band[:, index, :, channel]
    origin = windows.origins[index]
    history = panel.values[windows.starts[index] : origin, channel]
    past = history[-max(3 * len(median), HISTORY_STEPS) :]
    ahead = np.arange(1, len(median) + 1)
    lines = [
        Line(np.hstack([ahead, ahead[::-1]]), np.hstack([low, high[::-1]]), "band", "10% to 90%"),
        Line(np.arange(1 - len(past), 1), past, "plain", "history"),
        Line(ahead, found.actual[index, :, channel], "second", "actual"),
        Line(ahead, median, "first", "forecast"),
    ]
    names = windows.id(index), panel.names[channel] if panel.names else None
    title = ": ".join(str(name) for name in names if name is not None)
    last = panel.times.label(origin - 1) if panel.times else "the last one known"
    return Chart(title, f"steps after {last}", lines, counted=True)
