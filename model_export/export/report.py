"""`report.html`: what it shows of every model, around the section for its kind."""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import Tensor, nn

from seqserve.evaluate.scoring import Holdout
from seqserve.evaluate.summary import TERMS, compare_graphs, format_number, summarize_scores
from seqserve.model import Model
from seqserve.runtime.bundle import Manifest, Precision, find_next_version
from seqserve.runtime.plan import Rows
from seqserve.task import Task

from ..blocks import Attention, Layout, RelativeBias
from ..graph.framing import Framing
from ..models.network import Network
from .sections import Chart, Line, Section, draw_heat_map
from .verify import Draft, run_framed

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
    items, rows = choose_shown_item(model.task, holdout)
    describe_item = draft.blueprint.describe_item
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
        item=items[0] if describe_item else None,
        describe=describe_item and partial(describe_item, task=model.task),
        graphs=describe_graphs(path.parent, manifest, models, rows, summary.key),
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def build_section(draft: Draft, precision: Precision) -> Section:
    """Builds the section on the validation data, from before any refit. It names its `template`."""
    holdout, build = draft.holdout, draft.blueprint.head.build_section
    if not (holdout and build):
        return {}
    answers = holdout.before_refit or draft.answers[precision]
    own = next(each.scores for each in draft.graphs if each.precision == precision)
    shared = {"scores": holdout.validated or own, "refit": holdout.before_refit is not None}
    return build(holdout, answers, draft.models[precision].task) | shared


def choose_shown_item(task: Task, holdout: Holdout | None) -> tuple[Any, Rows]:
    """Chooses the one item or window whose attention is drawn, and gives its rows too."""
    if holdout and (sampled := holdout.sample(task, 1)):
        return holdout.spread(1), sampled[0]
    return next(([item], rows) for item in task.probes() for rows in task.first_rows([item]))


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
