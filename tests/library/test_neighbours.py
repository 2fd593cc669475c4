"""Whole replies, times and warnings included, for untidy items alone and among others."""

import numpy as np
import pandas as pd
import pytest

import seqserve

FREQUENCIES = ("D", "MS", "ME", "h", "7D", "B", "QS", "500ms", "SMS")


def untidy_times(rng, steps):
    start = pd.Timestamp("2021-03-01") + pd.Timedelta(days=int(rng.integers(40)))
    start += pd.Timedelta(rng.choice(["0h", "0h", "8h", "1500ms"]))
    times = pd.date_range(start, periods=steps + 3, freq=rng.choice(FREQUENCIES))
    holes = rng.random() < 0.25
    times = times[np.sort(rng.choice(steps + 3, steps, replace=False))] if holes else times[:steps]
    kind = rng.integers(6)
    if kind == 0:
        return times.as_unit("ms").asi8.tolist()
    if kind == 1:
        times = times.tz_localize("UTC").tz_convert("Europe/Berlin")
    return [each.isoformat() for each in (times[::-1] if kind == 2 else times)]


def untidy_item(rng):
    steps = int(rng.choice([1, 2, 5, 13, 30, 70]))
    values = rng.normal(size=steps) * rng.choice([0, 1, 1e4]) + rng.choice([0, 5, 1e6])
    item = {"values": [None if rng.random() < 0.05 else each for each in values.tolist()]}
    return item | ({"timestamps": untidy_times(rng, steps)} if rng.random() < 0.85 else {})


@pytest.mark.parametrize(
    ("bundle", "route", "options"),
    [
        ("forecaster_bundle", "forecast", {"horizon": 20, "total": True}),
        ("chronos_bundle", "forecast", {"horizon": 3, "mean": True}),
        ("forecaster_bundle", "anomalies", {}),
        ("series_bundle", "classify", {"window": 16}),
    ],
)
def test_an_items_whole_answer_does_not_depend_on_its_neighbours(request, bundle, route, options):
    model, rng = seqserve.load(request.getfixturevalue(bundle)), np.random.default_rng(0)
    items = [untidy_item(rng) for _ in range(80)]

    def answers(some):
        *_, found = model.ask(route, some, on_error="skip", **options).values()
        return [None if "error" in each else each for each in found]

    together = answers(items)
    assert together.count(None) < 10
    assert together == [answers([item])[0] for item in items]
