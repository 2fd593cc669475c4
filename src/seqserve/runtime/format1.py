"""Runs the graphs of format 1 bundles, which hold the network alone.

Their framing is done here in NumPy, so that they take raw values and give what today's graphs give.
This file is frozen with the format. It imports nothing of seqserve, even where that means a copy,
so no later change can alter the answers of a stored bundle.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Tensors = dict[str, Array]
Run = Callable[[Tensors], Tensors]


def frame_graph(kind: str, contract: dict[str, Any], run: Run) -> Run:
    """Wraps the function that runs a graph, given its manifest's `kind` and `contract`."""
    framings = {
        "series_classifier": run_series_classifier,
        "text_classifier": run_classifier,
        "image_classifier": run_classifier,
        "forecaster": run_forecaster,
        "chronos": run_chronos,
    }
    return partial(framings[kind], contract, run)


# Padded batches, handled so that a row's bits do not depend on its padding


def steps_from(values: Floats, lengths: Array, firsts: Array, count: int) -> Floats:
    """[rows, count, channels]: each row from its step `firsts` on, and NaN outside its length."""
    steps = firsts[:, None] + np.arange(count)
    found = values[np.arange(len(values))[:, None], steps.clip(0, values.shape[1] - 1)]
    found[(steps < 0) | (steps >= lengths[:, None])] = np.nan
    return np.asarray(found)


def sum_steps(values: Floats) -> Floats:
    """[rows, 1, channels], without NaN. In order, since pairwise sums depend on the padding."""
    return np.nancumsum(values, axis=1)[:, -1:]


def by_channel(values: Array) -> Array:
    """[items, steps, channels] -> [items * channels, steps]."""
    return np.ascontiguousarray(values.swapaxes(1, 2)).reshape(-1, values.shape[1])


# Classifiers

QUIET, LOUD, SLOPE, SILENT = 0.5, 2.0, 0.25, 1e-7
FARTHEST_LEVEL = 20.0


def run_classifier(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    logits = run(inputs)["logits"]
    wide = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):  # the head refuses what is not finite
        odds = np.exp((wide - wide.max(1, keepdims=True)) / contract.get("temperature", 1))
    return {"logits": logits, "probabilities": odds / odds.sum(1, keepdims=True)}


