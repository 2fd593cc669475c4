"""The operators around the series classifier and Chronos: kernel = body = plain numpy."""

from functools import partial

import numpy as np
import pytest

from seqserve.model_export.graph.chronos import make_patches, unscale_quantiles
from seqserve.model_export.graph.framing import compute_probabilities, scale_series

both = pytest.mark.parametrize("native", [True, False], ids=["kernel", "body"])
close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-6)
LENGTHS = np.array([40, 1, 2, 17, 33, 40, 8, 16, 0], np.int32)
BOLT = {"context": 32, "patch": 8, "horizon": 0, "time_scale": 0, "arcsinh": 0}
SECOND = {"context": 30, "patch": 8, "horizon": 12, "time_scale": 64, "arcsinh": 1}


def awkward(channels, seed=0):
    """Faint and loud items, with gaps, flat and empty channels, and rubbish as padding."""
    rng = np.random.default_rng(seed)
    sizes = 10.0 ** np.array([0, 0, 3, -4, 0.2, 40, -12, 0, 0])[:, None, None]
    values = 5 + sizes * rng.normal(size=(len(LENGTHS), 40, channels))
    values[6] -= 5
    values[rng.random(values.shape) < 0.3] = np.nan
    values[4, :18] = values[4, 30:] = values[3, :, -1] = np.nan
    values[7, :, 0] = 0.25
    padding = np.arange(40) >= LENGTHS[:, None]
    values[padding] = rng.choice([np.nan, np.inf, -1e300, 7], (padding.sum(), channels))
    return values


def statistics_for(channels):
    return np.array([[4.0], [3.0], [1.5]]) + np.arange(channels) / 10


def fill(values, fallback):
    steps = np.arange(len(values))
    known = ~np.isnan(values)
    return np.interp(steps, steps[known], values[known]) if known.any() else steps * 0 + fallback


def plain_scaling(values, reference, statistics):
    mean, std, amplitude = statistics
    values, reference = (np.stack(list(map(fill, x.T, mean)), 1) for x in (values, reference))
    centres = reference[0] + (reference - reference[0]).mean(0)
    size = max(np.sqrt(np.square((reference - centres) / amplitude).mean()), 1e-7)
    wanted = size
    if size > 2:
        wanted = 2 * (1 + np.log(size / 2) / 4)
    if size < 0.5:
        wanted = 0.5 / (1 - np.log(size / 0.5) / 4)
    levels = ((centres - mean) / std).clip(-20, 20)
    return (values - centres) / amplitude * wanted / size + levels, levels


@both
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("measured", ["absent", "empty", "given"])
def test_series_are_filled_and_scaled(native, channels, measured):
    values, statistics = awkward(channels), statistics_for(channels)
    other = awkward(channels, seed=1)
    reference = {"absent": None, "empty": np.zeros((0, 0, channels)), "given": other}[measured]
    scaled, levels = scale_series.run(values, LENGTHS, reference, statistics, native=native)
    source = other if measured == "given" else values
    for item, length in enumerate(LENGTHS[:-1]):
        expected = plain_scaling(values[item, :length], source[item, :length], statistics)
        close(scaled[item, :length], expected[0])
        close(levels[item], expected[1], rtol=1e-12, atol=1e-12)
        assert not scaled[item, length:].any()
    assert not scaled[-1].any() and not levels[-1].any()


@both
def test_probabilities_use_the_temperature(native):
    logits = np.array([[1, 2, 3], [-4000, 0, 4000]], np.float32)
    (found,) = compute_probabilities.run(logits, np.array(2.0), native=native)
    odds = np.exp([0.5, 1, 1.5])
    close(found, [odds / odds.sum(), [0, 0, 1]], rtol=1e-14, atol=1e-300)


