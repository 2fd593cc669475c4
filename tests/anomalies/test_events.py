"""Each kind of fault makes one event that says what it is."""

import numpy as np
import pandas as pd
import pytest

import seqserve
from load_tests.anomalies import seasonal_noise

seeds = pytest.mark.parametrize("seed", range(3))


@pytest.fixture(scope="module")
def find(chronos_bundle):
    model = seqserve.load(chronos_bundle)

    def find(values, step=None, **options):
        item = {"values": values}
        if step:
            item["timestamps"] = pd.date_range("2024-01-01", periods=len(values), freq=step)
        return model.anomalies([item], **options)["anomalies"][0]

    return find


def outline(found, since=0):
    events = (each for each in found["events"] if each["end"] > since)
    return [(each["kind"], each["start"], each["end"], each["open"]) for each in events]


def traffic(seed, steps=5000):
    """Requests a minute, with a daily cycle."""
    usual = 1000 + 300 * np.sin(2 * np.pi * np.arange(steps) / 1440)
    return np.random.default_rng(seed).poisson(usual).astype(float)


@seeds
def test_a_stuck_sensor_is_one_event_from_its_first_equal_reading(find, seed):
    values = np.random.default_rng(seed).normal(20, 1, 400).round(2)
    values[200:260] = values[199]
    assert outline(find(values, "h")) == [("flat", 199, 260, False)]
    assert outline(find(values[:230], "h")) == [("flat", 199, 230, True)]


@seeds
def test_a_counter_is_judged_by_its_gains(find, seed):
    gains = np.random.default_rng(seed).poisson(50, 600)
    gains[200:240] = 0
    gains[500] = 200
    values = gains.cumsum()
    values[400:] -= values[399]  # its process starts again
    found = find(values, "min")
    assert outline(found) == [("flat", 200, 240, False), ("spike", 500, 501, False)]
    assert found["events"][1]["size"] == pytest.approx(150, abs=10)


@pytest.mark.parametrize(("unit", "period"), [(0.5, 290), (0.5, 700), (1, 144), (0.1, 2000)])
def test_a_step_of_one_unit_is_no_anomaly_but_a_jump_is(find, unit, period):
    values = ((21 + 1.1 * np.sin(2 * np.pi * np.arange(900) / period)) / unit).round() * unit
    assert not any(find(values, "10min")["flags"])
    values[800] += 6 * unit
    assert outline(find(values, "10min")) == [("spike", 800, 801, False)]


@seeds
@pytest.mark.parametrize(("share", "kind"), [(0, "flat"), (0.2, "shift"), (3, "shift")])
def test_an_outage_is_flagged_until_it_ends(find, seed, share, kind):
    values = traffic(seed, 6400)
    values[4400:4640] *= share
    found = find(values, "min")
    assert all(found["flags"][4400:4640])
    assert outline(found, since=4000) == [(kind, 4400, 4640, False)]  # nor does it echo next day
    assert found["events"][-1]["expected"] == pytest.approx(1200, rel=0.2)
    assert outline(find(values[:4600], "min", last=1)) == [(kind, 4400, 4600, True)]


def test_an_outage_that_a_rate_smooths_and_a_second_one_stay_open(find):
    values = traffic(0)
    values[3000:3100] *= 0.1
    values[4400:4640] *= 0.1
    smoothed = np.convolve(values, np.ones(5) / 5)[4:-4]
    found = find(smoothed, "min")
    assert all(found["flags"][3000:3095]) and all(found["flags"][4400:4635])
    assert len(outline(found, since=2900)) == 2


@seeds
@pytest.mark.parametrize("size", [-7, 15, 1000])
@pytest.mark.parametrize("step", [None, "h"])
def test_a_lasting_level_closes_as_one_event(find, seed, size, step):
    values = seasonal_noise(3, 1200, 12)[seed] + size * (np.arange(1200) >= 400)
    found = find(values, step)
    ((kind, start, end, still_open),) = outline(found, since=390)
    assert (kind, still_open) == ("shift", False)
    assert 400 <= start <= 410 and end < 700
    assert np.abs(values - np.array(found["expected"], float))[800:].mean() < 1.1