def run_series_classifier(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    mean, std, amplitude = (np.array(contract[name]) for name in ("mean", "std", "amplitude"))
    lengths = inputs["lengths"]
    values = fill_gaps(inputs["values"], lengths, mean)
    reference = fill_gaps(inputs["reference"], lengths, mean) if "reference" in inputs else values
    steps = lengths[:, None, None]
    centres = sum_steps(reference) / steps
    with np.errstate(over="ignore"):
        squares = sum_steps(np.square((reference - centres) / amplitude))
    size = np.sqrt(squares.mean(2, keepdims=True) / steps)
    levels = ((centres - mean) / std).clip(-FARTHEST_LEVEL, FARTHEST_LEVEL)
    scaled = (values - centres) / amplitude * gain(size) + levels
    framed = {"values": np.nan_to_num(scaled).astype(np.float32), "lengths": lengths}
    return run_classifier(contract, run, framed) | {"levels": levels[:, 0]}


def gain(size: Floats) -> Floats:
    """The factor for an item whose amplitude is `size` times the usual one."""
    loud, quiet = size.clip(LOUD, 1e300), size.clip(SILENT, QUIET)
    damped = LOUD * (1 + SLOPE * np.log(loud / LOUD)) / loud
    raised = QUIET / (1 - SLOPE * np.log(quiet / QUIET)) / quiet
    return np.asarray(damped * raised)  # each is 1 outside its range


def fill_gaps(values: Floats, lengths: Array, fallback: Floats) -> Floats:
    """Gaps become straight lines, a channel with no value its `fallback`, and padding NaN."""
    values = steps_from(values, lengths, np.zeros_like(lengths), values.shape[1])
    steps = np.arange(values.shape[1])
    gaps = np.isnan(values) & (steps < lengths[:, None])[..., None]
    for row, channel in np.argwhere(gaps.any(1)):
        line = values[row, : lengths[row], channel]
        known = np.flatnonzero(~np.isnan(line))
        line[:] = (
            np.interp(steps[: len(line)], known, line[known]) if len(known) else fallback[channel]
        )
    return values


# Chronos: scaling and patching

FLAT_SCALE = 1e-5  # of a history that never changes
LARGEST_SCALED = 1e30  # fits a float32; a covariate's future can lie any distance from its past


def run_chronos(contract: dict[str, Any], run: Run, inputs: Tensors) -> Tensors:
    items, _, channels = inputs["values"].shape
    lengths = np.minimum(inputs["lengths"], contract["context"])
    firsts = inputs["lengths"] - lengths
    history = steps_from(inputs["values"], inputs["lengths"], firsts, int(lengths.max()))
    counts = (~np.isnan(history)).sum(1, keepdims=True)
    centre = sum_steps(history) / counts.clip(1)
    spread = np.sqrt(sum_steps(np.square(history - centre)) / counts.clip(1))
    scale = np.where(counts, np.where(spread == 0, FLAT_SCALE, spread), 1)

    def scaled(values: Floats) -> Floats:
        found = ((values - centre) / scale).clip(-LARGEST_SCALED, LARGEST_SCALED)
        return np.asarray(np.arcsinh(found) if contract["arcsinh"] else found)

    with np.errstate(over="ignore", invalid="ignore"):  # the task refuses what overflows
        future = scaled(inputs["future"]) if "future" in inputs else None
        outputs = run(make_patches(contract, scaled(history), lengths, future))["quantiles"]
        levels = len(contract["quantiles"])
        outputs = outputs.reshape(items, channels, outputs.shape[1], levels, -1)
        paths = outputs.transpose(0, 3, 2, 4, 1).reshape(items, levels, -1, channels)
        paths = paths[:, :, : None if future is None else future.shape[1]].astype(np.float64)
        paths = np.sinh(paths) if contract["arcsinh"] else paths
        paths = paths * scale[:, None] + centre[:, None]
    return {"quantiles": np.sort(paths, axis=1), "paths": paths}


def make_patches(
    contract: dict[str, Any], history: Floats, lengths: Array, future: Floats | None
) -> Tensors:
    """A row for each channel: the history's patches, the separator, then Chronos-2's future."""
    size, (items, _, channels) = contract["patch"], history.shape
    past = -(-lengths // size)
    ahead = 0 if future is None else -(-future.shape[1] // size)
    tokens = int(past.max()) + 1 + ahead
    values = steps_from(history, lengths, lengths - past * size, tokens * size)
    if future is not None:
        places = ((past + 1) * size)[:, None] + np.arange(future.shape[1])
        values[np.arange(items)[:, None], places] = future
    patches = by_channel(values).reshape(-1, tokens, size)
    known = ~np.isnan(patches)
    separator = past.repeat(channels).astype(np.int32)
    features = [np.where(known, patches, 0), known]
    inputs = {
        "observed": known.any(2) | (np.arange(tokens) >= separator[:, None]),
        "lengths": separator + np.int32(1 + ahead),
        "separator": separator,
    }
    if future is not None:
        steps = np.arange(tokens * size) - separator[:, None] * size
        steps = np.where(steps < size, steps, steps - size)  # the separator takes no time
        features.insert(0, (steps / contract["time_scale"]).reshape(patches.shape))
        inputs["groups"] = np.arange(items, dtype=np.int32).repeat(channels)
        inputs["queries"] = separator[:, None] + np.arange(1, ahead + 1, dtype=np.int32)
    return inputs | {"patches": np.concatenate(features, axis=2, dtype=np.float32)}


# The history and guides that a trained forecaster reads

HISTORY_FEATURES = 3
TRENDS = slice(8, 10)  # their places among the guides
DECAYS = (0.5, 0.85, 1.0)  # of a cycle's weight in each profile, for each cycle of age
WEEK = 7  # cycles
GUIDE_SIZE = 2.0  # the root mean square that no guide exceeds, except the two trends
LIMIT = 12.0  # of any scaled input
TINY = 1e-9


@dataclass(slots=True)
class Frame:
    """Arrays are float32 and in units of `unit`, unless they say otherwise."""

    base: Floats  # [rows, horizon]: seasonal naive, in the user's units
    unit: Floats  # [rows, 1], in the user's units; 0 for a constant
    history: Array  # [rows, steps, 3]: the value, its change over a season, and 1 if it is missing
    guides: Array  # [rows, horizon, guides]


def cycles(x: Array, season: int) -> Array:
    """[..., steps] -> [..., cycles, season], ending at the newest step."""
    if short := -x.shape[-1] % season:
        x = np.concatenate([np.zeros((*x.shape[:-1], short), x.dtype), x], -1)
    return x.reshape(*x.shape[:-1], -1, season)


def changes(x: Array, seen: Array, lag: int) -> tuple[Array, Array]:
    """Each step minus the one `lag` before it, and 1 where both were seen."""
    change, both = np.zeros((2, *x.shape), np.float32)
    np.multiply(seen[..., lag:], seen[..., :-lag], both[..., lag:])
    np.multiply(x[..., lag:] - x[..., :-lag], both[..., lag:], change[..., lag:])
    return change, both


def newest(x: Array, seen: Array, otherwise: Array | float) -> Array:
    """[rows, cycles, season] -> [rows, season]: the newest value seen at each phase."""
    if seen[:, -1].all():
        return x[:, -1]
    place = seen.shape[1] - 1 - seen[:, ::-1].argmax(1, keepdims=True)
    return np.where(seen.any(1), np.take_along_axis(x, place, 1)[:, 0], otherwise)


@lru_cache(maxsize=256)
def cycle_weights(count: int) -> Array:
    """[decays, cycles]."""
    weights = np.array(DECAYS)[:, None] ** np.arange(count)[::-1]
    return np.asarray(weights.clip(1e-4), np.float32)


def profiles(x: Array, seen: Array, season: int, otherwise: Array) -> Array:
    """[rows, decays, season]: the weighted means of each phase."""
    values = cycles(x, season)
    weights = cycle_weights(values.shape[1])
    sums = weights @ values + TINY * otherwise[:, None]
    return np.asarray(sums / (weights @ cycles(seen, season) + TINY))


def mean_of(change: Array, both: Array) -> Array:
    return np.asarray(change.sum(1, keepdims=True) / (both.sum(1, keepdims=True) + TINY))


def stack_guides(guides: list[Array], horizon: int) -> Array:
    """float32 [rows, guides, horizon], from guides that are [rows, horizon or 1]."""
    found = np.empty((len(guides[0]), len(guides), horizon), np.float32)
    for place, guide in enumerate(guides):
        found[:, place] = guide
    return found


def frame(values: Floats, season: int, horizon: int) -> Frame:
    """values: [rows, steps], with NaN in the holes and before a short history."""
    x, seen, centre, spread = standardize(values)
    turns, phase = np.divmod(np.arange(horizon), season)
    change, both = changes(x, seen, season)
    # The spread counts as one more error, which keeps the unit of an exact cycle above 0.
    unit = (np.abs(change).sum(1, keepdims=True) + 1) / (both.sum(1, keepdims=True) + 1)
    last = newest(x[..., None], seen[..., None], 0.0)
    cycle = newest(cycles(x, season), cycles(seen, season), last)
    base = cycle[:, phase]

    usual = profiles(x, seen, season, cycle) - cycle[:, None]
    levels = usual.mean(2, keepdims=True)
    shapes = (usual - levels)[:, :, phase]
    trend = mean_of(change, both)
    recent = np.s_[:, -max(season, 4) :]
    recent_trend = mean_of(change[recent], both[recent])
    weekly_profile = weekly_change = np.zeros_like(base)
    if (week := WEEK * season) + season <= x.shape[1]:
        weekly = profiles(x, seen, week, np.tile(cycle, WEEK))[:, 0]
        weekly_profile = weekly[:, np.arange(horizon) % week] - base
        last_week = np.s_[:, -week - season :]
        weekly_change = changes(x[last_week], seen[last_week], week)[0][:, week + phase]
    forecasts = [
        *levels.swapaxes(0, 1),
        *shapes.swapaxes(0, 1),
        last - base,
        change[:, -1:],
        trend * (turns + 1),
        recent_trend * (turns + 1),
        weekly_profile,
        weekly_change,
    ]
    scaled = stack_guides(forecasts, horizon)
    sizes = np.sqrt(np.square(scaled).mean(2)) / GUIDE_SIZE
    sizes[:, TRENDS] *= GUIDE_SIZE / LIMIT
    scaled /= np.maximum(unit, sizes)[..., None]
    # Constants that say how well the cycle, the last value and a trend explain this window.
    step, pairs = changes(x, seen, 1)
    fits = [
        np.log(unit) / 2,
        np.log((mean_of(np.abs(step), pairs) + 0.01) / (unit + 0.01)) / 2,
        np.abs(trend) / (mean_of(np.abs(change), both) + 1e-4),
        np.log(seen.mean(1, keepdims=True) + 1e-3) / 4,
    ]
    guides = np.concatenate([scaled, stack_guides(fits, horizon)], axis=1)

    history = np.empty((*x.shape, HISTORY_FEATURES), np.float32)
    history[..., 0], history[..., 1], history[..., 2] = x, change / unit, 1 - seen
    history.clip(-LIMIT, LIMIT, history)
    return Frame(centre + spread * base, spread * unit, history, guides.transpose(0, 2, 1))


# Its features of covariates and of the calendar

CYCLE_DAYS = {"hour": 1 / 24, "day": 1, "week": 7, "month": 30.436875, "year": 365.2425}
RIDGE = 0.05


def encode(described: Sequence[dict[str, Any]], columns: Floats) -> Array:
    """[rows, steps, covariates] -> float32 [rows, widths, steps]: z-scores, or one-hot rows."""
    encoded = []
    for covariate, column in zip(described, columns.transpose(2, 0, 1)[:, :, None], strict=True):
        if covariate["categories"] is None:
            encoded.append(((column - covariate["mean"]) / covariate["std"]).clip(-1e6, 1e6))
        else:
            codes = np.arange(len(covariate["categories"]))[:, None]
            encoded.append(np.where(np.isnan(column), np.nan, column == codes))
    return np.concatenate(encoded, axis=1, dtype=np.float32)


def calendar(days: Floats, chosen: Sequence[str]) -> Array:
    """float32 [rows, steps, 2 * cycles]: the sine and cosine of the place in each cycle."""
    turns = days[..., None] / np.array([CYCLE_DAYS[name] for name in chosen]) % 1
    angles = (2 * np.pi * turns).astype(np.float32)
    return np.asarray(np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles)], axis=2)))


