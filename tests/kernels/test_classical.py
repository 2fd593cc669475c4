"""The classical operators: kernel = body, the same bits in any batch, and sensible answers."""

from functools import partial

import numpy as np
import pytest

from seqserve.model_export.graph.blend import apply_blend, tabulate_levels
from seqserve.model_export.graph.classical import choose_season, floor_at_zero, forecast_classically
from seqserve.model_export.graph.forecaster import choose_item_seasons
from tests.kernels.running import choose_kernels

LEVELS = tuple(level / 10 for level in range(1, 10))
HORIZON = 20


def padded(*series):
    values = np.full((len(series), max(map(len, series)), 1), -1e300)
    for row, each in zip(values, series, strict=True):
        row[: len(each), 0] = each
    return values, np.array([len(each) for each in series], np.int32)


def assorted(seed, channels):
    """Cycles, walks, counts and constants of any length, with gaps and rubbish as padding."""
    rng = np.random.default_rng(seed)
    lengths = np.array([0, 1, 2, 3, 5, 9, 18, 24, 37, 60, 100, 150] * 2, np.int32)
    values = np.full((len(lengths), 150, channels), -7.0)
    for item, channel in np.ndindex(len(lengths), channels):
        cycle = np.resize(rng.normal(size=rng.choice([2, 4, 7, 12, 17])), 150)
        walk = rng.normal(0.05, 0.2, 150).cumsum()
        kinds = [
            cycle + walk,
            np.exp((cycle + walk) / 3),
            rng.poisson(0.4, 150),
            walk,
            walk * 0 + 3,
        ]
        x = kinds[rng.integers(len(kinds))] * 10.0 ** rng.integers(-6, 7)
        x[rng.random(150) < rng.choice([0, 0, 0.2])] = np.nan
        values[item, : lengths[item], channel] = x[: lengths[item]]
    return values, lengths, rng.choice([0, 1, 7, 12], len(lengths)).astype(np.int32)


def stand_in(values, lengths):
    """A network's quantiles: the last value, in a band that grows."""
    last = np.nan_to_num(values[np.arange(len(values)), (lengths - 1).clip(0)])[:, None, None]
    width = np.abs(last - np.nan_to_num(values[:, :1, None])) / 5
    return (
        last
        + width * np.outer(tabulate_levels(LEVELS)[1], np.arange(1, HORIZON + 1) ** 0.5)[..., None]
    )


def blend(values, lengths, calendar=(0,), alone=False, native=True, network=None):
    """The quantiles, and the mean as a tenth line."""
    inputs = {
        "values": values,
        "lengths": lengths,
        "calendar_season": np.array(calendar, np.int32),
        "alone": np.array([alone]),
    }
    network = stand_in(values, lengths) if network is None else network
    with choose_kernels(native):
        quantiles, mean = apply_blend(inputs, network, LEVELS)
    return np.hstack([quantiles, mean[:, None]])


def classical(series, season):
    seasons = np.array([[season]], np.int32)
    options = {"window": 256, "horizon": HORIZON, "backtest": 48}
    return [x[0, :, :, 0] for x in forecast_classically.run(*padded(series), seasons, **options)]


def season_of(series, calendar=0):
    return choose_season.run(*padded(series), np.array([calendar], np.int32), window=1024)[0].item()


def assert_close(actual, expected):
    size = np.abs(expected).max((1, 2), keepdims=True) + 1e-9
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual / size, expected / size, atol=1e-6)


@pytest.mark.parametrize(("seed", "channels", "window"), [(0, 1, 1024), (1, 3, 64), (2, 2, 128)])
def test_kernels_equal_their_bodies(seed, channels, window):
    values, lengths, calendar = assorted(seed, channels)
    choose = partial(choose_season.run, values, lengths, calendar, window=window)
    (seasons,) = choose()
    np.testing.assert_array_equal(seasons, choose(native=False)[0])
    assert len(np.unique(seasons)) > 2
    options = {"window": window, "horizon": HORIZON, "backtest": 16}
    forecast = partial(forecast_classically.run, values, lengths, seasons, **options)
    (points, errors), (body_points, body_errors) = forecast(), forecast(native=False)
    assert_close(np.hstack([points, errors]), np.hstack([body_points, body_errors]))
    assert_close(blend(values, lengths, calendar), blend(values, lengths, calendar, native=False))


