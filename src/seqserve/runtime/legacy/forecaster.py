"""Framing and bands around a format 1 trained forecaster."""

from typing import Any

import numpy as np

from ...core.arrays import Array, Floats, Tensors
from ...core.seasons import FEW_CYCLES, found_season
from ..plan import Run
from .covariates import calendar, encode, features, regressions
from .guides import frame
from .rows import by_channel, steps_from

LOG_DISTANCE = 12.0  # bounds the graph's logarithms


def run_forecaster(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    seasons = item_seasons(contract, inputs)
    items, _, channels = inputs["values"].shape
    median = np.empty((items, 1, contract["horizon"], channels))
    distances = np.empty((items, 2, contract["horizon"], channels))
    calibration = contract["calibration"]
    widths = np.array(calibration["widths"])
    stretch = widths[np.arange(contract["horizon"]) * len(widths) // contract["horizon"]]
    for season in np.unique(seasons).tolist():
        alike = np.flatnonzero(seasons == season)
        own = {name: each[alike] for name, each in inputs.items()}
        framed, base, unit = network_inputs(contract, own, season)
        output = run(framed)["forecast"].transpose(2, 0, 1)  # [3, rows, horizon]
        spread = np.exp(output[1:].clip(-LOG_DISTANCE, LOG_DISTANCE)) * stretch * unit
        median[alike, 0] = (base + unit * output[0]).reshape(len(alike), channels, -1).mT
        distances[alike] = spread.reshape(2, len(alike), channels, -1).transpose(1, 0, 3, 2)
    below = median - np.array(calibration["below"])[:, None, None] * distances[:, :1]
    above = median + np.array(calibration["above"])[::-1, None, None] * distances[:, 1:]
    quantiles = np.sort(np.concatenate([below, median, above], axis=1), axis=1)
    return {"quantiles": quantiles, "seasons": seasons}


def item_seasons(contract: dict[str, Any], inputs: Tensors) -> Array:
    """The model's season, or each item's own. A few noisy cycles prove nothing either way."""
    lengths = inputs["lengths"]
    seasons = np.full(len(lengths), contract["season"] or inputs.get("season", 0), np.int32)
    for item in np.flatnonzero(seasons == 0):
        values = inputs["values"][item, : lengths[item]][-contract["context"] :]
        usual = int(inputs["calendar_season"][item]) if "calendar_season" in inputs else 0
        found = found_season([values])
        seasons[item] = usual if found == 1 and usual < len(values) < FEW_CYCLES * usual else found
    return seasons


def network_inputs(
    contract: dict[str, Any], inputs: Tensors, season: int
) -> tuple[Tensors, Floats, Floats]:
    """A row for each channel of each item, and the base and unit of the network's output."""
    context, lengths = contract["context"], inputs["lengths"]
    items, _, channels = inputs["values"].shape
    values = by_channel(steps_from(inputs["values"], lengths, lengths - context, context))
    framed = frame(values, season, contract["horizon"])
    found, behind, ahead = {"history": framed.history}, [], [framed.guides]
    if contract["calendar"]:
        days = inputs.get("days", np.full((items, contract["horizon"]), np.nan))
        ahead.append(calendar(days, contract["calendar"]).repeat(channels, 0))
    past = [*contract["past"], *filter(None, [contract["gap"]])]
    if "covariates" in inputs:
        columns = steps_from(inputs["covariates"], lengths, lengths - context, context)
    if past:
        behind.append(features(encode(past, columns[..., : len(past)]), context))
    if contract["future"]:
        whole = np.concatenate([columns[..., len(past) :], inputs["future"]], axis=1)
        encoded = encode(contract["future"], whole)
        known = features(encoded, context)
        target = (values - framed.base[:, :1]) / np.where(framed.unit > 0, framed.unit, 1)
        fitted = regressions(target, encoded.repeat(channels, 0), season)
        behind.append(known[..., :context])
        ahead += [known[..., context:].mT.repeat(channels, 0), fitted.mT]
    if behind:
        found["covariates"] = np.concatenate(behind, axis=1).mT.repeat(channels, 0)
    found["future"] = np.concatenate(ahead, axis=2)
    if len(contract["mean"]) > 1:
        found["channels"] = np.tile(np.arange(channels, dtype=np.int32), items)[:, None]
    if contract["mixed"]:
        found["groups"] = np.arange(items, dtype=np.int32).repeat(channels)
    return found, framed.base, framed.unit
