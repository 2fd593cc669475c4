"""`seqserve evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..data.console import results
from ..data.errors import InputError
from ..model import load
from ..routes.forecast.base import ForecastTask
from ..routes.task import Holdout, Scores
from . import flags


def evaluate(
    model: flags.ModelPath,
    file: flags.File,
    horizon: flags.Horizon = None,
    split: flags.Split = None,
    test: Annotated[
        Path | None,
        Option(metavar="FILE", help="Continues each series, and is the part to forecast."),
    ] = None,
    scaled: Annotated[
        bool, Option("--scaled", help="Score forecasts in z-scores of the training part.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    id: flags.Id = None,
    time: flags.Time = None,
    target: flags.Target = None,
    future: flags.Future = None,
    label: flags.Label = None,
    text: flags.Text = None,
    pair: flags.Pair = None,
    frequency: flags.Frequency = None,
    date_format: flags.DateFormat = None,
    time_zone: flags.TimeZone = None,
    season: flags.Season = None,
    window: flags.Window = None,
    stride: flags.Stride = None,
) -> None:
    """Score a model on a file, beside baselines. A forecaster is run from rolling origins."""
    reading = flags.reading_of(locals())
    loaded = load(model, device=device, precision=precision)
    holdout: Holdout
    if isinstance(loaded.task, ForecastTask):
        holdout = loaded.task.read_holdout(file, reading, test)
    elif horizon or split or test or scaled:
        raise InputError(
            f"{model} is a classifier. Leave out --horizon, --split, --test and --scaled."
        )
    else:
        holdout = loaded.task.read_holdout(file, reading)
    scores = holdout.score(loaded) | {"precision": loaded.session.precision}
    if as_json:
        print(json.dumps(scores, allow_nan=False))
    else:
        results.print(describe(scores))


def describe(scores: Scores) -> str:
    """A row for each score and a column for each baseline, then the other facts."""
    columns = {"model": scores, **scores["baselines"]}
    names = [name for name, value in scores.items() if value is None or type(value) is float]
    lines = [" " * 18 + "".join(f"{name:>16}" for name in columns)]
    for name in names:
        cells = (cell(column[name]) if name in column else "" for column in columns.values())
        lines.append(f"{name:<18}{''.join(f'{each:>16}' for each in cells)}".rstrip())
    shown = {*names, "baselines", "notes"}
    facts = (f"{name}: {value}" for name, value in scores.items() if name not in shown)
    return "\n".join([*lines, ", ".join(facts), *scores.get("notes", ())])


def cell(value: Any) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e9 else f"{value:.4g}"
