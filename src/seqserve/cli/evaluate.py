"""`seqserve evaluate`, and scores as text. `--json` has all that is cut from its tables."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from ..core.arrays import Array
from ..core.console import align_columns, format_score, results
from ..core.errors import InputError
from ..evaluate.scoring import Output, choose_route, evaluate_model
from ..io.answers import replace_file
from ..io.arguments import spool_pipe
from ..io.options import Reading
from ..kinds import ROUTES
from ..model import load
from ..runtime.bundle import MANIFEST
from ..task import Scores
from . import flags
from .flags import Flags, Given, with_flags
from .output import check_apart, choose_format

EVALUATION = Flags(*(route.evaluation for route in ROUTES.values()))
ScoredReading = Annotated[Reading, Flags(Reading, without=("future_file", "segments", "keep"))]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

SHOWN_ROWS = 12
MATRIX_CLASSES = 12  # with more, the commonest mistakes are listed instead
NAME_LENGTH = 40


@with_flags
def evaluate(
    model: flags.ModelPath,
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="A file, a folder, or - for standard input.")
    ] = None,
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
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score a model on a file, beside baselines. A forecaster is run from rolling origins."""
    written = Output(partial(write_rows, output), choose_format(output).spelled) if output else None
    if recorded is not None and file is None:
        if flags_given := [*given, *reading.model_fields_set]:
            raise InputError(f"--{flags_given[0].replace('_', '-')} does not apply to a record.")
        for each in (output, examples):
            check_apart(each, Path(recorded))
        scores, details = evaluate_record(model, recorded, written, examples)
    elif recorded is not None or file is None:
        raise InputError("Give either a FILE to score on, or --recorded PATH_OR_URL.")
    elif examples:
        raise InputError("--examples takes its inputs from a record. Give --recorded PATH_OR_URL.")
    else:
        file = spool_pipe(file)
        loaded = load(model, device=device, precision=precision)
        route, why = choose_route(loaded, given), f"{model} is a {loaded.task.serves}."
        if route is not loaded.main_route:
            why = f"This scores `{route.name}`."
        evaluation = EVALUATION.make_record(route.evaluation, given, why)
        check_apart(output, file, given.get("test"))
        scores, details = evaluate_model(loaded, route, file, reading, evaluation, written)
    if as_json:
        print(json.dumps(scores | details, allow_nan=False))
    else:
        results.print("\n\n".join([*describe_details(details), describe(scores)]))


def evaluate_record(
    model: Path, address: str, output: Output | None, examples: Path | None
) -> tuple[Scores, Scores]:
    """Scores every version of `MODELS/NAME`, or the one of `MODELS/NAME/VERSION`."""
    from ..live.judging import Recorded, evaluate_recorded, read_examples, spell_times

    folder = model.absolute()
    record = Recorded(address, folder.name)
    if (folder / MANIFEST).exists():
        record = Recorded(address, folder.parent.name, (folder.name,))
    if examples:
        spelled, table = choose_format(examples).spelled, read_examples(record)
        write_rows(examples, iter([spell_times(table) if spelled else table]))
    return evaluate_recorded(record, output)


def write_rows(path: Path, tables: Iterator[Any]) -> None:
    with replace_file(path) as stream:
        choose_format(path).write(stream, tables)


def describe(scores: Scores) -> str:
    """Lays out a row for each score and a column for each baseline, then the other facts."""
    columns = {"model": scores, **scores["baselines"]}
    names = [name for name, value in scores.items() if value is None or type(value) is float]
    cells = {
        name: [format_score(column[name]) if name in column else "" for column in columns.values()]
        for name in names
    }
    lines = align_columns([["", *columns], *([name, *row] for name, row in cells.items())])
    shown = {*names, "baselines", "notes"}
    facts = (f"{name}: {value}" for name, value in scores.items() if name not in shown)
    return "\n".join([*lines, ", ".join(facts), *scores.get("notes", ())])


def describe_details(details: Scores) -> Iterator[str]:
    """Yields a paragraph for each table of details."""
    if records := details.get("by_series"):
        order = np.argsort([-(record["mase"] or 0) for record in records], kind="stable")
        yield list_records(
            "By series:", "The {} of {} series with the highest MASE:", records, order
        )
    if records := details.get("by_version"):
        order = np.arange(len(records))[::-1]
        yield list_records("By version:", "The newest {} of {} versions:", records, order)
    if records := details.get("by_step"):
        order = np.linspace(0, len(records) - 1, SHOWN_ROWS).round().astype(int)
        yield list_records(
            "By step of the horizon:", "{} of the horizon's {} steps:", records, order
        )
    if records := details.get("by_class"):
        order = np.argsort([record["f1"] for record in records], kind="stable")
        yield list_records("By class:", "The {} of {} classes with the lowest F1:", records, order)
    if found := details.get("confusion"):
        yield describe_confusion(list(map(format_cell, found["labels"])), np.array(found["matrix"]))


def list_records(title: str, cut_title: str, records: list[Scores], order: Array) -> str:
    """Lays out all records, or the first of `order` if they are many."""
    if len(records) > SHOWN_ROWS:
        title = cut_title.format(SHOWN_ROWS, f"{len(records):,}")
        records = [records[index] for index in order[:SHOWN_ROWS]]
    rows = ([format_cell(value) for value in record.values()] for record in records)
    return "\n".join([title, *align_columns([list(records[0]), *rows])])


def format_cell(value: object) -> str:
    if value is None or isinstance(value, float):
        return format_score(value)
    return " ".join(str(value).split())[:NAME_LENGTH]


def describe_confusion(labels: list[str], matrix: Array) -> str:
    if len(labels) <= MATRIX_CLASSES:
        title, header = "Confusion matrix, with a row for each true class:", ["", *labels]
        rows = [[label, *map(str, row)] for label, row in zip(labels, matrix, strict=True)]
    else:
        title, header = "The commonest mistakes:", ["actual", "predicted", "items"]
        np.fill_diagonal(matrix, 0)
        commonest = np.argwhere(matrix)[np.argsort(-matrix[matrix > 0], kind="stable")[:SHOWN_ROWS]]
        rows = [
            [labels[true], labels[given], str(matrix[true, given])] for true, given in commonest
        ]
    return "\n".join([title, *align_columns([header, *rows])])
