"""Scores a network on the validation part, beside the baselines and the `zero-shot` model."""

from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from seqserve.core.errors import BundleError, InputError
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.baselines import DESCRIPTIONS
from seqserve.evaluate.scoring import score_model
from seqserve.forecaster.task import ForecastTask
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.model import load
from seqserve.runtime.bundle import holds_bundle
from seqserve.runtime.plan import Plan, Result, complete
from seqserve.task import Scores

from ...export.verify import run_framed
from ...graph.framing.forecaster import ForecasterFraming
from ...models.network import Network
from ...report.forecasts import Validation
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


def validate(
    data: ForecastData, backtest: Backtest, model: TorchModel, models: Path, *, refit: bool
) -> Validation:
    """`models` is the folder that may hold `zero-shot`."""
    scores = score_model(model, backtest)
    rivals = zero_shot_scores(data, model, models / ZERO_SHOT)
    scores["notes"] += verdicts(scores, rivals, sparse=model.task.contract.sparse)
    own = {each.name: getattr(backtest, each.name) for each in fields(backtest)}
    return Validation(**own, model=model, scores=scores, refit=refit)


def zero_shot_scores(
    data: ForecastData, model: TorchModel, folder: Path
) -> tuple[Scores, Scores] | None:
    """Ours and its on the same forecasts, if `folder` holds a forecaster that can make them."""
    contract = model.task.contract
    ours = data.backtest(contract.context, contract.season or 1, ZERO_SHOT_FORECASTS)
    if not ours or not holds_bundle(folder):
        return None
    try:
        rival = load(folder, device="cpu")
        if not isinstance(rival.task, ForecastTask) or rival.task.spec.columns:
            return None
        theirs = replace(ours, context=rival.task.spec.context)
        return score_model(model, ours), score_model(rival, theirs)
    except (BundleError, InputError):
        return None


def verdicts(scores: Scores, rivals: tuple[Scores, Scores] | None, *, sparse: bool) -> list[str]:
    """Whether the model is worth serving.

    The median of mostly-zero series is 0, so there the mean and the quantiles are judged.
    """
    own, key = (scores["mean_mse"], "mse") if sparse else (scores["mase"], "mase")
    if own is None:
        return []
    name, best = min(scores["baselines"].items(), key=lambda each: each[1][key])
    figures = f"{key.upper()} {own:.4g} against {best[key]:.4g}"
    if own >= best[key]:
        return [
            f"This model is not worth serving: it is no better than {DESCRIPTIONS[name]} "
            f"({figures}). Give it more history, more series or covariates, or use {ZERO_SHOT}."
        ]
    found = f"It beats the best baseline, {DESCRIPTIONS[name]}: {figures}."
    key = "wql" if sparse else "mase"
    if not rivals or rivals[0][key] is None:
        return [found, f"To compare it with {ZERO_SHOT} too, keep that in the same models folder."]
    ours, theirs = rivals
    figures = f"{key.upper()} {ours[key]:.4g} against {theirs[key]:.4g}"
    figures += f" on {ours['windows']:,} forecast(s)"
    if ours[key] < theirs[key]:
        return [found, f"It beats {ZERO_SHOT}: {figures}."]
    return [
        found,
        f"It is no better than {ZERO_SHOT} ({figures}), so it is not worth serving, except for "
        "its speed.",
    ]
