"""`evaluate`: one model's scores beside the baselines, in detail, and row by row."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError
from ..core.items import Corpus, Roster, list_ids
from ..core.panel import Panel
from ..core.windows import Windows
from ..encoder.classify import JOINER
from ..forecaster.spec import Backtesting
from ..forecaster.task import ForecastTask
from ..io.answers import id_column
from ..io.entities import list_entity_labels
from ..io.options import Reading, Source
from ..pipeline import Pipeline
from ..runtime.bundle import read_learned
from ..task import Route, Runner, Scores, Task
from . import metrics
from .backtest import Backtest, read_backtest
from .baselines import DESCRIPTIONS
from .items import ItemRows, LabelledItems, predict_items, read_items
from .metrics import (
    DECILES,
    FORECAST_METRICS,
    POINT_METRICS,
    EntityRows,
    LabelRows,
    NumberRows,
    Totals,
)

if TYPE_CHECKING:
    import pyarrow as pa

DETAILED = (*POINT_METRICS, metrics.wql, metrics.coverage)
LARGE_BIAS = 0.1  # of the actual values' sum
LEAST_COVERAGE, MOST_COVERAGE = 0.7, 0.9
FEWEST_STEPS = 50  # with fewer, an exact band often falls outside those

Holdout = LabelledItems | Backtest  # inputs whose right answers are known


class Output(NamedTuple):
    """Where `evaluate` sends each answer beside the right one."""

    write: Callable[[Iterator["pa.Table"]], object]
    spelled: bool  # times are strings


def read_holdout(
    task: Task,
    source: Source,
    reading: Reading,
    asked: Backtesting | None = None,
    learned: Array | None = None,
) -> Holdout:
    if isinstance(task, ForecastTask):
        return read_backtest(source, reading, asked or Backtesting(), task.spec, learned)
    return read_items(task, source, reading)


def score_model(model: Runner, holdout: Holdout) -> Scores:
    """Gives a model's scores over all rows, with the baselines beside them."""
    if isinstance(holdout, LabelledItems):
        return score_items(model.task, predict_items(model, holdout))
    totals = Totals(FORECAST_METRICS)
    for _, rows in holdout.forecast_all(model):
        totals.add(rows)
    return describe_backtest(holdout, totals.pool())


def choose_route(model: Pipeline, flags: Iterable[str]) -> Route:
    """Chooses the main route, unless one of these flags belongs to another route alone."""
    others = set(flags) - model.main_route.evaluation.model_fields.keys()
    owners = (r for r in model.routes.values() if others & r.evaluation.model_fields.keys())
    return next(owners, model.main_route)


def evaluate_model(
    model: Pipeline,
    route: Route,
    source: Source,
    reading: Reading,
    asked: Any,
    output: Output | None = None,
) -> tuple[Scores, Scores]:
    """Gives the pooled scores, and those of each series, step or class. The model runs once.

    `asked` is the route's `evaluation` record.
    """
    if route.name == "embed":
        raise InputError(
            "An embedder has no right answers to score. To see how well its vectors tell your "
            "classes apart, run `seqserve train classifier FILE --from` it."
        )
    details: Scores = {}
    learned = read_learned(model.bundle)
    if route.name == "anomalies":
        scores = evaluate_anomalies(model, source, reading, asked, output)
    elif isinstance(holdout := read_holdout(model.task, source, reading, asked, learned), Backtest):
        scores, details = evaluate_backtest(model, holdout, output)
    else:
        rows = predict_items(model, holdout)
        if output:
            output.write(iter([format_items(holdout, rows)]))
        scores = score_items(model.task, rows)
        if not isinstance(rows, NumberRows):
            details = detail_labels(rows)
    return scores | {"precision": model.session.precision}, details


def evaluate_anomalies(
    model: Pipeline, source: Source, reading: Reading, asked: Any, output: Output | None
) -> Scores:
    from ..anomalies.evaluation import score_windows  # it loads Arrow

    results = score_windows(model, source, reading, asked)
    if output:
        output.write(results.rows(spelled=output.spelled))
    return results.scores


def to_records(columns: Mapping[str, Any], kept: Array | slice = slice(None)) -> list[Scores]:
    """Turns the `kept` rows of some columns into a JSON list, with None for NaN."""
    lists = (np.array(column, object)[kept].tolist() for column in columns.values())
    cells = ([cell if cell == cell else None for cell in each] for each in lists)
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


