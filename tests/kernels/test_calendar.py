"""Seeded properties of `kernels/calendar`. They need no model, so sanitizers can run them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from seqserve.core.grid import arrange
from seqserve.core.items import Inputs
from seqserve.core.windows import Windows
from seqserve.forecaster.calendar import add_countries, learn_effects
from seqserve.forecaster.spec import ForecasterSpec
from seqserve.io.sequences import parse_with_roles

SPEC = ForecasterSpec((0.1, 0.5, 0.9), context=40_000, horizon=1, reach=1)
PATTERNS = {
    "month end": lambda d: d.is_month_end,
    "pay day": lambda d: d.day == 15,
    "first Monday": lambda d: (d.day <= 7) & (d.day_of_week == 0),
    "23 December": lambda d: (d.month == 12) & (d.day == 23),
    "summer": lambda d: d.month.isin([6, 7, 8]),
}


def make_days(random, steps, freq="D", year=2015):
    start = np.datetime64(f"{year:04}-01-01") + random.integers(1500)
    return pd.date_range(start, periods=steps, freq=freq, unit="s")


def make_windows(series, context=200, country=None):
    """`series` are pairs of days and values, [steps] or [steps, channels]."""
    items = [
        {"values": values.tolist(), "timestamps": days.to_numpy().astype(str).tolist()}
        for days, values in series
    ]
    given = parse_with_roles(items, None, 0)
    inputs = Inputs(given.roster, arrange(*given.groups))
    (panel,) = (add_countries(inputs, [], country) if country else inputs).groups
    return Windows.from_newest(panel, panel.stops, context)


def find_factors(windows, horizon):
    """Gives what becomes of a forecast of 1, and the histories without their effects."""
    ones = np.ones((len(windows), 1, horizon, windows.panel.values.shape[1]))
    if effects := learn_effects(windows, horizon, SPEC):
        return effects.restore(ones)[:, 0], np.split(effects.plain, windows.lengths.cumsum()[:-1])
    rows = zip(windows.starts, windows.origins, strict=True)
    return ones[:, 0], [windows.panel.values[start:stop] for start, stop in rows]


def make_awkward(random, steps, freq, year):
    days = make_days(random, steps, freq, year)
    pattern = list(PATTERNS.values())[random.integers(len(PATTERNS))](days)
    values = random.normal(1, random.choice([0, 0.02, 0.5]), (steps, 2)) * (1 + pattern[:, None])
    values *= random.choice([1e-300, 1e-9, 1, -1, 1e90])
    for odd in random.choice([np.nan, 0, -9999, 1e99, 5e-324], random.integers(3)):
        values[random.random(values.shape) < random.choice([0.002, 0.1, 0.9])] = odd
    start = random.integers(steps)
    values[start * random.integers(2) : start + random.integers(400), 0] = random.choice(
        [np.nan, 0]
    )
    return days, values


# The years cross centuries, and the end of the table of dates.
@pytest.mark.parametrize(
    ("pattern", "year"), list(zip(PATTERNS, [1696, 2097, 1966, 2366, 1965], strict=True))
)
def test_a_planted_pattern_leaves_the_history_and_returns_ahead(pattern, year):
    random = np.random.default_rng(year)
    steps, size = random.integers(1500, 2600), random.uniform(1.5, 4)
    days = make_days(random, steps + 366, year=year)
    factors = np.where(PATTERNS[pattern](days), size, 1)
    values = 50 * random.normal(1, 0.01, steps) * factors[:steps]
    values[random.random(steps) < 0.05] = np.nan
    ahead, (plain,) = find_factors(make_windows([(days[:steps], values)], 366), 366)
    weeks = plain[-364:].reshape(52, 7)
    usual = np.nanmean(weeks, 0)  # the weekly pattern is the model's to forecast
    errors = np.abs(np.resize(usual, 366) * ahead.ravel() / (50 * factors[steps:]) - 1)
    assert np.sort(errors)[-3] < 0.15 and errors[factors[steps:] > 1].mean() < 0.05
    assert np.nanstd(np.log(weeks / usual)) < 0.05


@pytest.mark.parametrize(("before", "now"), [(3, 1), (1, 3)])
@pytest.mark.parametrize("age", [220, 400])
def test_a_custom_that_began_or_ended_is_forecast_as_it_is_now(before, now, age):
    random = np.random.default_rng(age)
    days = make_days(random, 1531)
    factors = np.where(days.is_month_end, np.where(np.arange(1531) < 1500 - age, before, now), 1)
    values = random.normal(100, 3, 1500) * factors[:1500]
    ahead, (plain,) = find_factors(make_windows([(days[:1500], values)], 500), 31)
    np.testing.assert_allclose(plain, 100, rtol=0.4)
    np.testing.assert_allclose(plain[-150:].mean() * ahead.ravel(), 100 * factors[1500:], rtol=0.15)


@pytest.mark.parametrize(("freq", "steps"), [("D", 1000), ("B", 500), ("W", 260)])
def test_noise_and_walks_seldom_get_an_effect(freq, steps):
    random = np.random.default_rng(steps)
    noise = random.standard_t(4, (60, steps))
    noise[::2] = noise[::2].cumsum(1)
    series = [(make_days(random, steps, freq), 500 + each) for each in noise]
    ahead, _ = find_factors(make_windows(series, country="US"), 52)
    assert (ahead != 1).any((1, 2)).sum() <= 3


@pytest.mark.parametrize(
    ("freq", "most"), [("D", 2500), ("B", 900), ("W", 400), ("6h", 3000), ("36h", 600)]
)
@pytest.mark.parametrize(("year", "country"), [(2015, "CZ"), (1897, "US"), (9000, None)])
def test_any_values_give_finite_effects_and_the_same_bits_alone(freq, most, year, country):
    random = np.random.default_rng([most, year])
    series = [make_awkward(random, random.integers(20, most), freq, year) for _ in range(6)]
    windows = make_windows(series, random.integers(1, most), country)
    ahead, plain = find_factors(windows, 40)
    assert np.isfinite(ahead).all() and not np.isinf(np.concatenate(plain)).any()
    for place, (days, values) in enumerate(series):
        alone = make_windows([(days, values[:, 1])], windows.lengths[place], country)
        own_ahead, (own_plain,) = find_factors(alone, 9)
        np.testing.assert_array_equal(own_ahead[0, :, 0], ahead[place, :9, 1])
        np.testing.assert_array_equal(own_plain[:, 0], plain[place][:, 1])


def test_no_later_value_and_no_layout_changes_a_backtests_effects():
    random = np.random.default_rng(0)
    days = make_days(random, 2300)
    values = random.normal(9, 0.3, (2300, 2)) * (1 + days.is_month_end)[:, None]
    panel, origins = make_windows([(days, values)]).panel, np.arange(2200, 2300, 9)
    price = random.normal(size=(2300, 2))[:, 0]
    panel = replace(panel, values=np.asfortranarray(values), future={"price": price})
    ahead, _ = find_factors(Windows.from_origins(panel, 0 * origins, origins, 99), 31)
    assert (ahead.max(1) > 1.9).all()
    for place, origin in enumerate(origins):
        past = make_windows([(days[:origin], values[:origin])], 99)
        past.panel.future = {"price": price[:origin].copy()}
        np.testing.assert_array_equal(find_factors(past, 31)[0][0], ahead[place])


def test_what_a_known_covariate_explains_is_no_effect():
    random = np.random.default_rng(1)
    days = make_days(random, 700)
    promotion = 1.0 * (days.is_month_end | (random.random(700) < 0.05))
    windows = make_windows([(days, random.normal(80, 1, 700) * (1 + promotion))])
    assert learn_effects(windows, 31, SPEC)
    windows.panel.future = {"promotion": promotion}
    assert not learn_effects(windows, 31, SPEC)
