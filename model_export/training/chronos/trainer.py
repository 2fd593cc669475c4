"""Fine-tunes Chronos-Bolt on a table of series."""

from pathlib import Path
from typing import Any

from seqserve.data.console import progress
from seqserve.data.errors import InputError
from seqserve.routes.forecast.chronos.contract import ChronosContract, Tuning
from seqserve.routes.forecast.chronos.task import ChronosTask
from seqserve.routes.forecast.trained.options import Training
from seqserve.routes.task import Task, open_task
from seqserve.runtime.bundle import holds_bundle, open_bundle
from seqserve.tables.options import Reading, Source

from ...export.bundle import load_network
from ...models.chronos import ChronosBolt
from ...pretrained.checkpoint import open_checkpoint
from ...pretrained.importing import read_pretrained
from ..checks import Finding
from ..forecast.checks import check_data
from ..forecast.data import ForecastData
from ..forecast.windows import TrainingWindows
from ..loop import fit
from ..settings import Settings, TrainingConfig, override, refuse_design_changes
from ..trainer import TestFile, Trained, Trainer
from .objective import BoltObjective

TRAINING = TrainingConfig(epochs=6, batch_size=16, learning_rate=3e-5, patience=2)
CONTEXT = 512  # a quarter of the work of the 2,048 steps that the checkpoints can read


def open_bolt(base: str) -> tuple[ChronosBolt, ChronosContract, dict[str, Any] | None]:
    """The network, its contract, and the checkpoint that it comes from."""
    task: Task
    if holds_bundle(Path(base)):
        bundle = open_bundle(base)
        network, task, source = load_network(bundle), open_task(bundle), bundle.manifest.source
    else:
        checkpoint = open_checkpoint(base)
        (network, task), source = read_pretrained(checkpoint), checkpoint.source()
    if not isinstance(network, ChronosBolt):
        raise InputError(
            f"{base} is a {network.kind}. --from takes Chronos-Bolt, or a forecaster that "
            "`seqserve train` made."
        )
    return network, task.contract, source


class BoltTrainer(Trainer):
    def __init__(
        self, table: Source, reading: Reading, asked: Training, settings: Settings, base: str
    ) -> None:
        self.data = data = ForecastData(table, reading, asked, covariates=False)
        self.season, context = data.season, asked.context
        refuse_design_changes(settings)
        self.base, self.config = base, override(TRAINING, settings["training"])
        self.network, contract, self.source = open_bolt(base)
        if context and context > contract.context:
            raise InputError(f"{base} reads {contract.context:,} steps at most. Lower --context.")
        tuning = Tuning(
            horizon=data.horizon,
            columns=data.columns,
            frequency=data.panel.frequency,
            season=self.season,
            seen=data.seen(),
        )
        context = context or min(CONTEXT, contract.context)
        self.contract = override(contract, {"context": context, "tuning": tuning})
        horizon = min(data.horizon, contract.horizon)
        windows = TrainingWindows(data.panel, data.cuts, context, horizon, self.season)
        self.objective = BoltObjective(self.contract, windows, self.config.batch_size)

    def train(self, out: Path) -> Trained:
        before = self.objective.validate(self.network)
        log = fit(self.network, self.objective, self.config, resume_in=out)
        if before:
            after = log.best["loss"]
            progress.print(f"The validation loss went from {before['loss']:.4f} to {after:.4f}.")
            if after >= before["loss"]:
                progress.print("Fine-tuning did not help, so the starting weights are kept.")
                self.network = open_bolt(self.base)[0]
        holdout = self.data.backtest(self.contract.context, self.season)
        return Trained(ChronosTask(self.contract), holdout, log, self.data.facts())

    def check_data(self, test: TestFile | None) -> list[Finding]:
        return check_data(self.data)