def score_items(task: Task, rows: ItemRows) -> Scores:
    if isinstance(rows, NumberRows):
        return metrics.score_regressor(rows, task.contract.target.mean)
    if isinstance(rows, EntityRows):
        scores, known = metrics.score_tagger(rows), list_entity_labels(task.contract.labels)
    else:
        scores, known = metrics.score_classifier(rows), task.contract.labels
    unknown = list(rows.labels[len(known) :])
    return scores | ({"unknown_labels": unknown} if unknown else {})


def detail_labels(rows: LabelRows | EntityRows) -> Scores:
    """Gives each label's scores. Classes that neither occur nor are predicted are left out."""
    columns = {"label": rows.labels, **metrics.score_each_label(rows)}
    if isinstance(rows, EntityRows) or rows.multi_label:
        return {"by_class": to_records(columns)}
    present, matrix = metrics.confusion_matrix(rows)
    confusion = {"labels": [rows.labels[each] for each in present], "matrix": matrix.tolist()}
    return {"by_class": to_records(columns, present), "confusion": confusion}


def format_items(labelled: LabelledItems, rows: ItemRows) -> "pa.Table":
    """Makes the table of `--output`, with a row for each item, or each entity."""
    from ..io.table import as_arrow, restore_type, table_of, text_array, texts_at

    items = labelled.items
    roster = Roster(len(items), list_ids(items.ids))
    texts = items.columns if isinstance(items, Corpus) else {}
    columns: dict[str, Any] = {"id": restore_type(id_column(roster), items.id_type)}
    if isinstance(rows, EntityRows):
        both = np.concatenate([rows.actual, rows.predicted])
        spans, which = np.unique(both, return_inverse=True, axis=0)
        sides = np.split(which.ravel(), [len(rows.actual)])
        actual, predicted = (np.isin(np.arange(len(spans)), each) for each in sides)
        owners, starts, ends, labels = np.ascontiguousarray(spans.T)
        columns = {"id": columns["id"].take(as_arrow(owners)), "start": starts, "end": ends}
        columns["text"] = text_array([texts["text"][n][a:b] for n, a, b, _ in spans.tolist()])
        columns |= {"label": texts_at(rows.labels, labels), "actual": actual}
        return table_of(columns | {"predicted": predicted, "correct": actual & predicted})
    columns |= {name: text_array(cells.tolist()) for name, cells in texts.items()}
    if isinstance(rows, NumberRows):
        columns |= {"actual": rows.actual, "value": rows.point, "error": rows.error}
        if rows.band is not None:
            columns["low"], columns["high"] = rows.band
    elif rows.multi_label:
        for name, mask in (("actual", rows.actual), ("labels", rows.predicted)):
            columns[name] = text_array(
                [JOINER.join(compress(rows.labels, x)) for x in mask.tolist()]
            )
        columns["correct"] = rows.mistakes == 0
    else:
        columns |= {
            "actual": texts_at(rows.labels, rows.actual),
            "label": texts_at(rows.labels, rows.predicted),
            "correct": rows.mistakes == 0,
            "confidence": rows.confidence,
            "actual_probability": rows.actual_probability,
        }
    return table_of(columns)


def evaluate_backtest(
    model: Runner, backtest: Backtest, output: Output | None
) -> tuple[Scores, Scores]:
    """Adds up a backtest piece by piece, so its rows need not fit in memory."""
    panel, steps, channels = (
        backtest.panel,
        np.arange(backtest.horizon),
        name_channels(backtest.panel),
    )
    pooled, by_step = Totals(FORECAST_METRICS), Totals(DETAILED, len(steps))
    by_series = Totals(DETAILED, len(panel) * len(channels))

    def add_pieces() -> Iterator[tuple[Windows, NumberRows]]:
        for windows, rows in backtest.forecast_all(model):
            pooled.add(rows)
            by_step.add(rows, steps[:, None])
            by_series.add(rows, group_by_series(windows))
            yield windows, rows

    pieces = add_pieces()
    if output:
        output.write(format_forecasts(panel, pieces, spelled=output.spelled))
    deque(pieces, maxlen=0)
    ids = id_column(replace(panel.roster, carried=None)).to_pylist()  # in types that JSON has
    counts = np.bincount(backtest.windows.series, minlength=len(panel)).repeat(len(channels))
    series = {
        "id": [ids[place] for place in panel.places.repeat(len(channels)).tolist()],
        "channel": channels * len(panel),
        "windows": counts,
    }
    return describe_backtest(backtest, pooled.pool()), {
        "by_series": to_records(series | by_series.by_group(), counts > 0),
        "by_step": to_records({"step": steps + 1} | by_step.by_group()),
    }


