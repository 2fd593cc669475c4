"""The starter models that are trained on generated data: `waves` and `seasonal`."""

from pathlib import Path

import numpy as np
import torch

from seqserve.core.arrays import Floats, Tensors
from seqserve.core.items import Roster
from seqserve.core.panel import Panel
from seqserve.evaluate.backtest import Backtest, Spans
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.io.recordings import Recordings, Sequences
from seqserve.runtime.bundle import Bundle

from ..graph.forecaster import ForecasterFraming
from ..models.config import EncoderConfig
from ..models.forecaster import Forecaster, ForecasterConfig
from .forecast.calibration import calibrate, fit_fixed_weights
from .forecast.objective import ForecastObjective, add_targets
from .loop import as_batch, fit
from .series.data import SeriesData
from .series.trainer import SeriesTrainer
from .settings import Settings, TrainingConfig, override
from .trainer import Trained, Trainer

WAVE_PERIOD, WAVE_STEPS, WAVE_NOISE = 16, 64, 0.2
WAVE_ITEMS = 1200
WAVE_SETTINGS: Settings = {
    "model": {"filters": 0, "patch": 4, "stem_width": 32, "dilations": (1, 2)},
    "encoder": {},
    "training": {"epochs": 8, "refit": False},
}


def generate_waves(count: int, seed: int) -> tuple[Floats, list[str]]:
    """Generates noisy sine and square waves [count, steps], and their labels."""
    rng = np.random.default_rng(seed)
    waves = np.sin(2 * np.pi * (np.arange(WAVE_STEPS) / WAVE_PERIOD + rng.random((count, 1))))
    waves[1::2] = np.sign(waves[1::2])
    labels = ["square" if index % 2 else "sine" for index in range(count)]
    return (waves + rng.normal(0, WAVE_NOISE, waves.shape)).round(2), labels


def make_waves(out: Path) -> Bundle:
    values, labels = generate_waves(WAVE_ITEMS, seed=0)
    waves = Recordings.from_arrays([each[:, None] for each in values], labels)
    data = SeriesData("generated waves", Sequences.whole(waves))
    return SeriesTrainer(data, WAVE_SETTINGS).run(out)


CONTRACT = ForecasterContract(context=384, horizon=24, floored=True)
FRAMING = ForecasterFraming(CONTRACT)
NETWORK = ForecasterConfig(
    encoder=EncoderConfig(
        width=32, heads=2, ff_width=64, dropout=0, positions="learned", max_tokens=8
    ),
    context=CONTRACT.context,
    horizon=CONTRACT.horizon,
    patch=48,
    future_features=FRAMING.future_features,
)
TRAINING = TrainingConfig(epochs=6, batch_size=64, learning_rate=4e-3)
GROUPS = 4  # in a batch, each with a season of its own
COMMON_SEASONS = (1, 1, 1, 1, 4, 5, 7, 7, 12, 12, 24, 24, 52)
STEPS = CONTRACT.context + CONTRACT.horizon


