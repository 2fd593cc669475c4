"""Writes answers as they come: CSV, JSON Lines, or the service's reply."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ..data.errors import InputError
from ..model import Model
from ..runtime.plan import Answer

Writer = Callable[[TextIO, Model, Iterable[Answer]], None]

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    """A file is replaced only when it is whole."""
    if path is None:
        yield sys.stdout
        return
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Make it, or choose another --output.")
    is_stream = path.exists() and not path.is_file()  # a pipe or a device
    partial = path if is_stream else path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as stream:
            yield stream
        if not is_stream:
            partial.replace(path)
    finally:
        if not is_stream:
            partial.unlink(missing_ok=True)


def as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    risky = isinstance(cell, str) and FORMULA.match(cell) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def class_rows(model: Model, answers: Iterable[Answer]) -> Iterator[list[Any]]:
    labels = model.task.contract.labels
    for number, answer in enumerate(answers, 1):
        if number == 1:
            yield ["id", "label", "confidence", *(f"probability_{label}" for label in labels)]
        names = as_text(answer.get("id", number)), as_text(answer["label"])
        yield [*names, answer["confidence"], *map(answer["probabilities"].get, labels)]


def by_channel(values: Any) -> dict[object, Iterable[float]]:
    if isinstance(values, dict):
        return values
    if isinstance(values[0], list):
        return dict(enumerate(zip(*values, strict=True), 1))
    return {1: values}


def forecast_rows(model: Model, answers: Iterable[Answer]) -> Iterator[list[Any]]:
    """One row for each series, channel and step. `time` counts steps where there are no times."""
    for number, answer in enumerate(answers, 1):
        if number == 1:
            yield ["id", "channel", "time", "point", *(f"q{each}" for each in answer["quantiles"])]
        columns = [by_channel(each) for each in (answer["point"], *answer["quantiles"].values())]
        for channel in columns[0]:
            names = as_text(answer.get("id", number)), as_text(channel)
            times = answer.get("timestamps") or count(1)
            for cells in zip(times, *(column[channel] for column in columns), strict=False):
                yield [*names, *cells]


def write_csv(stream: TextIO, model: Model, answers: Iterable[Answer]) -> None:
    rows = class_rows if model.task.route == "classify" else forecast_rows
    csv.writer(stream, lineterminator="\n").writerows(rows(model, answers))


def write_json_lines(stream: TextIO, _: Model, answers: Iterable[Answer]) -> None:
    stream.writelines(json.dumps(answer) + "\n" for answer in answers)


def write_reply(stream: TextIO, model: Model, answers: Iterable[Answer]) -> None:
    stream.write(json.dumps(model.reply([])).removesuffix("]}"))
    for place, answer in enumerate(answers):
        stream.write((",\n" if place else "\n") + json.dumps(answer))
    stream.write("\n]}\n")


WRITERS: dict[str, Writer] = {
    "": write_csv,
    ".csv": write_csv,
    ".jsonl": write_json_lines,
    ".json": write_reply,
}


def choose_writer(path: Path | None) -> Writer:
    suffix = path.suffix.lower() if path else ""
    if suffix not in WRITERS:
        raise InputError(f"--output cannot write {suffix} files. Use .csv, .jsonl or .json.")
    return WRITERS[suffix]
