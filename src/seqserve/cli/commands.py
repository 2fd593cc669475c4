"""The commands that use a model. Each imports what only it needs, so `predict` starts sooner."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..anomalies.route import AnomalyOptions
from ..core.console import progress, results
from ..core.errors import InputError, quote_value
from ..io.answers import Answers, WarningSummary
from ..io.arguments import spool_pipe
from ..io.options import Reading, Stepping
from ..io.writing import BY_SUFFIX
from ..kinds import ROUTES
from ..model import Model, load
from ..runtime.bundle import MANIFEST, DeviceChoice, PrecisionChoice
from ..served import open_served
from ..task import Options, Route
from .flags import FILE_HELP, FORECAST_PANEL, File, Flags, Given, ModelPath, with_flags
from .output import SUFFIXES, check_output, open_output, save_figure, write_answers, write_rows
from .printing import (
    describe_bundle,
    describe_details,
    describe_machine,
    describe_scores,
    gather_bundle_facts,
    gather_machine_facts,
)

Precision = Annotated[PrecisionChoice, Option(help="`auto` is the bundle's default.")]
Device = Annotated[DeviceChoice, Option(help="`auto` takes a GPU if there is one.")]
Output = Annotated[
    Path | None,
    Option(metavar="FILE", help=f"Takes {', '.join(SUFFIXES)}. By default, prints CSV."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
ScoredReading = Annotated[Reading, Flags(Reading, without=("future_file", "segments", "keep"))]
ReadingFlags = Annotated[Reading, Flags(Reading)]
Plot = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Draw the first series in a .png, .svg or .pdf file.",
        rich_help_panel=FORECAST_PANEL,
    ),
]
Totals = Annotated[
    bool,
    Option(
        "--totals",
        help="Add forecasts for each level of --id, and for all series.",
        rich_help_panel=FORECAST_PANEL,
    ),
]
PREDICTING = [route for route in ROUTES.values() if route.command == "predict"]
EVALUATION = Flags(*(route.evaluation for route in ROUTES.values()))
COMPARISON = Flags(*(route.evaluation for route in PREDICTING))
OPTIONS = Flags(
    *(route.options for route in PREDICTING),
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
    model: ModelPath,
    file: File,
    given: Annotated[Given, OPTIONS],
    reading: ReadingFlags,
    output: Output = None,
    plot: Plot = None,
    totals: Totals = False,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Answer every item in a file, which may be larger than memory."""
    loaded = load(model, device=device, precision=precision)
    route, why = loaded.choose_route(given), f"{model} is a {loaded.task.serves}."
    options = OPTIONS.make_record(route.options, given, why)
    if reading.future_file and not route.reads_future:
        raise InputError(f"{why} Leave out --future-file.")
    if (unfit := given.keys() & route.json_only) and check_output(output) in BY_SUFFIX:
        raise InputError(
            f"A table has no room for what --{min(unfit)} adds. Write JSON, with --output "
            f"answers.json or answers.jsonl, or leave out --{min(unfit)}."
        )
    answer_file(loaded, route, file, reading, options, output, plot, totals)


