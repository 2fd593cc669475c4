"""`seqserve evaluate`."""

import json
from typing import Annotated, Any

from typer import Option

from ..data.console import results
from ..model import load
from ..routes.registry import ROUTES
from ..routes.task import Scores
from ..tables.options import Reading
from . import flags
from .flags import READING_PANEL, Flags, Given, with_flags

EVALUATION = Flags(*(route.evaluation for route in ROUTES.values()))


@with_flags
def evaluate(
    model: flags.ModelPath,
    file: flags.File,
    given: Annotated[Given, EVALUATION],
    reading: Annotated[
        Reading, Flags(Reading, without=("future_file", "segments"), panel=READING_PANEL)
    ],
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score a model on a file, beside baselines. A forecaster is run from rolling origins."""
    loaded = load(model, device=device, precision=precision)
    route, why = loaded.route(loaded.task.route), f"{model} is a {loaded.task.serves}."
    holdout = loaded.task.read_holdout(
        file, reading, EVALUATION.applied(route.evaluation, given, why)
    )
    scores = holdout.score(loaded) | {"precision": loaded.session.precision}
    if as_json:
        print(json.dumps(scores, allow_nan=False))
    else:
        results.print(describe(scores))


def describe(scores: Scores) -> str:
    """A row for each score and a column for each baseline, then the other facts."""
    columns = {"model": scores, **scores["baselines"]}
    names = [name for name, value in scores.items() if value is None or type(value) is float]
    cells = {
        name: [cell(column[name]) if name in column else "" for column in columns.values()]
        for name in names
    }
    rows = {"": list(columns), **cells}
    widths = [max(map(len, column)) + 2 for column in zip(*rows.values(), strict=True)]
    first = max(map(len, rows))
    lines = [
        (name.ljust(first) + "".join(map(str.rjust, row, widths))).rstrip()
        for name, row in rows.items()
    ]
    shown = {*names, "baselines", "notes"}
    facts = (f"{name}: {value}" for name, value in scores.items() if name not in shown)
    return "\n".join([*lines, ", ".join(facts), *scores.get("notes", ())])


def cell(value: Any) -> str:
    if value is None:
        return "undefined"
    if 1e6 <= abs(value) < 1e24:
        return f"{value:,.0f}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.4g}"
