"""`seqserve evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ..core.console import aligned, cell, results
from ..evaluate.scoring import assess, choose_route
from ..io.options import Reading
from ..io.output_files import replacing
from ..kinds import ROUTES
from ..model import load
from ..task import Scores
from . import flags
from .details import describe_details
from .flags import READING_PANEL, Flags, Given, with_flags
from .output import check_apart, choose_format

EVALUATION = Flags(*(route.evaluation for route in ROUTES.values()))
ScoredReading = Annotated[
    Reading, Flags(Reading, without=("future_file", "segments", "keep"), panel=READING_PANEL)
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


@with_flags
def evaluate(
    model: flags.ModelPath,
    file: flags.File,
    given: Annotated[Given, EVALUATION],
    reading: ScoredReading,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write each answer beside the right one.")
    ] = None,
    as_json: AsJson = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score a model on a file, beside baselines. A forecaster is run from rolling origins."""
    loaded = load(model, device=device, precision=precision)
    route, why = choose_route(loaded, given), f"{model} is a {loaded.task.serves}."
    if route is not loaded.main_route:
        why = f"This scores `{route.name}`."
    evaluation = EVALUATION.applied(route.evaluation, given, why)
    format = output and choose_format(output)
    check_apart(output, file, given.get("test"))
    assessment = assess(loaded, route, file, reading, evaluation)
    if output and format:
        with replacing(output) as stream:
            format.write(stream, assessment.rows(spelled=format.spelled))
    scores = assessment.scores | {"precision": loaded.session.precision}
    if as_json:
        print(json.dumps(scores | assessment.details(), allow_nan=False))
    else:
        results.print("\n\n".join([*describe_details(assessment.details()), describe(scores)]))


def describe(scores: Scores) -> str:
    """A row for each score and a column for each baseline, then the other facts."""
    columns = {"model": scores, **scores["baselines"]}
    names = [name for name, value in scores.items() if value is None or type(value) is float]
    cells = {
        name: [cell(column[name]) if name in column else "" for column in columns.values()]
        for name in names
    }
    lines = aligned([["", *columns], *([name, *row] for name, row in cells.items())])
    shown = {*names, "baselines", "notes"}
    facts = (f"{name}: {value}" for name, value in scores.items() if name not in shown)
    return "\n".join([*lines, ", ".join(facts), *scores.get("notes", ())])
