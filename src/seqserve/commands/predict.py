"""`seqserve predict`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Option

from ..data.console import progress
from ..data.errors import InputError
from ..model import load
from ..routes.forecast.base import ForecastTask
from ..routes.forecast.history import History
from ..routes.task import Options
from ..runtime.plan import Answer
from . import flags
from .output import choose_writer, open_output, write_csv

SHOWN_WARNINGS = 20


def predict(
    model: flags.ModelPath,
    file: flags.File,
    horizon: flags.Horizon = None,
    quantile: Annotated[
        list[float] | None,
        Option(metavar="LEVEL", help="Repeat it for several. By default 0.1, 0.5 and 0.9."),
    ] = None,
    future_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="The coming values of covariates that are known in advance."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .csv, .jsonl or .json file. By default, CSV is printed."),
    ] = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE", help="Draw the first forecasts in a .png, .svg or .pdf file."),
    ] = None,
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
    window: flags.Window = None,
    stride: flags.Stride = None,
) -> None:
    """Answer every item in a file, which may be larger than memory."""
    reading = flags.reading_of(locals())
    write = choose_writer(output)
    if output and output.resolve() in (each.resolve() for each in (file, future_file or file)):
        raise InputError(f"--output would replace the input {output}. Choose another name.")
    loaded = load(model, device=device, precision=precision)
    options = Options(horizon=horizon, quantiles=tuple(quantile) if quantile else None)
    if isinstance(loaded.task, ForecastTask):
        items = loaded.task.read_items(file, reading, future_file)
        items = map(with_names, items) if write is write_csv else items
    elif horizon or quantile or future_file or plot:
        raise InputError(
            f"{model} is a classifier. Leave out --horizon, --quantile, --future-file and --plot."
        )
    else:
        items = loaded.task.read_items(file, reading)
    if plot:
        from ..routes.forecast.plot import MAX_PANELS, save_plot

        first = list(islice(items, MAX_PANELS))
        save_plot(plot, loaded, first, options)
        items = chain(first, items)
    warnings: Counter[str] = Counter()
    with open_output(output) as stream:
        write(stream, loaded, counted(loaded.answers(items, options), warnings))
    for warning, count in warnings.items():
        progress.print(f"warning, for {count:,} item(s): {warning}")


def with_names(item: object) -> object:
    """So that even a lone channel's forecast comes under its name."""
    return replace(item, form="named") if isinstance(item, History) and item.names else item


def counted(answers: Iterable[Answer], warnings: Counter[str]) -> Iterator[Answer]:
    for answer in answers:
        for warning in answer.get("warnings", ()):
            listed = warning in warnings or len(warnings) < SHOWN_WARNINGS
            warnings[warning if listed else "Others, which --output FILE.jsonl lists."] += 1
        yield answer
