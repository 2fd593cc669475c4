"""`report.html`: its charts, the section for each kind of model, and what every model has."""

import json
import math
import time
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor, nn

from seqserve.core.arrays import Array, Floats
from seqserve.core.windows import Windows
from seqserve.encoder.input import Input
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
from seqserve.evaluate.scoring import Holdout
from seqserve.evaluate.summary import TERMS, compare_graphs, format_number, summarize_scores
from seqserve.forecaster.calendar import HOLIDAY_NAME
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.trained import MEDIAN, TrainedTask
from seqserve.model import Model
from seqserve.runtime.bundle import Manifest, Precision, find_next_version
from seqserve.runtime.plan import Plan, Rows, Runs
from seqserve.task import Runner, Task

from ..blocks import Attention, Layout, RelativeBias
from ..graph.framing import Framing
from ..models.network import Network
from .verify import Draft, run_framed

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


def build_section(draft: Draft, precision: Precision) -> Section:
    """Builds the section on the validation data, from before any refit. It names its `template`."""
    holdout, model = draft.holdout, draft.models[precision]
    if isinstance(holdout, Backtest):
        own = next(each.scores for each in draft.graphs if each.precision == precision)
        section = build_forecast_section(holdout, holdout.before_refit or model)
        section["scores"] = holdout.validated or own
    elif holdout and (build := ITEM_SECTIONS.get(model.task.serves)):
        rows = holdout.before_refit or draft.rows[precision]
        section = build(rows, holdout.items, model.task) | {"scores": holdout.score(model, rows)}
    else:
        return {}
    return section | {"refit": holdout.before_refit is not None}


def build_class_section(rows: LabelRows, items: Sequence[object], task: Task) -> Section:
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
        "mistakes": find_worst_mistakes(rows, items, task),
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


