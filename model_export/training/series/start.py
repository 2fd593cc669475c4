"""What a series classifier's training starts from: random weights, or one of our bundles."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from seqserve.core.arrays import Array
from seqserve.core.errors import InputError
from seqserve.core.resampling import fill_gaps
from seqserve.encoder.classify.series.contract import SeriesContract
from seqserve.encoder.classify.series.scaling import Statistics
from seqserve.encoder.classify.series.task import SeriesTask, plain_values
from seqserve.encoder.regress.series import SeriesRegressorTask
from seqserve.routes.task import open_task
from seqserve.runtime.bundle import Bundle, holds_bundle, open_bundle

from ...export.bundle import load_network
from ...models.network import copy_weights
from ...models.series_classifier import SeriesClassifier, SeriesConfig
from ..settings import Settings, override
from .config import model_config
from .data import ScaledSeries, SeriesData

TASKS: dict[str, type[SeriesTask]] = {"classifier": SeriesTask, "regressor": SeriesRegressorTask}
EXAMPLE_VALUES = 4096  # a larger item would swell the manifest and `/docs`


@dataclass(frozen=True)
class Start:
    network: SeriesClassifier  # with no bank yet
    filters: int  # that its bank is to have
    contract: SeriesContract
    scaled: ScaledSeries


def open_base(base: str) -> Bundle:
    kinds = [task.kind for task in TASKS.values()]
    if holds_bundle(Path(base)) and (bundle := open_bundle(base)).manifest.kind in kinds:
        return bundle
    raise InputError(
        f"{base} is not a series classifier's bundle, and this file holds sequences of numbers. "
        "Give --from a MODELS/NAME that was trained on such a file, or name a text column with "
        "--text."
    )


def make_contract(data: SeriesData, statistics: Statistics, config: SeriesConfig) -> SeriesContract:
    example = fill_gaps(data.examples[0].values, statistics.mean)
    fields = dict(
        **statistics.model_dump(),
        labels=data.targets.names,
        channels=data.channels,
        min_steps=int(data.lengths.min()),
        max_steps=int(data.lengths.max()),
        step_limit=config.encoder.max_tokens // config.bands * config.token_steps,
        token_steps=config.token_steps,
        window=data.window,
        per_step=data.per_step,
        columns=dict(data.columns),
        sample_rate=data.examples[0].sample_rate,
        example=plain_values(example) if example.size <= EXAMPLE_VALUES else None,
    )
    return TASKS[data.kind.serves].Contract.model_validate(fields)


def start_fresh(data: SeriesData, training: Array, settings: Settings) -> Start:
    config = model_config(data, settings)
    contract = make_contract(data, data.statistics(training), config)
    scaled = data.scaled(contract, contract.step_limit)
    network = SeriesClassifier(override(config, {"filters": 0}))
    changes = scaled.differences(training)[0]
    network.differences.gain.copy_(torch.tensor(1 / np.where(changes > 1e-6, changes, 1)))
    return Start(network, config.filters, contract, scaled)


def start_from(base: Bundle, data: SeriesData, settings: Settings) -> Start:
    """Keeps the base's sizes and scaling. Labels that it knows keep their rows of the head."""
    if settings["encoder"] or settings["model"].keys() - {"filters"}:
        raise InputError("With --from, sizes come from that model. Remove [model] and [encoder].")
    old, known = load_network(base), open_task(base).contract
    assert isinstance(old, SeriesClassifier)
    config = override(
        old.config, {"classes": len(data.targets.names), "prototypes": 0} | settings["model"]
    )
    network = SeriesClassifier(override(config, {"filters": 0}))
    copy_weights(old, network, skip="head.")
    with torch.no_grad():
        for index, label in enumerate(data.targets.names):
            if label in known.labels:
                network.head.weight[index] = old.head.weight[known.labels.index(label)]
                network.head.bias[index] = old.head.bias[known.labels.index(label)]
    statistics = Statistics(mean=known.mean, std=known.std, amplitude=known.amplitude)
    contract = make_contract(data, statistics, config)
    return Start(network, config.filters, contract, data.scaled(contract, contract.step_limit))
