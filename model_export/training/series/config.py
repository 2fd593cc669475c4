"""A series classifier's default sizes and training length, from the shape of its data alone."""

import math

import numpy as np
from pydantic import Field

from seqserve.core.errors import InputError

from ...models.config import EncoderConfig
from ...models.filters import TAPS
from ...models.series import SeriesConfig
from ..settings import Settings, TrainingConfig, override
from ..targets import Classes
from .data import SeriesData

# What the stem's residual convolutions read of a usual item. Long ones lose by a coarser stride.
STEM_POSITIONS, MOST_POSITIONS, HARMLESS_STRIDE = 64, 128, 4
TOKENS = 24
BANK_DILATIONS = 8
FEWEST_FILTERS, MOST_FILTERS, CLASS_FILTERS = 512, 2048, 128  # only many classes gain from more
FITTED = {"channels", "classes", "encoder", "prototypes", "signature_dilations"}
SMALL_SET = 2000  # items
LIGHT_SET = 1000  # with fewer items, the bank is always kept, and does most of the work
SPLICED = 0.4  # of the windows of recordings
FEWEST_UPDATES, FEWEST_EPOCHS, MOST_EPOCHS = 400, 40, 150
BUDGET = 1.2e7  # in `item_cost` units: about 30 s on one recent core


class SeriesTraining(TrainingConfig):
    validation: float = Field(0.2, ge=0, le=0.5)  # share of the items
    refit: bool = True  # the later epochs train on the validation items too
    novelty: bool = True  # False leaves out the detector, which is most of a tiny fit's time
    balance: float = Field(0.5, ge=0, le=1)  # 1 gives every class the same total weight
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    # Augmentation; 0 turns one off.
    noise: float = Field(0.1, ge=0)  # beside a channel's usual change in one step
    scaling: float = Field(0.1, ge=0, le=1)
    shift: float = Field(0.03, ge=0, le=0.5)  # this and the next two: shares of the length
    crop: float = Field(0.1, ge=0, le=0.5)
    masking: float = Field(0.1, ge=0, le=0.5)
    splicing: float = Field(0, ge=0, le=1)  # share of the items whose ends come from another


def usual_steps(data: SeriesData) -> int:
    return int(np.quantile(data.lengths, 0.6))


def stem_stride(steps: int) -> int:
    wanted = min(math.ceil(steps / STEM_POSITIONS), HARMLESS_STRIDE)
    return max(wanted, math.ceil(steps / MOST_POSITIONS))


def model_config(data: SeriesData, settings: Settings) -> SeriesConfig:
    given, steps = settings["model"], usual_steps(data)
    if fixed := given.keys() & FITTED:
        raise InputError(f"`{min(fixed)}` cannot be set under [model]. Remove it.")
    spread = np.geomspace(1, max(1, (steps - 1) / (TAPS - 1)), BANK_DILATIONS)
    outputs = len(data.targets.names)
    wanted_filters = CLASS_FILTERS * (outputs // len(data.channels))  # each reads every channel
    config = SeriesConfig(
        channels=len(data.channels),
        classes=outputs,
        stride=stem_stride(steps),
        dilations=(1, 2, 4, 8) if steps > 40 else (1, 2),
        filters=min(max(FEWEST_FILTERS, wanted_filters), MOST_FILTERS),
        filter_dilations=sorted(set(spread.astype(int).tolist())),
    )
    is_small = data.kind is Classes and not data.window and len(data.sequences) < LIGHT_SET
    if is_light := is_small and not given and not settings["encoder"]:
        dilations = (1, 3, 9) if steps > 40 else (1, 2)
        config = override(config, {"stem_width": 48, "dilations": dilations})
    config = override(config, given)
    positions = steps / config.stride if config.stem == "convolution" else steps
    config = override(config, {"patch": max(1, round(positions / TOKENS))} | given)
    longest = math.ceil(data.lengths.max() / config.token_steps) * config.bands
    encoder = EncoderConfig(
        layers=1 if is_light else 2, ff_width=128, dropout=0.0, max_tokens=max(256, 2 * longest)
    )
    return override(config, {"encoder": override(encoder, settings["encoder"])})


def item_cost(data: SeriesData) -> float:
    """The time that the default model takes to train on one item, in steps of its stem."""
    steps, padding = usual_steps(data), 1.0 if np.ptp(data.lengths) == 0 else 1.8
    first = steps * (0.15 + 0.015 * len(data.channels))
    return padding * (first + 1.5 * min(steps, MOST_POSITIONS)) + 150


def training_config(data: SeriesData, settings: Settings) -> SeriesTraining:
    items = len(data.sequences)
    small = items < SMALL_SET
    given = settings["training"]
    # Labels that change within a recording give mixed windows already, each with its last step's.
    is_unmixed = data.kind is Classes and data.sequences.recordings.step_labels is None
    config = SeriesTraining(
        batch_size=16 if items < 400 else 32,
        learning_rate=3e-3,
        weight_decay=0.05,
        validation=0.2 if small else min(0.1, SMALL_SET / items),
        refit=small,
        average=0.2 if small else 0.0,
        patience=None if small else 8,
        splicing=SPLICED if data.window and is_unmixed else 0,
    )
    config = override(config, given)
    wanted = max(FEWEST_EPOCHS, FEWEST_UPDATES / math.ceil(items / config.batch_size))
    affordable = max(3, BUDGET / (items * item_cost(data)))
    epochs = min(wanted, affordable, MOST_EPOCHS)
    return override(config, {"epochs": round(epochs)} | given)