def find_worst_mistakes(
    rows: LabelRows, items: Sequence[object], task: Task
) -> list[dict[str, Any]]:
    """Finds the items whose true class got the least: the mistakes, or else the closest calls."""
    truths, predicted = rows.actual_probability, rows.predicted
    order = np.argsort(truths, kind="stable")
    wrong = order[(predicted != rows.actual)[order]]
    return [
        {
            "truth": rows.labels[rows.actual[place]],
            "answer": rows.labels[predicted[place]],
            "confidence": rows.confidence[place],
            "item": describe_item(items[place], task),
        }
        for place in (wrong[:MISTAKES] if len(wrong) else order[: MISTAKES // 2])
    ]


def describe_item(item: object, task: Task) -> dict[str, Any]:
    fields: Mapping[str, Any] = item if isinstance(item, Mapping) else {"text": item}
    shown: dict[str, Any] = {"id": fields.get("id"), "text": None, "chart": None}
    if task.field == "texts":
        texts = (fields.get(key) or "" for key in ("text", "pair"))
        cut = (text[:CHARACTERS] + "…" * (len(text) > CHARACTERS) for text in texts if text)
        shown["text"] = " | ".join(cut)
    elif task.field == "sequences":
        values, names = task.parse([item]).groups[0].values, task.contract.channels
        lines = [
            Line(np.arange(len(values)), channel, style, name if len(names) > 1 else "")
            for channel, style, name in zip(values.T[:CHANNELS], STYLES, names, strict=False)
        ]
        shown["chart"] = Chart("", "", lines, counted=True, height=150)
    return shown


def build_entity_section(rows: EntityRows, items: Sequence[object], task: Task) -> Section:
    return {"template": "entities", "rows": score_each_label(rows)}


def build_estimate_section(rows: NumberRows, items: Sequence[object], task: Task) -> Section:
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
        {"truth": truth[n], "answer": values[n], "item": describe_item(items[n], task)}
        for n in np.argsort(-rows.losses, kind="stable")[:MISTAKES]
    ]
    chart = Chart("True value by answer", "answer", lines)
    return {"template": "estimates", "chart": chart, "mistakes": mistakes}


ITEM_SECTIONS: dict[str, Callable[..., Section]] = {
    "classifier": build_class_section,
    "regressor": build_estimate_section,
    "tagger": build_entity_section,
}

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
    task = model.task
    if not isinstance(task, TrainedTask):
        return []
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


def build_forecast_section(backtest: Backtest, model: Runner) -> Section:
    shown, worst = backtest.spread(EXAMPLES), find_worst_windows(backtest, model)
    examples, mistakes = backtest.forecast(model, shown), backtest.forecast(model, worst)
    channels, furthest = examples.actual.shape[2], find_worst_channels(mistakes)
    return {
        "template": "forecasts",
        "effects": measure_covariate_effects(backtest, model),
        "examples": [draw_forecast(shown, examples, n, n % channels) for n in range(len(shown))],
        "worst": [draw_forecast(worst, mistakes, *each) for each in enumerate(furthest)],
    }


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


FEWEST_RUNS, MOST_RUNS, SECONDS = 3, 50, 0.2
MOST_PIXELS = 96  # a side


def measure_latencies(models: Mapping[Precision, Model], rows: Rows) -> dict[Precision, float]:
    """Times each graph's median run. They take turns, so a busy machine slows them alike."""
    times: dict[Precision, list[float]] = {precision: [] for precision in models}
    deadline = time.perf_counter() + SECONDS
    for run in range(1, MOST_RUNS + 1):
        for precision, model in models.items():
            start = time.perf_counter()
            model.session.run(rows.inputs)
            times[precision].append(time.perf_counter() - start)
        if run >= FEWEST_RUNS and time.perf_counter() > deadline:
            break
    return {precision: float(np.median(each)) for precision, each in times.items()}


def describe_graphs(
    folder: Path, manifest: Manifest, models: Mapping[Precision, Model], rows: Rows, key: str
) -> list[dict[str, Any]]:
    """Gives a row for each graph, with the change in the score `key` from the first, fp32."""
    seconds = measure_latencies(models, rows)
    return [
        {
            "name": f"{graph.device} {graph.precision}",
            "default": (graph.device, graph.precision) == ("cpu", manifest.precision),
            "change": compare_graphs(graph, manifest.graphs[0], key),
            "bytes": sum((folder / name).stat().st_size for name in graph.files),
            "seconds": seconds[graph.precision] if graph.device == "cpu" else None,
            "error": graph.error,
        }
        for graph in manifest.graphs
    ]


def compute_attention_weights(
    block: Attention,
    x: Tensor,
    layout: Layout[Tensor],
    bias: RelativeBias | None = None,
    memory: Tensor | None = None,
) -> list[Tensor]:
    """Computes each head's weights [queries, keys] in the first row, from `forward`'s arguments."""
    q, k, _ = block.project(x[:1], None if memory is None else memory[:1])
    offsets = block.score_offsets(q, k, layout, bias)
    offsets = torch.zeros(()) if offsets is None else offsets[0] if offsets.ndim == 4 else offsets
    offsets = offsets.expand(q.shape[1], q.shape[2], k.shape[2])
    size = min(q.shape[2], MOST_PIXELS), min(k.shape[2], MOST_PIXELS)
    heads = []
    for query, key, offset in zip(q[0], k[0], offsets, strict=True):  # a long item's maps are big
        weights = (query @ key.T * block.scale + offset).softmax(-1)
        heads.append(nn.functional.adaptive_avg_pool2d(weights[None], size)[0])
    return heads


def draw_attention_maps(network: Network, framing: Framing, rows: Rows) -> list[dict[str, Any]]:
    """Gives the name of each layer that has attention weights, and an image for each head."""
    layers: dict[nn.Module, dict[str, Any]] = {}
    names = {block: name for name, block in network.named_modules() if isinstance(block, Attention)}

    def record(block: Attention, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if block not in layers and arguments[0].shape[1] > 1:
            heads = compute_attention_weights(block, *arguments, **keywords)
            digits = [int(part) + 1 for part in names[block].split(".") if part.isdigit()]
            layers[block] = {
                "name": f"Layer {digits[-1]}" if digits else names[block],
                "tokens": arguments[0].shape[1],
                "heads": [draw_heat_map((each / each.max()).numpy() ** 0.7) for each in heads],
            }

    with ExitStack() as hooks:
        for block in names:
            hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
        run_framed(network, framing, rows.inputs)
    return list(layers.values())


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {"number": format_number, "commas": "{:,}".format, "percent": "{:.1%}".format}


def write_report(path: Path, manifest: Manifest, draft: Draft) -> None:
    network, models, holdout = draft.network, draft.models, draft.holdout
    model = models[manifest.precision]
    item, rows = choose_shown_item(model.task, holdout)
    training = manifest.training or {}
    settings = {"architecture": manifest.architecture, "training": training.get("config")}
    section = build_section(draft, manifest.precision)
    shown = section.get("scores") or manifest.validation_scores or {}
    summary = summarize_scores(shown, sparse=bool(manifest.contract.get("sparse")))
    page = templates.get_template("report.html").render(
        name=model.bundle.name,
        version=find_next_version(path.parents[1]),
        manifest=manifest,
        summary=summary,
        parameters=sum(each.numel() for each in network.parameters()),
        training=training,
        curves=draw_curves(training),
        section=section,
        layers=draw_attention_maps(network, draft.framing, rows),
        item=describe_item(item, model.task) if isinstance(model.task, Input) else None,
        graphs=describe_graphs(path.parent, manifest, models, rows, summary.key),
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def choose_shown_item(task: Task, holdout: Holdout | None) -> tuple[object, Rows]:
    """Chooses the item whose attention is drawn, and its rows. A backtest gives only rows."""
    if isinstance(holdout, Backtest) and (sampled := holdout.sample(task, 1)):
        return None, sampled[0]
    real = holdout.items[:1] if isinstance(holdout, LabelledItems) else []
    return next(
        (item, rows) for item in [*real, *task.probes()] for rows in task.first_rows([item])
    )


def draw_curves(training: Mapping[str, Any]) -> list[Chart]:
    """Draws the losses, then a chart for each other validation score."""
    history = training.get("history", [])

    def line(key: str, name: str, style: str) -> Line:
        points = [(epoch, each[key]) for epoch, each in enumerate(history, 1) if key in each]
        return Line([x for x, _ in points], [y for _, y in points], style, name)

    if not history:
        return []
    validated = sum("loss" in each for each in history)
    mark: tuple[float, str] | None = None
    if 0 < validated < len(history):
        mark = validated + 0.5, "all items from here"
    elif training.get("best_epoch", len(history)) < len(history):
        mark = training["best_epoch"], "weights kept"
    losses = [
        line("train_loss", "training data", "first"),
        line("loss", "validation data", "second"),
    ]
    charts = [Chart("Training objective", "epoch", losses, mark=mark, counted=True)]
    for key in sorted(history[0].keys() - {"train_loss", "loss"}):
        title = f"{TERMS[key][0] if key in TERMS else key.capitalize()} after each epoch"
        charts.append(Chart(title, "epoch", [line(key, "", "second")], counted=True))
    return charts
