"""Gathers the report's sections, and fills the template."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from seqserve.encoder.classify.holdout import ItemHoldout, LabelledHoldout
from seqserve.encoder.classify.set_scores import LabelSetHoldout
from seqserve.encoder.classify.task import ClassifierTask
from seqserve.encoder.regress.holdout import NumericHoldout
from seqserve.forecaster.backtest.rolling import Backtest
from seqserve.routes.task import Holdout, Task
from seqserve.runtime.manifest import Manifest
from seqserve.runtime.plan import Rows

from ..export.bundle import Draft
from .attention import attention_maps
from .charts import Chart, Line
from .classes import class_section, show_item
from .estimates import estimate_section
from .forecasts import forecast_section
from .graphs import graph_rows
from .label_sets import set_section


def number(value: float | None) -> str:
    if value is None:
        return "n/a"
    if 1e7 <= abs(value) < 1e21:
        return f"{value:,.0f}"
    if 100 <= abs(value) < 1e7:
        return f"{value:,.1f}"
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 100 else f"{value:.3g}"


templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {"number": number, "commas": "{:,}".format, "percent": "{:.1%}".format}


def write_report(path: Path, manifest: Manifest, draft: Draft) -> None:
    network, models, holdout = draft.network, draft.models, draft.holdout
    model = models[manifest.precision]
    item, rows = shown_item(model.task, holdout)
    training = manifest.training or {}
    settings = {"architecture": manifest.architecture, "training": training.get("config")}
    scores = next(each.scores for each in manifest.graphs if each.precision == manifest.precision)
    page = templates.get_template("report.html").render(
        name=model.bundle.name,
        manifest=manifest,
        parameters=sum(each.numel() for each in network.parameters()),
        training=training,
        curves=curves(training),
        classes=class_section(holdout, model) if isinstance(holdout, LabelledHoldout) else None,
        label_sets=set_section(holdout, model) if isinstance(holdout, LabelSetHoldout) else None,
        estimates=estimate_section(holdout, model) if isinstance(holdout, NumericHoldout) else None,
        forecasts=forecast_section(holdout, model, scores)
        if isinstance(holdout, Backtest)
        else None,
        layers=attention_maps(network, draft.framing, rows),
        item=show_item(item, model.task) if isinstance(model.task, ClassifierTask) else None,
        graphs=graph_rows(path.parent, manifest, models, rows),
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def shown_item(task: Task, holdout: Holdout | None) -> tuple[object, Rows]:
    """The item whose attention is drawn, and its rows. A backtest's window has only rows."""
    if isinstance(holdout, Backtest) and (sampled := holdout.sample(task, 1)):
        return None, sampled[0]
    real = holdout.items[:1] if isinstance(holdout, ItemHoldout) else []
    return next(
        (item, rows) for item in [*real, *task.probes()] for rows in task.first_rows([item])
    )


def curves(training: Mapping[str, Any]) -> list[Chart]:
    """The losses, then a chart for each other validation score."""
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
    losses = [line("train_loss", "training", "first"), line("loss", "validation", "second")]
    charts = [Chart("Loss", "epoch", losses, mark=mark, counted=True)]
    for key in sorted(history[0].keys() - {"train_loss", "loss"}):
        title = f"Validation {key if len(key) > 4 else key.upper()}"
        charts.append(Chart(title, "epoch", [line(key, "", "second")], counted=True))
    return charts