@with_flags
def anomalies(
    model: ModelPath,
    file: File,
    options: Annotated[
        AnomalyOptions, Flags(AnomalyOptions, without=("truncate", *Stepping.model_fields))
    ],
    reading: ReadingFlags,
    output: Output = None,
    plot: Plot = None,
    precision: Precision = "auto",
    device: Device = "auto",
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
    suffix, summary = check_output(output, file, reading.future_file), WarningSummary()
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
        write_answers(stream, suffix, model.reply(route, []), pieces(plot))
        stream.flush()
    for line in summary.lines():
        progress.print(f"warning: {line}")


@with_flags
def evaluate(
    model: ModelPath,
    file: Annotated[Path | None, Argument(metavar="FILE", help=FILE_HELP)] = None,
    *,
    given: Annotated[Given, EVALUATION],
    reading: ScoredReading,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write each answer beside the right one.")
    ] = None,
    recorded: Annotated[
        str | None,
        Option(metavar="PATH_OR_URL", help="Score the answers in this record, in place of a file."),
    ] = None,
    examples: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the recorded inputs and their actuals, for `train`."),
    ] = None,
    as_json: AsJson = False,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Score a model on a file, beside baselines. A forecaster is run from rolling origins."""
    from ..evaluate import scoring

    inputs = (Path(recorded) if recorded else file, given.get("test"))
    spelled = BY_SUFFIX[check_output(output, *inputs, takes=BY_SUFFIX)].spelled
    written = scoring.Output(partial(write_rows, output), spelled) if output else None
    if recorded is not None and file is None:
        from ..live.judging import Recorded, evaluate_recorded, read_examples, spell_times

        if flags_given := [*given, *reading.model_fields_set]:
            raise InputError(f"--{flags_given[0].replace('_', '-')} does not apply to a record.")
        folder = model.absolute()
        record = Recorded(recorded, folder.name)
        if (folder / MANIFEST).exists():  # it is one version
            record = Recorded(recorded, folder.parent.name, (folder.name,))
        if examples:
            spelled = BY_SUFFIX[check_output(examples, *inputs, takes=BY_SUFFIX)].spelled
            table = read_examples(record)
            write_rows(examples, [spell_times(table) if spelled else table])
        scores, details = evaluate_recorded(record, written)
    elif recorded is not None or file is None:
        raise InputError("Give either a FILE to score on, or --recorded PATH_OR_URL.")
    elif examples:
        raise InputError("--examples takes its inputs from a record. Give --recorded PATH_OR_URL.")
    else:
        file = spool_pipe(file)
        loaded = load(model, device=device, precision=precision)
        route, why = scoring.choose_route(loaded, given), f"{model} is a {loaded.task.serves}."
        if route is not loaded.main_route:
            why = f"This scores `{route.name}`."
        evaluation = EVALUATION.make_record(route.evaluation, given, why)
        scores, details = scoring.evaluate_model(loaded, route, file, reading, evaluation, written)
    if as_json:
        print(json.dumps(scores | details, allow_nan=False))
    else:
        results.print("\n\n".join([*describe_details(details), describe_scores(scores)]))


@with_flags
def compare(
    file: File,
    models: Annotated[list[Path], Argument(metavar="MODELS/NAME[/VERSION]...")],
    given: Annotated[Given, COMPARISON],
    reading: ScoredReading,
    as_json: AsJson = False,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Score models on the same rows, and say which differences are more than chance."""
    from ..evaluate.compare import check_comparable, compare_models

    loaded = [load(path, device=device, precision=precision) for path in models]
    check_comparable(loaded)
    why = f"{models[0]} is a {loaded[0].task.serves}."
    evaluation = COMPARISON.make_record(loaded[0].main_route.evaluation, given, why)
    found = compare_models(loaded, file, reading, evaluation)
    if as_json:
        print(json.dumps(asdict(found), allow_nan=False))
    else:
        results.print(str(found))


IfBetter = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Only if it beats the served version on rows that neither learned, or in the record "
        "at this path or URL.",
    ),
]
Share = Annotated[
    str | None,
    Option(metavar="SHARE", help="Give it only this share of the requests, such as 0.1 or 10%."),
]
Follow = Annotated[
    bool,
    Option("--follow", help="Let later versions that pass their checks go live by themselves."),
]


@with_flags
def promote(
    model: ModelPath,
    version: Annotated[str, Argument(metavar="VERSION")],
    *,
    if_better: IfBetter = None,
    canary: Share = None,
    follow: Follow = False,
    given: Annotated[Given, EVALUATION],
    reading: ScoredReading,
) -> None:
    """Serve a version of a model. From then on no newer one goes live, except with --follow."""
    from .. import promotion

    keywords = given | reading.model_dump(exclude_unset=True)
    served = promotion.promote(
        model,
        version,
        if_better=if_better,
        canary=None if canary is None else parse_share(canary),
        follow=follow,
        show=lambda comparison: results.print(f"{comparison}\n"),
        **keywords,
    )
    results.print(served)


def rollback(model: ModelPath) -> None:
    """End a canary, or else serve the version that was served before this one."""
    from .. import promotion

    results.print(promotion.rollback(model))


def parse_share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InputError(
            f"--canary is {quote_value(text)}. Give a share, such as 0.1 or 10%."
        ) from None


def info(
    model: Annotated[Path | None, Argument(metavar="[MODELS/NAME]")] = None, as_json: AsJson = False
) -> None:
    """Show the CPU, kernels and providers in use, or check a model and show what it takes."""
    if bundle := open_served(model) if model else None:
        bundle.verify()
    if as_json:
        print(json.dumps(gather_bundle_facts(bundle) if bundle else gather_machine_facts()))
        return
    for name, fact in (describe_bundle(bundle) if bundle else describe_machine()).items():
        results.print(f"{name:<13} {fact}")


MODEL_COMMANDS: dict[str, Callable[..., None]] = {
    each.__name__: each for each in (predict, anomalies, evaluate, compare, promote, rollback, info)
}