def test_a_change_of_shape_within_the_usual_range_is_found(find):
    rng = np.random.default_rng(0)
    speeds = np.repeat(rng.uniform(0.8, 1.2, 80), 50)
    phase = (2 * np.pi / 50 * speeds).cumsum()
    values = np.sin(phase)
    values[3000:3100] = np.sin(phase[3000] + 2 * (phase[3000:3100] - phase[3000]))
    values[3100:] = np.sin(phase[3100:] + phase[3100] - phase[3000])
    ((kind, start, _, _),) = outline(find(values + rng.normal(0, 0.1, 4000)))
    assert kind == "shape" and 3000 <= start < 3060


def test_a_gap_is_an_event_whether_it_is_empty_or_has_no_rows(find, chronos_bundle):
    values = seasonal_noise(1, 400, 24)[0]
    values[[50, *range(200, 230), *range(390, 400)]] = np.nan
    found = find(values, "h")
    assert outline(found) == [("missing", 200, 230, False), ("missing", 390, 400, True)]
    assert found["scores"][200:230] == [None] * 30

    table = pd.DataFrame({"time": found["timestamps"], "load": values}).dropna()
    model = seqserve.load(chronos_bundle)
    (event,) = model.anomalies(table)["anomalies"][0]["events"]
    assert event == found["events"][0] | {"start": 199, "end": 199}
    with pytest.warns(UserWarning, match="have no row"):
        rows = model.predict(table, route="anomalies")
    assert rows.query("kind != 'none'")["kind"].to_dict() == {199: "missing"}


def test_nights_without_values_or_at_zero_become_usual(find):
    values, night = seasonal_noise(1, 24 * 30, 24)[0], np.arange(24 * 30) % 24 < 9
    for idle in (np.nan, 0):
        assert not outline(find(np.where(night, idle, values), "h"), since=24 * 4)


@pytest.mark.parametrize(
    ("direction", "starts"), [("both", [200, 300, 400]), ("up", [200]), ("down", [300, 400])]
)
def test_direction_leaves_out_the_other_side(find, direction, starts):
    values = seasonal_noise(1, 600, 24)[0]
    values[200] += 15
    values[300] -= 15
    values[400:420] = 0
    assert [each["start"] for each in find(values, direction=direction)["events"]] == starts


@seeds
@pytest.mark.parametrize("reference", [None, 500])
def test_a_sensor_that_leaves_the_others_is_named(find, seed, reference):
    rng = np.random.default_rng(seed)
    load = rng.normal(size=1200)
    values = {name: load + rng.normal(0, 0.15, 1200) for name in ("flow", "power", "heat")}
    values["power"][900:1000] = rng.normal(size=100)  # as usual, when seen alone
    assert not find(values["power"])["events"]
    found = find(values, reference=reference)
    assert np.mean(found["flags"][900:1000]) > 0.8
    assert [(e["channel"], e["start"] // 10) for e in found["events"]] == [("power", 90)]


def test_sensors_that_only_wander_alike_are_left_alone(find):
    walks = np.random.default_rng(0).normal(size=(10, 1500, 4)).cumsum(1)
    assert np.mean([find(each)["flags"] for each in walks]) < 0.003


def test_a_slow_drift_counts_only_against_a_reference(find):
    values = np.random.default_rng(0).normal(size=(1500, 4))
    values[600:, 2] += np.linspace(0, 6, 900)
    assert sum(find(values)["flags"]) <= 2
    found = find(values, reference=400)
    assert found["scores"][:400] == [None] * 400
    assert not any(found["flags"][:600]) and all(found["flags"][1200:])
    assert found["events"][-1]["open"]
    assert {event["channel"] for event in found["events"]} == {2}
    assert "reference" in find(values, reference=1500)["warnings"][0]


def test_a_nightly_job_stops_paging_but_a_larger_spike_does_not(find):
    rng = np.random.default_rng(0)
    values = rng.normal(10, 0.1, 3000)
    values[np.arange(100, 3000, 288) + rng.integers(8, size=11)] += 5
    values[2900] += 25
    assert outline(find(values, "5min"), since=1100) == [("spike", 2900, 2901, False)]