def name_channels(panel: Panel) -> list[str]:
    return list(panel.names or map(str, range(1, panel.values.shape[1] + 1)))


def group_by_series(windows: Windows) -> Array:
    """Numbers the rows so that each channel of a series is a group: [windows, 1, channels]."""
    channels = windows.panel.values.shape[1]
    return np.asarray(windows.series[:, None, None] * channels + np.arange(channels))


def format_forecasts(
    panel: Panel, pieces: Iterable[tuple[Windows, NumberRows]], *, spelled: bool
) -> Iterator["pa.Table"]:
    """Makes the tables of `--output`, with a row for each known value of each forecast.

    `cutoff` is the last time that a forecast read. Without times, it and `time` count steps.
    """
    from ..io.table import as_arrow, table_of, texts_at
    from ..io.writing import time_column

    ids, times = id_column(panel.roster), panel.times
    days = bool(times and times.dated and (times.wall == times.wall.astype("M8[D]")).all())

    def format_times(rows: Array, series: Array) -> "pa.Array":
        if times is None:
            return as_arrow(rows - panel.starts[series] + 1)
        _, firsts, which = np.unique(times.ticks[rows], return_index=True, return_inverse=True)
        distinct = times[rows[firsts]]
        labels = distinct.labels(days=days) if spelled else None
        return time_column(distinct, labels).take(as_arrow(which))

    for windows, found in pieces:
        assert found.mean is not None and found.deciles is not None
        window, channel, step = np.nonzero(~np.isnan(found.actual.swapaxes(1, 2)))
        series, origins = windows.series[window], windows.origins[window]
        lines = {"actual": found.actual, "point": found.point, "mean": found.mean}
        lines |= {f"q{level}": line for level, line in zip(DECILES, found.deciles, strict=True)}
        columns = {
            "id": ids.take(as_arrow(panel.places[series])),
            "channel": texts_at(name_channels(panel), channel),
            "cutoff": format_times(origins - 1, series),
            "step": step + 1,
            "time": format_times(origins + step, series),
            **{name: line[window, step, channel] for name, line in lines.items()},
        }
        yield table_of(columns)


def describe_backtest(backtest: Backtest, scores: Scores) -> Scores:
    """Adds the baselines' scores, the backtest's settings and a verdict in plain sentences."""
    baselines, windows = backtest.baseline_scores, len(backtest.windows)
    notes = list(describe_losses(scores, baselines))
    notes = notes or ["The model is no worse than any baseline in MSE, MAE and MASE."]
    notes += describe_bias(scores)
    if windows * backtest.horizon >= FEWEST_STEPS:
        notes += describe_coverage(scores["coverage"])
    return scores | {
        "baselines": baselines,
        "windows": windows,
        **{name: getattr(backtest, name) for name in ("horizon", "stride", "season", "scaled")},
        "notes": notes + backtest.notes,
    }


def describe_losses(scores: Scores, baselines: dict[str, Scores]) -> Iterator[str]:
    for name, theirs in baselines.items():
        lost = [
            f"{key.upper()} {scores[key]:.4g} against {theirs[key]:.4g}"
            for key in ("mse", "mae", "mase")
            if scores[key] is not None and scores[key] > theirs[key]
        ]
        message = f"The model loses to {DESCRIPTIONS[name]}: {', '.join(lost)}."
        if scores["mean_mse"] <= theirs["mse"] < scores["mse"]:
            message += f" The model's `mean` has the lower MSE, {scores['mean_mse']:.4g}."
        if lost:
            yield message


def describe_bias(scores: Scores) -> Iterator[str]:
    of_points, of_means = shares = scores["bias"], scores["mean_bias"]
    if of_points is None or max(abs(of_points), abs(of_means)) <= LARGE_BIAS:
        return
    points, means = (f"{abs(x):.0%} too {'high' if x > 0 else 'low'}" for x in shares)
    advice = " To add forecasts up, ask for `mean` (--mean)." * (abs(of_means) < abs(of_points))
    yield f"Added up, the forecasts are {points}, and their means {means}.{advice}"


def describe_coverage(coverage: float) -> Iterator[str]:
    held = f"The 80% band held {coverage:.0%} of the values"
    if coverage < LEAST_COVERAGE:
        yield f"{held}: it is too narrow."
    if coverage > MOST_COVERAGE:
        yield f"{held}: it is too wide, or many lie on its edge, as zeros do."
