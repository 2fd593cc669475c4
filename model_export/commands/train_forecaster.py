"""`seqserve train forecaster`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from seqserve.commands import flags
from seqserve.commands.evaluate import describe
from seqserve.data.console import progress, results


def forecaster(
    file: flags.File,
    out: Annotated[Path, Option(metavar="MODELS/NAME", help="Where the new version goes.")],
    horizon: Annotated[int, Option(metavar="N", min=1, help="Steps to forecast.")],
    context: Annotated[
        int | None, Option(metavar="N", help="Steps to read. By default it follows the season.")
    ] = None,
    split: flags.Split = None,
    config: Annotated[
        Path | None, Option(metavar="FILE.toml", help="Changes the defaults.")
    ] = None,
    base: Annotated[
        str | None,
        Option("--from", metavar="HUB_ID|FOLDER", help="Chronos-Bolt or a bundle to start from."),
    ] = None,
    epochs: Annotated[int | None, Option(metavar="N")] = None,
    seed: Annotated[int | None, Option(metavar="N")] = None,
    device: Annotated[str | None, Option(metavar="cpu|cuda", help="Where to train.")] = None,
    check: Annotated[
        bool, Option("--check", help="Look for faults in the data and the set-up; train nothing.")
    ] = False,
    scaled: Annotated[
        bool, Option("--scaled", help="Print the scores in z-scores of the training part.")
    ] = False,
    id: flags.Id = None,
    time: flags.Time = None,
    target: flags.Target = None,
    future: flags.Future = None,
    frequency: flags.Frequency = None,
    date_format: flags.DateFormat = None,
    time_zone: flags.TimeZone = None,
    season: flags.Season = None,
) -> None:
    """Train a forecaster on a wide or long table, or on one with a series in each row."""
    reading = flags.reading_of(locals())
    from ..training.forecast.trainer import train_or_check
    from ..training.settings import read_settings

    overrides = {"epochs": epochs, "seed": seed, "device": device}
    bundle = train_or_check(
        file,
        out,
        reading,
        read_settings(config),
        overrides,
        context=context,
        base=base,
        check=check,
    )
    if bundle is None:
        return
    manifest = bundle.manifest
    for graph in manifest.graphs:
        if graph.scores and (graph.device, graph.precision) == ("cpu", manifest.precision):
            progress.print(f"On the validation part:\n{describe(graph.scores)}")
    results.print(bundle.folder)