@np.errstate(over="ignore")
def plain_patches(history, future, context, patch, horizon, time_scale, arcsinh):
    """One channel's tokens, which of them are observed, the separator's place, and the scaling."""
    history = history[-context:]
    known = history[~np.isnan(history)]
    centre, scale = (known.mean(), known.std() or 1e-5) if len(known) else (0, 1)
    future = np.full(horizon, np.nan) if future is None else future
    gap = partial(np.full, fill_value=np.nan)
    parts = gap(-len(history) % patch), history, gap(patch), future, gap(-len(future) % patch)
    scaled = ((np.concatenate(parts) - centre) / scale).clip(-1e30, 1e30).reshape(-1, patch)
    past, seen = -(-len(history) // patch), ~np.isnan(scaled)
    features = [np.nan_to_num(np.arcsinh(scaled) if arcsinh else scaled), seen]
    if time_scale:
        times = np.r_[-past * patch : patch, : scaled.size - (past + 1) * patch]
        features.insert(0, times.reshape(-1, patch) / time_scale)
    return np.hstack(features), seen.any(1) | (np.arange(len(seen)) >= past), past, (centre, scale)


@both
@pytest.mark.parametrize(
    ("settings", "future"),
    [(BOLT, None), (SECOND, None), (SECOND, np.zeros((0, 0, 0))), (SECOND, awkward(3, 1)[:, :19])],
)
def test_chronos_reads_each_channels_newest_steps(native, settings, future):
    values = awkward(3)
    *outputs, scaling = make_patches.run(values, LENGTHS, future, native=native, **settings)
    assert outputs[0].shape[1] == outputs[2].max()
    for row, found in enumerate(zip(*outputs, strict=True)):
        patches, observed, length, separator, group, queries = found
        item, channel = divmod(row, 3)
        ahead = future[item, :, channel] if future is not None and len(future) else None
        tokens, seen, past, terms = plain_patches(
            values[item, : LENGTHS[item], channel], ahead, **settings
        )
        assert (length, separator, group) == (len(tokens), past, item)
        assert queries.tolist() == list(range(past + 1, length))
        close(patches[:length], tokens)
        assert observed[:length].tolist() == seen.tolist()
        assert not patches[length:].any() and not observed[length:].any()
        close(scaling[item, channel], terms, rtol=1e-11, atol=0)


@both
def test_a_flat_history_is_flat_whatever_its_digits(native):
    values, lengths = np.full((1, 30, 1), 0.1), np.array([30], np.int32)
    patches, *_, scaling = make_patches.run(values, lengths, None, native=native, **BOLT)
    assert scaling.tolist() == [[[0.1, 1e-5]]] and not patches[..., :8].any()


@both
@pytest.mark.parametrize("arcsinh", [0, 1])
@pytest.mark.parametrize("steps", [None, 0, 7])
def test_quantiles_return_to_the_users_units(native, arcsinh, steps):
    rng = np.random.default_rng(0)
    x, scaling = rng.normal(size=(6, 3, 5 * 4)).astype(np.float32), rng.random((2, 3, 2))
    future = None if steps is None else np.zeros((2, steps, 3) if steps else (0, 0, 0))
    settings = {"levels": 5, "horizon": 10, "arcsinh": arcsinh}
    quantiles, paths = unscale_quantiles.run(x, scaling, future, native=native, **settings)
    y = x.astype(float).reshape(2, 3, 3, 5, 4).transpose(0, 3, 2, 4, 1).reshape(2, 5, 12, 3)
    y = (np.sinh(y) if arcsinh else y) * scaling[:, None, None, :, 1] + scaling[:, None, None, :, 0]
    close(paths, y[:, :, : steps or 10], rtol=1e-13, atol=1e-13)
    assert np.array_equal(quantiles, np.sort(paths, 1))


@pytest.mark.parametrize(
    "run",
    [
        lambda *inputs: scale_series.run(*inputs, None, statistics_for(3)),
        lambda *inputs: make_patches.run(*inputs, None, **BOLT)[:2],
        lambda *inputs: make_patches.run(*inputs, None, **SECOND)[::6],
    ],
)
def test_an_items_bits_depend_on_neither_batch_nor_padding(run):
    values = awkward(3)
    together = run(values, LENGTHS)
    for item, length in enumerate(LENGTHS):
        alone = run(values[item : item + 1, :length], LENGTHS[item : item + 1])
        for own, shared in zip(alone, together, strict=True):
            rows = shared[item * len(own) : (item + 1) * len(own)]
            assert own.tobytes() == rows[:, : own.shape[1]].tobytes()


def test_inputs_that_do_not_fit_are_refused():
    values, statistics = awkward(3), statistics_for(3)
    with pytest.raises(Exception, match=r"lengths\[0\] is 41"):
        scale_series.run(values, LENGTHS + 1, None, statistics)
    with pytest.raises(Exception, match="reference has shape"):
        scale_series.run(values, LENGTHS, values[:, :5], statistics)
    with pytest.raises(Exception, match="future has shape"):
        make_patches.run(values, LENGTHS, values[:2], **SECOND)
    with pytest.raises(Exception, match="does not cover the horizon"):
        x = np.zeros((1, 1, 8), np.float32)
        unscale_quantiles.run(x, np.ones((1, 1, 2)), None, levels=2, horizon=5, arcsinh=0)