def features(encoded: Array, context: int) -> Array:
    """[rows, widths, steps] -> [rows, 3 * widths, steps], whose first `context` steps are past.

    Each covariate comes in training z-scores, scaled by its own past, and as a flag on its holes.
    """
    _, _, centre, spread = standardize(encoded[..., :context])
    missing = np.isnan(encoded)
    own = (encoded - centre.astype(np.float32)) / np.where(spread > 1e-6, spread, 1).astype("f4")
    found = np.concatenate([encoded, own, missing], axis=1)
    found[np.isnan(found)] = 0
    return found.clip(-LIMIT / 2, LIMIT / 2, found)


def regressions(target: Array, known: Array, season: int) -> Array:
    """[rows, 2, horizon]: the target's coming surprises, regressed on those of the covariates.

    target: [rows, context] and known: [rows, widths, context + horizon], both with NaN. The fit
    is made on each window's own past, so it follows each series. A surprise is first the change
    over a season, then the distance from the mean profile.
    """
    context = target.shape[1]
    phase = np.arange(known.shape[2] - context) % season
    padded = np.full((len(target), 1, known.shape[2]), np.nan, np.float32)
    padded[:, 0, :context] = target
    both = np.concatenate([padded, known], axis=1)
    seen = (~np.isnan(both)).astype(np.float32)
    both[seen == 0] = 0
    past, counts = cycles(both[..., :context], season), cycles(seen[..., :context], season)

    change = changes(both, seen, season)[0]
    ahead = (both[..., context:] - past[:, :, -1, phase]) * counts[:, :, -1, phase]
    change[..., context:] = ahead * seen[..., context:]
    profile = past.sum(2) / (counts.sum(2) + TINY)
    distance = (both - profile[..., (np.arange(both.shape[2]) - context) % season]) * seen

    surprises = np.stack([change, distance], axis=1)  # [rows, 2, 1 + widths, steps]
    causes = surprises[:, :, 1:]
    used = causes[..., :context] * seen[:, None, :1, :context]
    gram = (used @ used.mT).astype(np.float64)
    diagonal = np.arange(causes.shape[2])
    gram[..., diagonal, diagonal] = gram[..., diagonal, diagonal] * (1 + RIDGE) + 1e-7
    slopes = np.linalg.solve(gram, used @ surprises[:, :, 0, :context, None])
    return np.asarray((slopes.mT @ causes[..., context:])[:, :, 0].clip(-LIMIT, LIMIT), np.float32)


