"""Scores a network on the validation part, beside the baselines and the `zero-shot` model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from seqserve.data.errors import BundleError, InputError
from seqserve.model import load
from seqserve.routes.forecast.task import ForecastTask
from seqserve.routes.forecast.trained.contract import ForecasterContract
from seqserve.routes.forecast.trained.task import TrainedTask
from seqserve.routes.task import Scores
from seqserve.runtime.bundle import holds_bundle
from seqserve.runtime.plan import Plan, Result, complete

from ...export.verify import run_framed
from ...graph.framing.forecaster import ForecasterFraming
from ...models.network import Network
from .data import ForecastData

ZERO_SHOT = "zero-shot"
ZERO_SHOT_FORECASTS = 400  # each costs it up to a thousand of ours


class TorchModel:
    """Answers as the network's exported graph would."""

    def __init__(self, network: Network, contract: ForecasterContract) -> None:
        self.task = TrainedTask(contract)
        self._run = partial(run_framed, network.eval(), ForecasterFraming(contract))

    def run(self, plan: Plan[Result]) -> Result:
        return complete(self._run, plan)


def zero_shot_scores(data: ForecastData, model: TorchModel, folder: Path) -> Scores | None:
    """Both models' scores on the same forecasts, if `folder` holds a forecaster that opens."""
    contract = model.task.contract
    ours = data.backtest(contract.context, contract.season or 1, ZERO_SHOT_FORECASTS)
    if not ours or not holds_bundle(folder):
        return None
    try:
        rival = load(folder, device="cpu")
        if not isinstance(rival.task, ForecastTask):
            return None
        theirs = replace(ours, context=rival.task.spec.context).score(rival)
    except (BundleError, InputError):
        return None
    return {"model": ours.score(model), "zero_shot": theirs}