@pytest.mark.parametrize("native", [True, False])
def test_the_backtest_can_be_skipped(native):
    operands = *padded([3, 1, 4, 1, 5]), np.ones((1, 1), np.int32)
    forecast = partial(forecast_classically.run, *operands, window=8, horizon=3)
    points, errors = forecast(backtest=0, native=native)
    np.testing.assert_allclose(points, forecast(backtest=4)[0])
    assert not errors.any()


def test_an_item_has_the_same_bits_alone():
    values, lengths, calendar = assorted(3, 2)
    network = stand_in(values, lengths)
    together = blend(values, lengths, calendar, network=network)
    assert (np.diff(together[:, :9], axis=1) >= 0).all()
    for item, length in enumerate(lengths):
        one = slice(item, item + 1)
        alone = blend(
            values[one, : max(length, 1)], lengths[one], calendar[one], network=network[one]
        )
        np.testing.assert_array_equal(alone, together[one])


def test_an_overflowing_item_leaves_nothing_behind_for_the_next():
    values, lengths, calendar = assorted(4, 1)
    network = stand_in(values, lengths)
    wanted = blend(values, lengths, calendar, network=network)
    values, lengths = values.repeat(2, 0), lengths.repeat(2)
    values[::2], lengths[::2] = np.resize([[1e308], [-1e308], [1e-300]], values[0].shape), 150
    found = blend(values, lengths, calendar.repeat(2), network=network.repeat(2, 0))
    np.testing.assert_array_equal(found[1::2], wanted)


@pytest.mark.parametrize(("season", "horizon"), [(2, 1), (3, 6), (5, 7), (52, 61)])
def test_seasons_and_horizons_need_not_fill_the_lanes(season, horizon):
    values, lengths, _ = assorted(season, 1)
    operands = values, lengths, np.array([[season]], np.int32)
    forecast = partial(
        forecast_classically.run, *operands, window=149, horizon=horizon, backtest=48
    )
    assert_close(np.hstack(forecast()), np.hstack(forecast(native=False)))


def item_seasons(values, lengths, calendar=(0,), given=(0,), native=True):
    (found,) = choose_season.run(values, lengths, np.zeros(1, np.int32), window=120)
    hints = np.array(given, np.int32), np.array(calendar, np.int32)
    (seasons,) = choose_item_seasons.run(values, lengths, found, *hints, context=120, native=native)
    return seasons.tolist()


@pytest.mark.parametrize("channels", [1, 3])
def test_an_items_season_equals_its_bodys(channels):
    values, lengths, calendar = map(
        np.concatenate, zip(*(assorted(n, channels) for n in range(5)), strict=True)
    )
    operands = values, lengths, calendar, np.resize([0, 0, 0, 0, 9], len(lengths))
    assert len(set(item_seasons(*operands))) > 4
    assert item_seasons(*operands) == item_seasons(*operands, native=False)


@pytest.mark.parametrize("native", [True, False])
def test_an_item_takes_the_commonest_cycle_or_an_exact_repeat(native):
    rng = np.random.default_rng(0)
    cycles = [np.resize(rng.normal(size=period), 100) for period in (1, 1, 1, 5, 17, 17)]
    values = np.column_stack(cycles)[None] + rng.normal(0, 0.01, (100, 6))
    assert item_seasons(values, np.int32([100]), native=native) == [17]
    short = padded([1, 2, 3] * 2, [1, 5, 1, np.nan, 1, 5], list(range(12)) * 2, [4] * 9, [1, 2, 1])
    assert item_seasons(*short, native=native) == [3, 2, 12, 1, 1]


@pytest.mark.parametrize("native", [True, False])
def test_a_short_series_with_no_cycle_keeps_the_season_of_its_calendar(native):
    lines = padded(*map(np.arange, [12, 13, 59, 60]))
    assert item_seasons(*lines, calendar=[12], native=native) == [1, 12, 12, 1]


def test_cycles_of_any_length_are_found_despite_holes():
    rng, periods = np.random.default_rng(0), np.arange(2, 70)
    values = np.stack([np.resize(rng.normal(size=period), 280) for period in periods])
    values[::2][rng.random(values[::2].shape) < 0.1] = np.nan
    found = [season_of(each) for each in values]
    assert found[1:] == periods[1:].tolist()
    assert found[0] in (2, 4)  # a multiple forecasts the same


def test_a_negative_season_is_refused():
    with pytest.raises(Exception, match=r"calendar_season\[0\] is -1"):
        item_seasons(*padded([0] * 5), calendar=[-1])