# Its framing and bands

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


# The season of a series: a dip in the variance of `x[t] - x[t - lag]`

TAIL_STEPS, SAMPLED_ROWS = 2048, 200
CHANCE = 3.5  # standard errors by which a dip must beat noise
CLEAR, SHALLOWEST = 0.02, 0.9  # a dip that needs no such proof, and one that is too slight to use
NEAR_BEST = 0.15  # a cycle wins over its multiples unless their dip is this much deeper
FEW_CYCLES = 5
ROUNDING = 1e-9


def standardize(values: Floats) -> tuple[Array, Array, Floats, Floats]:
    """Scaled values with 0 in the holes, 1 where seen, the means, and the mean deviations."""
    seen = ~np.isnan(values)
    count = np.maximum(seen.sum(-1, keepdims=True), 1)
    centre = np.where(seen, values, 0).sum(-1, keepdims=True) / count
    centred = np.where(seen, values - centre, 0)
    spread = np.abs(centred).sum(-1, keepdims=True) / count
    centred /= np.where(spread > 0, spread, 1)
    return centred.astype(np.float32), seen.astype(np.float32), centre, spread


def lag_variances(rows: Floats) -> tuple[Floats, Floats]:
    """For the lags 1, 2, ...: the variance pooled over the rows, and the pairs that it rests on."""
    x, seen = (each.astype(np.float64) for each in standardize(rows)[:2])
    steps = x.shape[1]
    ones, values, squares = np.fft.rfft([seen, x, x * x], 2 * steps)
    spectra = [
        np.abs(ones) ** 2,
        2j * (values * ones.conj()).imag,
        2 * (squares * ones.conj()).real - 2 * np.abs(values) ** 2,
    ]
    pairs, total, squared = np.fft.irfft(spectra)[:, :, 1 : 2 * steps // 3 + 2]
    pairs = pairs.round().clip(1)
    variance = (squared - total**2 / pairs).sum(0) / (pairs - 1).sum(0).clip(1)
    return variance.clip(0) + ROUNDING, pairs.mean(0) * len(rows) ** 0.5


def deepest_dip(variance: Floats, pairs: Floats, steps: int) -> int:
    lags = np.arange(1, len(variance) + 1)
    usual = variance.cumsum() / lags
    ratio = variance / usual
    error = np.sqrt(np.sqrt(usual / variance[0]).clip(1) / pairs)  # smooth values prove less
    dips = (ratio < (1 - CHANCE * error).clip(CLEAR, SHALLOWEST)) & (pairs > 3)
    dips &= (variance < np.r_[0, variance[:-1]]) & (variance <= np.r_[variance[1:], 0])
    # A random walk has dips at long lags too, but they never come down to its single steps.
    near = (variance < 1.5 * variance[0]) | (ratio < CLEAR)
    dips &= near | (2 * FEW_CYCLES * lags <= steps)
    if not dips.any():
        return 1
    least = (ratio * (1 + CHANCE * error))[dips].min()
    best = int((dips & (ratio <= least + 1e-4)).argmax())
    return int(lags[dips & (lags[best] % lags == 0) & (ratio <= ratio[best] + NEAR_BEST)][0])


def newest_rows(series: list[Floats]) -> Floats:
    """[steps, channels] each -> a row for each channel's newest steps, padded with NaN."""
    tails = [channel for each in series for channel in each[-TAIL_STEPS:].T[:SAMPLED_ROWS]]
    rows = np.full((len(tails), max(3, *map(len, tails))), np.nan)
    for row, tail in zip(rows, tails, strict=True):
        row[: len(tail)] = tail
    return rows


def found_season(series: list[Floats]) -> int:
    """The cycle that these [steps, channels] show, or 1."""
    rows = newest_rows(series)
    # Levels show a cycle under noise; differences show one under a wandering level.
    variance, pairs = lag_variances(rows)
    if variance.max() < 10 * ROUNDING:  # a straight line
        return 1
    of_levels = deepest_dip(variance, pairs, rows.shape[1])
    variance, pairs = lag_variances(np.diff(rows))
    variance[0] = min(variance[0], np.median(variance))  # differencing inflates it
    of_changes = deepest_dip(variance, pairs / 1.5, rows.shape[1])
    # A wandering level can make a multiple of the cycle look best.
    multiple = of_changes > 1 and of_levels % of_changes == 0
    return of_changes if multiple or of_levels == 1 else of_levels
