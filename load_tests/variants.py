"""Accuracy, latency and memory of each config in examples/series."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

import seqserve
from seqserve.evaluate.items import ClassHoldout
from seqserve.io.options import Reading
from seqserve.io.recordings import Recordings
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.models.series import SeriesClassifier
from seqserve.model_export.training.job import Job, Settings, read_settings
from seqserve.model_export.training.series.data import SeriesData
from seqserve.model_export.training.series.trainer import SeriesTrainer, design_network
from seqserve.runtime.session import Session

from .accuracy.generated import two_events
from .accuracy.sets import GENERATED, TEST_ITEMS, files
from .hardware import cpu_name
from .memory import memory_above_idle
from .timing import interleave

EXAMPLES = Path(__file__).parents[1] / "examples" / "series"
DEEP = "dense_6_layers"  # local_global without its windows and merges
NAMES = (
    *("dense", "longformer", "bigbird", "linformer", "performer", "reformer", "graph", "conformer"),
    *(DEEP, "local_global", "swin"),
)
STEPS = (512, 2048, 8192, 32_768)
EPOCHS = {"PLAID": 16, "two-events": 8}

Names = Annotated[list[str] | None, typer.Argument(help="By default, all.")]
app = typer.Typer(help=__doc__, add_completion=False)


def configs(names: list[str] | None) -> Iterator[tuple[str, Settings]]:
    if unknown := set(names or ()) - set(NAMES):
        raise typer.BadParameter(f"{min(unknown)} is not one of: {', '.join(NAMES)}")
    for name in names or NAMES:
        settings = read_settings(EXAMPLES / f"{'local_global' if name == DEEP else name}.toml")
        if name == DEEP:
            settings["encoder"] |= {"windows": (), "merges": ()}
        yield name, settings


def two_event_files(work: Path, steps: int) -> tuple[Path, Path]:
    paths = work / "train.npz", work / "test.npz"
    for path, count, seed in zip(
        paths, (GENERATED["two-events"][1], TEST_ITEMS), (1, 2), strict=True
    ):
        values, labels = two_events(count, seed, steps)
        np.savez(path, X=values, y=labels)
    return paths


def batch_difference(model: seqserve.Model, items: list[object]) -> float:
    """The largest change in a probability between an item alone and in one batch with the rest."""
    together = model.classify(items)["predictions"]
    alone = [model.classify([item])["predictions"][0] for item in items]
    return float(
        max(
            abs(one["probabilities"][label] - probability)
            for one, other in zip(alone, together, strict=True)
            for label, probability in other["probabilities"].items()
        )
    )


@app.command()
def accuracy(
    names: Names = None,
    data: Annotated[str, typer.Option(metavar="PLAID|two-events")] = "PLAID",
    steps: Annotated[int, typer.Option(help="Of a two-events sequence.")] = 1000,
    epochs: Annotated[int | None, typer.Option(help="A short run by default.")] = None,
    seed: int = 0,
) -> None:
    """Trains each config, and scores its INT8 graph on the test file."""
    if data not in EPOCHS:
        raise typer.BadParameter(f"{data} is not one of: {', '.join(EPOCHS)}")
    training = {"epochs": epochs or EPOCHS[data], "seed": seed, "batch_size": 16, "validation": 0}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        train, test = files(data, work) if data == "PLAID" else two_event_files(work, steps)
        print(f"| Config | {data} | Batch difference |\n|---|---|---|")
        for name, settings in configs(names):
            settings["training"] |= training
            bundle = SeriesTrainer(Job(train, Reading(), settings, out=work / name)).run()
            model = seqserve.load(bundle.folder, device="cpu", precision="int8", threads=1)
            holdout = ClassHoldout.read(model.task, test, Reading())
            difference = batch_difference(model, list(holdout.spread(64)))
            print(
                f"| {name} | {model.evaluate(test)['accuracy']:.3f} | {difference:.1g} |",
                flush=True,
            )


def export_untrained(settings: Settings, steps: int, path: Path) -> None:
    """With the sizes that training on sequences of this length would give it."""
    data = SeriesData(Recordings.from_grid(np.zeros((2, steps, 1)), ["a", "b"]))
    torch.manual_seed(0)
    network, graph = SeriesClassifier(design_network(data, settings)).eval(), CpuGraph("int8")
    sample = {"values": np.zeros((1, steps, 1), np.float32), "lengths": np.ones(1, np.int32)}
    graph.add_network(network.emit, sample)
    graph.save(path)


@app.command()
def speed(names: Names = None, seconds: float = 3) -> None:
    """Times each config's INT8 graph on one sequence and one thread, taking turns."""
    cells: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for steps in STEPS:
            values = np.random.default_rng(0).standard_normal((1, steps, 1), np.float32)
            inputs = {"values": values, "lengths": np.array([steps], np.int32)}
            jobs, memory = {}, {}
            for name, settings in configs(names):
                export_untrained(settings, steps, path := Path(folder, f"{name}-{steps}.onnx"))
                jobs[name] = partial(Session(path, "int8", threads=1).run, inputs)
                memory[name] = memory_above_idle(path, inputs)
            for name, time in interleave(jobs, seconds).items():
                cells.setdefault(name, []).append(f"{1e3 * time:.3g} ms, {memory[name]:.0f} MB")
    print(cpu_name(), file=sys.stderr)
    print("| Config |", " | ".join(f"{steps:,} steps" for steps in STEPS), "|")
    print("|---" * (1 + len(STEPS)) + "|")
    for name, row in cells.items():
        print(f"| {name} |", " | ".join(row), "|")


if __name__ == "__main__":
    app()
