"""Fine-tunes Chronos-Bolt or Chronos-2 on a table of series."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from seqserve.core.arrays import Array
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.evaluate.backtest import Backtest, Spans
from seqserve.evaluate.learned import digest_steps
from seqserve.evaluate.metrics import mase
from seqserve.forecaster.chronos import ChronosContract, ChronosTask, Tuning
from seqserve.forecaster.spec import Training
from seqserve.io.options import Reading, Source
from seqserve.kinds import open_task
from seqserve.runtime.bundle import holds_bundle
from seqserve.runtime.plan import Plan, Result, complete
from seqserve.served import open_served
from seqserve.task import Task

from ...export.bundle import load_network
from ...export.verify import run_framed
from ...graph.framing.chronos import ChronosFraming
from ...models.forecast.chronos import Chronos
from ...models.network import Network
from ...pretrained.checkpoint import open_checkpoint
from ...pretrained.importing import read_pretrained
from ..checks import Finding
from ..forecast.checks import check_data
from ..forecast.data import ForecastData
from ..loop import fit
from ..settings import Settings, TrainingConfig, override, refuse_design_changes
from ..trainer import TestFile, Trained, Trainer
from .objective import ChronosObjective

TRAINING = TrainingConfig(epochs=6, batch_size=16, learning_rate=3e-5, patience=2)
CONTEXT = 512  # a quarter of the work of the 2,048 steps that the checkpoints can read
COMPARED_ROWS = 128


def open_chronos(base: str) -> tuple[Chronos, ChronosContract, dict[str, Any] | None]:
    """The network, its contract, and the checkpoint that it comes from."""
    task: Task
    if holds_bundle(Path(base)):
        bundle = open_served(base)
        network, task, source = load_network(bundle), open_task(bundle), bundle.manifest.source
    else:
        checkpoint = open_checkpoint(base)
        (network, task), source = read_pretrained(checkpoint), checkpoint.source()
    if not isinstance(network, Chronos):
        raise InputError(
            f"{base} is a {network.kind}. --from takes Chronos, or a forecaster that "
            "`seqserve train` made."
        )
    return network, task.contract, source


@dataclass(frozen=True)
class TorchRunner:
    """Answers as the exported graph will."""

    task: ChronosTask
    network: Network

    def run(self, plan: Plan[Result]) -> Result:
        return complete(partial(run_framed, self.network, ChronosFraming(self.task.contract)), plan)


class ChronosTrainer(Trainer):
    def __init__(
        self, table: Source, reading: Reading, asked: Training, settings: Settings, base: str
    ) -> None:
        refuse_design_changes(settings)
        self.base, self.config = base, override(TRAINING, settings["training"])
        self.network, contract, self.source = open_chronos(base)
        self.data = data = ForecastData(table, reading, asked, covariates=contract.family != "bolt")
        self.season, context = data.season, asked.context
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
        changes = {"context": context, "tuning": tuning, "floored": not asked.allow_negative}
        self.contract = override(contract, changes)
        horizon = min(data.horizon, contract.horizon)
        panel, cuts = data.panel, data.cuts
        training, self.validation = (
            Backtest(panel, Spans(cuts.train, starts, stops), context, horizon, self.season, 1)
            for starts, stops in ((panel.starts + 1, cuts.train), (cuts.train, cuts.validation))
        )
        task = ChronosTask(self.contract)
        self.objective = ChronosObjective(task, training, self.validation, self.config.batch_size)

    def train(self, out: Path) -> Trained:
        before = self.objective.validate(self.network)
        log = fit(self.network, self.objective, self.config, resume_in=out)
        if before:
            after = log.best["loss"]
            progress.print(f"The validation loss went from {before['loss']:.4f} to {after:.4f}.")
            if after >= before["loss"]:
                progress.print("Fine-tuning did not help, so the starting weights are kept.")
                self.network = open_chronos(self.base)[0]
        if before:
            self.contract = override(self.contract, {"blend": self.blending_helps()})
        holdout = self.data.backtest(self.contract.context, self.season)
        return Trained(ChronosTask(self.contract), holdout, log, self.data.facts())

    def blending_helps(self) -> bool:
        """Whether the classical forecasts still lower the validation error of the tuned network."""
        errors = []
        for blend in (True, False):
            task = ChronosTask(override(self.contract, {"blend": blend}))
            model = TorchRunner(task, self.network.cpu().eval())
            count = max(8, COMPARED_ROWS // task.channels(self.validation.windows))
            rows = self.validation.forecast(model, self.validation.spread(count))
            errors.append(np.nansum(mase(rows)[0]))
        helps = bool(errors[0] < errors[1])
        how = "blended with classical forecasts" if helps else "alone"
        progress.print(f"On validation the network does best {how}, and will answer so.")
        return helps

    def digest_learned(self) -> Array:
        panel = self.data.panel
        return digest_steps(panel.between(panel.starts, self.data.cuts.validation))

    def check_data(self, test: TestFile | None) -> list[Finding]:
        return check_data(self.data)