def test_the_calendar_wins_unless_the_values_clearly_show_another_season():
    rng = np.random.default_rng(0)
    assert {season_of(rng.normal(size=120), 52) for _ in range(20)} == {52}
    cycle = np.resize(rng.normal(size=17), 200) + rng.normal(0, 0.3, 200)
    assert season_of(cycle, 12) == season_of(cycle) == 17
    assert season_of(np.sin(np.arange(500) * np.pi / 12)) == 24
    assert season_of(np.arange(100.0)) == season_of([1, 2, 3], 12) == 1


def test_a_trend_with_a_season_is_continued():
    steps = np.arange(96 + HORIZON)
    series = (100 + 2 * steps) * (1 + np.sin(steps * np.pi / 6) / 5)
    (theta, damped, naive), errors = classical(series[:96], 12)
    np.testing.assert_allclose([theta, damped], [series[96:]] * 2, rtol=0.03)
    np.testing.assert_allclose(naive, np.resize(series[84:96], HORIZON))
    assert errors[:2].max() < errors[2].min()


def test_errors_follow_a_change_in_behaviour():
    noise = np.random.default_rng(0).normal(size=200)
    rough = np.arange(200) >= 170
    lately, long_ago = (classical(noise * np.where(r, 5, 1), 1)[1] for r in (rough, rough[::-1]))
    assert (lately > 2.5 * long_ago).all()


def test_constants_stay_and_a_large_offset_changes_nothing():
    for constant in (0, 5, 5000):
        np.testing.assert_allclose(blend(*padded([constant] * 96)), constant, atol=1e-6)
    sine = 10 * np.sin(np.arange(96) * np.pi / 12)
    np.testing.assert_allclose(blend(*padded(sine + 1e9)) - 1e9, blend(*padded(sine)), atol=1e-3)


@pytest.mark.parametrize("value", [0, 7, -3])
def test_one_point_gives_a_band(value):
    quantiles = blend(*padded([value]))[0, :, :, 0]
    np.testing.assert_allclose(quantiles[4], value)
    assert (quantiles[8] - quantiles[0] > 0.5).all()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("shape", [(4, 9, 5, 1), (4, 5, 1)])
def test_only_a_series_that_was_negative_goes_below_zero_unasked(native, shape):
    history = padded([2, np.nan], [-1, 2, 1], [2, 1], [-1, 3, 2, 1])
    forecasts = np.random.default_rng(0).normal(size=shape)
    allowed = np.array([False, False, True, False])
    (found,) = floor_at_zero.run(*history, forecasts, allowed, context=3, native=native)
    np.testing.assert_array_equal(found[[1, 2]], forecasts[[1, 2]])
    np.testing.assert_array_equal(found[[0, 3]], forecasts[[0, 3]].clip(0))


@pytest.mark.parametrize("native", [True, False])
def test_the_network_can_answer_alone(native):
    history = padded([1, 5, 2, 8])
    found, network = blend(*history, alone=True, native=native), stand_in(*history)
    np.testing.assert_array_equal(found[:, :9], network)
    np.testing.assert_allclose(found[:, 9], network.mean(1))


def test_rare_sales_count_in_the_mean_though_no_decile_shows_them():
    sales = 6.0 * np.isin(np.arange(60), [3, 22, 45, 53])
    lines = blend(*padded(sales))[0, :, :, 0]
    assert (lines[:8] == 0).all()
    assert 0.3 < lines[9].mean() < 0.7


def test_a_mostly_zero_series_has_a_median_of_zero_and_room_above():
    rng = np.random.default_rng(0)
    quantiles = blend(*padded(4.0 * (rng.random(60) < 0.3)))[0, :, :, 0]
    assert (quantiles[:5] == 0).all()
    assert (quantiles[8] > 3).all()


def test_a_long_night_does_not_hide_the_next_day():
    steps = np.arange(3 * 288 + 282 + HORIZON)
    sun = np.sin(steps * np.pi / 144).clip(0)
    network = (sun[-HORIZON:] + tabulate_levels(LEVELS)[1][:, None] / 10)[None, :, :, None]
    median = blend(*padded(sun[:-HORIZON]), calendar=[288], network=network)[0, 4, :, 0]
    assert median[-1] > sun[-1] / 2


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(Exception, match="calendar_season has 2 entries"):
        blend(*padded([1], [2], [3]), calendar=[1, 2])
