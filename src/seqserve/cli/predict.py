"""`seqserve predict` and `anomalies`: answering a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from ..anomalies.route import AnomalyOptions
from ..core.console import progress
from ..core.errors import InputError
from ..io.answers import Answers, WarningSummary
from ..io.options import Reading, Stepping
from ..kinds import ROUTES
from ..model import Model, load
from ..task import Options, Route
from . import flags
from .flags import Flags, Given, with_flags
from .output import Output, check_apart, choose_writer, open_output, save_figure

ReadingFlags = Annotated[Reading, Flags(Reading)]
Plot = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Draw the first series in a .png, .svg or .pdf file.",
        rich_help_panel=flags.FORECAST_PANEL,
    ),
]
Totals = Annotated[
    bool,
    Option(
        "--totals",
        help="Add forecasts for each level of --id, and for all series.",
        rich_help_panel=flags.FORECAST_PANEL,
    ),
]
OPTIONS = Flags(
    *(route.options for route in ROUTES.values() if route.command == "predict"),
    without=(*Reading.model_fields, "totals"),
    shared={
        "explain": "Add a forecast's components, which add up, or the importance of each part of "
        "a classifier's input, which needs --output with .json or .jsonl.",
        "min_confidence": "Below this confidence, a classifier's label is left empty, and an "
        "entity is left out.",
    },
)


@with_flags
def predict(
    model: flags.ModelPath,
    file: flags.File,
    given: Annotated[Given, OPTIONS],
    reading: ReadingFlags,
    output: Output = None,
    plot: Plot = None,
    totals: Totals = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Answer every item in a file, which may be larger than memory."""
    loaded = load(model, device=device, precision=precision)
    route, why = loaded.choose_route(given), f"{model} is a {loaded.task.serves}."
    options = OPTIONS.make_record(route.options, given, why)
    if reading.future_file and route.serves != "forecaster":
        raise InputError(f"{why} Leave out --future-file.")
    in_json = output and output.suffix.lower() in (".json", ".jsonl")
    if given.get("explain") and route.serves == "classifier" and not in_json:
        raise InputError(
            "A table has no room for a classifier's explanation. Write JSON, with --output "
            "answers.json or answers.jsonl, or leave out --explain."
        )
    answer_file(loaded, route, file, reading, options, output, plot, totals)


@with_flags
def anomalies(
    model: flags.ModelPath,
    file: flags.File,
    options: Annotated[
        AnomalyOptions, Flags(AnomalyOptions, without=("truncate", *Stepping.model_fields))
    ],
    reading: ReadingFlags,
    output: Output = None,
    plot: Plot = None,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score each step of the series in a file, from the steps before it. Takes any forecaster."""
    loaded = load(model, device=device, precision=precision)
    answer_file(loaded, loaded.route("anomalies"), file, reading, options, output, plot)


def answer_file(
    model: Model,
    route: Route,
    file: Path,
    reading: Reading,
    options: Options,
    output: Path | None,
    plot: Path | None,
    totals: bool = False,
) -> None:
    write, summary = choose_writer(output), WarningSummary()
    check_apart(output, file, reading.future_file)
    if plot and not route.draw:
        raise InputError(f"{model.bundle.name} is a {route.serves}. Leave out --plot.")

    def pieces(undrawn: Path | None) -> Iterator[Answers]:
        for answers in model.answer_table(route, file, reading, options, totals):
            if undrawn and route.draw and answers.groups:
                save_figure(undrawn, route.draw([answers], None))
                undrawn = None
            summary.add(answers)
            yield answers

    with open_output(output) as stream:
        write(stream, model.reply(route, []), pieces(plot))
        stream.flush()
    for line in summary.lines():
        progress.print(f"warning: {line}")
