"""The starters that train on generated data: `waves`, `seasonal`, and part of `zero-shot`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.items import Roster
from seqserve.core.panel import Panel
from seqserve.evaluate.backtest import Backtest, Spans
from seqserve.forecaster.trained import ForecasterContract, TrainedTask
from seqserve.forecaster.zero_shot import ZeroShotContract, ZeroShotTask
from seqserve.io.arguments import as_source
from seqserve.io.options import Reading
from seqserve.runtime.bundle import Bundle

from ..blocks import EncoderConfig
from ..export.bundle import export_bundle
from ..graph.chronos import ZeroShotFraming
from ..graph.forecaster import ForecasterFraming
from ..models.chronos import Chronos2, GuidedChronos, ZeroShot, ZeroShotConfig
from ..models.forecaster import Forecaster, ForecasterConfig
from ..pretrained import read_pretrained
from ..pretrained.checkpoint import open_checkpoint
from .chronos import compute_pinball, scale_target
from .forecast.calibration import calibrate
from .forecast.objective import ForecastObjective, add_targets
from .forecast.trainer import fit_fixed_weights
from .job import Job, Settings, TrainingConfig, override
from .loop import Batch, Objective, as_batch, fit
from .series.trainer import SeriesTrainer
from .trainer import Trained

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
    job = Job(as_source(generate_waves(WAVE_ITEMS, seed=0)), Reading(), WAVE_SETTINGS, out=out)
    trained = SeriesTrainer(job).train()
    trained.facts["file"] = "generated waves"
    return trained.export(out)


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


def draw_sizes(
    rng: np.random.Generator, rows: int, chance: float, low: float, high: float
) -> Floats:
    """Draws [rows, 1]: with this chance a size spread evenly in its logarithm, and otherwise 0."""
    return (rng.random((rows, 1)) < chance) * low * (high / low) ** rng.random((rows, 1))


def generate_seasonal(rng: np.random.Generator, rows: int, season: int) -> Floats:
    """Generates [rows, STEPS]: sums of a cycle, a trend, a walk and noise, in any proportion."""
    size = partial(draw_sizes, rng, rows)

    def draw_normal(*shape: int) -> Floats:
        return rng.standard_normal((rows, *shape))

    steps = np.arange(STEPS)
    harmonics = np.arange(1, season // 2 + 1)
    strengths = draw_normal(len(harmonics)) + 1j * draw_normal(len(harmonics))
    strengths /= harmonics ** size(1, 0.5, 4)
    waves = np.exp(2j * np.pi * harmonics[:, None] * np.arange(season) / season)
    profile = (strengths @ waves).real  # [rows, season]
    cycle = profile[:, steps % season] * (rng.random((rows, 1)) < 0.85)
    cycle *= np.exp(size(0.3, 0.001, 0.012) * (steps - STEPS) * rng.choice([1, 1, -0.3], (rows, 1)))
    week = size(0.25 * (season > 1), 0.1, 1) * draw_normal(7)[:, steps // season % 7]
    trend = size(0.5, 0.0005, 0.5) * draw_normal(1) * steps
    shocks = draw_normal(STEPS)
    walk = size(0.6, 0.003, 0.3) * shocks.cumsum(1)
    lag = int(rng.integers(2, 30))  # a moving sum: noise with a short memory
    swell = size(0.4, 0.01, 0.3) * (shocks.cumsum(1) - np.roll(shocks, lag, 1).cumsum(1))
    noise = size(0.85, 0.01, 1) * draw_normal(STEPS) * (1 + 4 * (rng.random((rows, STEPS)) < 0.01))
    calm = np.where(rng.random((rows, 1)) < 0.2, size(1, 1e-4, 0.1), 1)
    return np.asarray(cycle + trend + calm * (week + walk + swell + noise))


class GeneratedObjective(ForecastObjective):
    contract = CONTRACT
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
        past, actual = np.split(generate_seasonal(rng, rows, season), [context], axis=1)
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


def generate_backtest(count: int, season: int) -> Backtest:
    panel = Panel(
        roster=Roster(count),
        places=np.arange(count),
        values=generate_seasonal(np.random.default_rng(1), count, season).reshape(-1, 1),
        offsets=STEPS * np.arange(count + 1),
    )
    origins = panel.starts + CONTRACT.context
    spans = Spans(origins, origins, panel.stops)
    return Backtest(panel, spans, CONTRACT.context, CONTRACT.horizon, season, stride=1)


def make_seasonal(out: Path) -> Bundle:
    torch.manual_seed(TRAINING.seed)
    network, objective = Forecaster(NETWORK), GeneratedObjective()
    fit_fixed_weights(network, objective, TRAINING.seed)
    log = fit(network, objective, TRAINING)
    calibration = calibrate(network, objective, len(objective.held["target"]))
    task = TrainedTask(override(CONTRACT, {"calibration": calibration}))
    holdout = generate_backtest(count=100, season=12)
    return Trained(network, task, TRAINING, log, {"file": "generated series"}, holdout).export(out)


# `zero-shot`. Its settings were chosen on origins before the test windows of public sets.
LARGE_CONTEXT, SHORT_STEPS, HISTORY_STEPS = 2048, 160, 16_384
WIDENING = 0.15  # with no covariates known, the networks' own 80% bands hold about 72%
SMALL_ENCODER = EncoderConfig(
    width=32,
    heads=2,
    ff_width=64,
    activation="relu",
    dropout=0,
    positions="rotary",
    rotary_base=100,
)
SMALL_TRAINING = TrainingConfig(epochs=24, batch_size=128, learning_rate=4e-3)
SHORT_SEASONS = (1, 1, 1, 4, 4, 7, 12, 12, 12, 12, 24, 52)


def generate_short(rng: np.random.Generator, rows: int, steps: int) -> tuple[Floats, Array]:
    """Makes [rows, steps] of series like a business's, and gives their seasons.

    They have trends that fade or turn, shifts, cycles and outliers. Some grow by factors, and
    some are counts.
    """
    size = partial(draw_sizes, rng, rows)

    def draw_normal(count: int = steps) -> Array:
        return rng.standard_normal((rows, count), np.float32)

    def shocks(chance: float) -> Array:
        return np.asarray(draw_normal() * (rng.random((rows, steps), np.float32) < chance))

    def echoes(kept: Floats) -> Array:
        x = draw_normal()
        for step in range(1, steps):
            x[:, step] += kept * x[:, step - 1]
        return x

    seasons, longest = rng.choice(SHORT_SEASONS, (rows, 1)), max(SHORT_SEASONS)
    eras = (rng.random((rows, steps), np.float32) < size(0.8, 0.01, 0.15)).cumsum(1).clip(max=31)
    slope = size(0.7, 0.05, 2) * np.take_along_axis(draw_normal(32) + 0.3, eras, 1)
    slope += size(0.5, 0.02, 0.4) * echoes(rng.uniform(0.5, 0.98, rows))
    slope *= np.where(seasons > 4, size(1, 0.1, 1), 1)
    level = (slope + size(0.9, 0.2, 2) * draw_normal() + size(0.4, 1, 6) * shocks(0.02)).cumsum(1)
    noise = echoes(rng.uniform(-0.1, 0.95, rows) * (rng.random(rows) < 0.6))
    noise = size(0.9, 0.1, 3) * (noise + size(0.4, 2, 6) * shocks(0.03))
    wave = np.sin(2 * np.pi * (np.arange(longest) / seasons + rng.random((rows, 1))))
    profile = (draw_normal(longest) + size(0.6, 0.5, 5) * wave) * size(0.7, 0.2, 5) * (seasons > 1)
    cycle = np.take_along_axis(profile, np.arange(steps) % seasons, 1)
    x = level + noise + cycle * np.exp(size(0.5, 0.005, 0.04) * draw_normal().cumsum(1))
    scores = (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True) + 1e-9)
    kind, grown = rng.random(rows), np.exp(size(1, 0.1, 0.7) * scores)
    x[kind < 0.45] = grown[kind < 0.45]
    x[kind < 0.12] = rng.poisson((size(1, 0.1, 30) * grown)[kind < 0.12])
    return x, seasons[:, 0]


class ShortSeriesObjective(Objective[GuidedChronos]):
    """The pinball loss on generated series. Each is new, so nothing needs holding out."""

    steps_per_epoch = 100

    def __init__(self, contract: ZeroShotContract) -> None:
        self.contract, self.framing = contract, ZeroShotFraming(contract)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        return (self.draw_batch(rng) for _ in range(self.steps_per_epoch))

    def draw_batch(self, rng: np.random.Generator) -> Batch:
        rows, reach = SMALL_TRAINING.batch_size, self.framing.horizon
        horizon = 1 + int(rng.integers(reach // rng.choice([4, 4, 4, 2, 2, 1])))
        steps = int(12 * (self.contract.short / 12) ** rng.random() ** 0.8)
        x, seasons = generate_short(rng, rows, steps + horizon)
        lengths = rng.integers(max(1, steps - 15), steps + 1, rows)
        actual = np.take_along_axis(x, lengths[:, None] + np.arange(horizon), 1)
        holes = rng.random((rows, steps)) < rng.random((rows, 1)) - 0.85  # in 3 rows of 20
        holes[:, 0] = False
        raw: Tensors = {
            "values": np.where(holes, np.nan, x[:, :steps])[..., None],
            "lengths": lengths.astype(np.int32),
            "future": np.full((rows, horizon, 1), np.nan),
            "calendar_season": (seasons * (rng.random(rows) < 0.85)).astype(np.int32),
            "small": np.ones(1, bool),
        }
        inputs, scaling = self.framing.frame(raw)
        target, scale = scale_target(actual, scaling, self.contract)
        # As in MASE, so that each series and each step ahead weighs about the same.
        usual = np.abs(np.diff(x[:, :steps])).mean(1, keepdims=True) / scale + 0.1
        weight = 1 / (usual * np.sqrt(np.arange(1, horizon + 1)))
        inputs["target"], inputs["weight"] = np.array([target, weight], np.float32)
        return as_batch(inputs)

    def loss(self, network: GuidedChronos, batch: Batch) -> Tensor:
        losses = compute_pinball(network(batch), batch["target"], self.contract)
        return (losses * batch["weight"]).mean()


def make_zero_shot(source: str, out: Path) -> Bundle:
    """Imports Chronos-2 from `source`, trains the small network, and exports both as one."""
    checkpoint = open_checkpoint(source)
    large, task = read_pretrained(checkpoint)
    if not isinstance(large, Chronos2):
        raise InputError(f"{source} is a {large.kind}, and `zero-shot` is made from Chronos-2.")
    context = min(LARGE_CONTEXT, task.contract.context)
    sizes = {"context": context, "short": min(SHORT_STEPS, context // 2), "history": HISTORY_STEPS}
    contract = ZeroShotContract.model_validate(task.contract.model_dump() | sizes)
    config = ZeroShotConfig(
        large=large.config,
        small=large.config.model_copy(update={"encoder": SMALL_ENCODER}),
        median=contract.quantiles.index(0.5),
        widening=WIDENING,
    )
    torch.manual_seed(SMALL_TRAINING.seed)
    network = ZeroShot(config, large)
    progress.print("Training its small network on generated series")
    head = network.small.head  # it starts from a normal band around the guide
    band = torch.tensor([0.4 * NormalDist().inv_cdf(level) for level in contract.quantiles])
    with torch.no_grad():
        for weights in (*head.down.parameters(), head.skip.weight):
            weights.zero_()
        head.skip.bias.copy_(band.repeat_interleave(contract.patch))
    fit(network.small, ShortSeriesObjective(contract), SMALL_TRAINING)
    facts = checkpoint.source()
    return export_bundle(network, ZeroShotTask(contract), out, source=facts)