def generate(rng: np.random.Generator, rows: int, season: int) -> Floats:
    """Generates [rows, STEPS]: sums of a cycle, a trend, a walk and noise, in any proportion."""

    def size(chance: float, low: float, high: float) -> Floats:
        return (rng.random((rows, 1)) < chance) * low * (high / low) ** rng.random((rows, 1))

    def normal(*shape: int) -> Floats:
        return rng.standard_normal((rows, *shape))

    steps = np.arange(STEPS)
    harmonics = np.arange(1, season // 2 + 1)
    strengths = normal(len(harmonics)) + 1j * normal(len(harmonics))
    strengths /= harmonics ** size(1, 0.5, 4)
    waves = np.exp(2j * np.pi * harmonics[:, None] * np.arange(season) / season)
    profile = (strengths @ waves).real  # [rows, season]
    cycle = profile[:, steps % season] * (rng.random((rows, 1)) < 0.85)
    cycle *= np.exp(size(0.3, 0.001, 0.012) * (steps - STEPS) * rng.choice([1, 1, -0.3], (rows, 1)))
    week = size(0.25 * (season > 1), 0.1, 1) * normal(7)[:, steps // season % 7]
    trend = size(0.5, 0.0005, 0.5) * normal(1) * steps
    shocks = normal(STEPS)
    walk = size(0.6, 0.003, 0.3) * shocks.cumsum(1)
    lag = int(rng.integers(2, 30))  # a moving sum: noise with a short memory
    swell = size(0.4, 0.01, 0.3) * (shocks.cumsum(1) - np.roll(shocks, lag, 1).cumsum(1))
    noise = size(0.85, 0.01, 1) * normal(STEPS) * (1 + 4 * (rng.random((rows, STEPS)) < 0.01))
    calm = np.where(rng.random((rows, 1)) < 0.2, size(1, 1e-4, 0.1), 1)
    return np.asarray(cycle + trend + calm * (week + walk + swell + noise))


class GeneratedObjective(ForecastObjective):
    steps_per_epoch = 150
    batch_rows = TRAINING.batch_size
    values = 10**6

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.validation = [as_batch(self.draw(rng)) for _ in range(20)]

    def draw(self, rng: np.random.Generator) -> Tensors:
        groups = [self.group(rng, TRAINING.batch_size // GROUPS) for _ in range(GROUPS)]
        return {name: np.concatenate([each[name] for each in groups]) for name in groups[0]}

    def group(self, rng: np.random.Generator, rows: int) -> Tensors:
        context = CONTRACT.context
        season = int(rng.choice(COMMON_SEASONS) if rng.random() < 0.7 else 2 * 60 ** rng.random())
        past, actual = np.split(generate(rng, rows, season), [context], axis=1)
        shortest = season + 2 + season // 2
        lengths = shortest * (2 * context / shortest) ** rng.random((rows, 1))
        past[np.arange(context) < context - lengths] = np.nan
        holes = rng.random((rows, context - 1)) < rng.random((rows, 1)) - 0.75  # in 1 row of 4
        past[:, :-1][holes] = np.nan
        raw: Tensors = {
            "values": past[..., None],
            "lengths": np.full(rows, context, np.int32),
            "season": np.full(rows, season, np.int32),
        }
        inputs, scaling = FRAMING.frame(raw)
        # Each series weighs about the same, however hard it is.
        scale = scaling.unit + np.abs(actual - scaling.base).mean(1, keepdims=True) / 2 + 1e-12
        return add_targets(inputs, actual, scaling, scale)


def generated_backtest(count: int, season: int) -> Backtest:
    panel = Panel(
        roster=Roster(count),
        places=np.arange(count),
        values=generate(np.random.default_rng(1), count, season).reshape(-1, 1),
        offsets=STEPS * np.arange(count + 1),
    )
    origins = panel.starts + CONTRACT.context
    spans = Spans(origins, origins, panel.stops)
    return Backtest(panel, spans, CONTRACT.context, CONTRACT.horizon, season, stride=1)


class SeasonalTrainer(Trainer):
    network: Forecaster
    objective: GeneratedObjective

    def __init__(self) -> None:
        torch.manual_seed(TRAINING.seed)
        self.network, self.objective = Forecaster(NETWORK), GeneratedObjective()
        self.config = TRAINING

    def train(self, out: Path) -> Trained:
        network, objective = self.network, self.objective
        fit_fixed_weights(network, objective, TRAINING.seed)
        log = fit(network, objective, TRAINING)
        windows = sum(len(batch["target"]) for batch in objective.validation)
        contract = override(CONTRACT, {"calibration": calibrate(network, objective, windows)})
        holdout = generated_backtest(count=100, season=12)
        return Trained(TrainedTask(contract), holdout, log, {"file": "generated series"})


def make_seasonal(out: Path) -> Bundle:
    return SeasonalTrainer().run(out)
