"""`Model.anomalies`: what is flagged, and the events that it makes."""

import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from load_tests.anomalies import seasonal_noise
from seqserve import InputError
from tests import tiny
from tests.released.test_bundles import list_instruction_sets

PER_STEP = ("scores", "flags", "expected", "low", "high")


@pytest.fixture(scope="module")
def zero_shot(chronos_bundle):
    return seqserve.load(chronos_bundle)


@pytest.fixture(scope="module", params=["forecaster", "chronos"])
def model(request):
    return seqserve.load(request.getfixturevalue(f"{request.param}_bundle"))


def one(model, item, **options):
    return model.anomalies([item], **options)["anomalies"][0]


def spans(found):
    return [(event["start"], event["end"]) for event in found["events"]]


def newly_flagged(model, changed, clean):
    """The steps flagged in `changed` that were not already doubtful in the clean noise."""
    flags, doubtful = one(model, changed)["flags"], one(model, clean, level=0.99)["flags"]
    return np.flatnonzero(np.greater(flags, doubtful)).tolist()


def untidy(steps, seed):
    """A season, with spikes, a shift and missing values."""
    rng, values = np.random.default_rng(seed), seasonal_noise(1, steps, 12)[0]
    values[rng.integers(steps, size=3)] += 30
    values[rng.integers(steps) :] -= 20
    values[rng.integers(steps, size=steps // 20)] = np.nan
    return values


def test_a_step_depends_on_neither_later_steps_nor_the_batch_nor_last(model):
    series = [untidy(steps, steps) for steps in (7, 12, 13, 90, 333)]
    together = model.anomalies(series)["anomalies"]
    for values, whole in zip(series, together, strict=True):
        for kept in (len(values) // 2, len(values) - 1, len(values)):
            alone = one(model, values[:kept])
            assert all(alone[name] == whole[name][:kept] for name in PER_STEP)
    for last in (1, 50, 10**30):
        for newest, whole in zip(
            model.anomalies(series, last=last)["anomalies"], together, strict=True
        ):
            assert newest["first"] == max(len(whole["scores"]) - last, 0)
            assert all(newest[name] == whole[name][newest["first"] :] for name in PER_STEP)


def test_a_series_times_are_spelled_as_when_it_is_alone(model):
    items = [
        {"values": [1, 2, 3], "timestamps": [f"2024-01-0{day}{clock}" for day in (1, 2, 3)]}
        for clock in ("", "T08:00:00", "T08:00:00.500000")
    ]
    found = model.anomalies(items)["anomalies"]
    assert [each["timestamps"] for each in found] == [item["timestamps"] for item in items]


@pytest.mark.parametrize("size", [-8, 12, 1e6])
def test_spikes_are_flagged_and_leave_the_next_steps_alone(model, size):
    clean = seasonal_noise(1, 400, 12)[0]
    spiked = clean.copy()
    spiked[[200, 300, 320]] += size
    usual, found = one(model, clean), one(model, spiked)
    assert newly_flagged(model, spiked, clean) == [200, 300, 320]
    assert np.abs(np.subtract(found["expected"][10:], usual["expected"][10:])).max() < 1.5


@pytest.mark.parametrize("isa", list_instruction_sets())
def test_every_instruction_set_gives_the_same_bits(zero_shot, monkeypatch, isa):
    series = [untidy(900, 1)]
    usual = zero_shot.anomalies(series, state=True)
    monkeypatch.setenv("SEQSERVE_ISA", isa)
    assert zero_shot.anomalies(series, state=True) == usual


def test_no_network_runs_without_covariates(zero_shot, monkeypatch):
    monkeypatch.setattr(zero_shot, "run_graph", None)
    assert one(zero_shot, untidy(300, 0))["events"]


def test_a_usual_value_at_the_wrong_time_is_flagged(zero_shot):
    values = seasonal_noise(1, 480, 24, amplitude=10)[0]
    trough = 400 + values[400:424].argmin()
    values[trough] = 55
    assert (trough, trough + 1) in spans(one(zero_shot, values))


@pytest.mark.parametrize("channels", [1, 3])
def test_level_says_how_much_of_clean_noise_is_flagged(zero_shot, channels):
    series = seasonal_noise(25 * channels, 1000, 24).reshape(25, channels, 1000).swapaxes(1, 2)
    found = zero_shot.anomalies(series, level=0.99)["anomalies"]
    scores = np.array([each["scores"][10:] for each in found])
    for level in (0.9, 0.99, 0.999):
        assert 0.5 < (scores > level).mean() / (1 - level) < 2
    assert (scores > 0.9999).mean() < 2e-4
    low, high = (np.array([each[edge][10:] for each in found]) for edge in ("low", "high"))
    outside = ((series[:, 10:] < low) | (series[:, 10:] > high)).any(2)
    assert (outside != (scores > 0.99)).mean() < 0.003


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, shape: rng.standard_t(3, shape),
        lambda rng, shape: rng.poisson(0.5, shape),
        lambda rng, shape: rng.poisson(20, shape),
        lambda rng, shape: rng.normal(20, 1, shape).round(),
    ],
    ids=["heavy", "rare counts", "counts", "rounded"],
)
def test_level_keeps_its_meaning_on_other_noise(zero_shot, draw):
    found = zero_shot.anomalies(draw(np.random.default_rng(0), (8, 4000)))["anomalies"]
    scores = np.array([each["scores"][10:] for each in found])
    for level, least in {0.95: 0.5, 0.99: 0.5, 0.999: 0.2}.items():  # a whole unit is a wide step
        assert least < (scores > level).mean() / (1 - level) < 2.5


def test_larger_spikes_score_higher_however_large(zero_shot):
    clean = seasonal_noise(1, 300, 24)[0]
    spiked = [clean + 10.0**power * (np.arange(300) == 299) for power in (1, 2, 3, 6, 12, 50, 99)]
    scores = [each["scores"][-1] for each in zero_shot.anomalies(spiked)["anomalies"]]
    assert (np.diff([*scores, 1]) > 0).all()


def test_spikes_that_keep_coming_become_usual(zero_shot):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(2000) < 0.05, rng.integers(1, 4, 2000), 0)
    assert sum(one(zero_shot, values)["flags"][1000:]) < 0.2 * np.count_nonzero(values[1000:])


def test_a_known_promotion_is_no_anomaly_but_a_missing_one_is(tmp_path):
    rng = np.random.default_rng(0)
    promo = (rng.random(900) < 0.2).astype(int)
    table = pd.DataFrame({"y": 100 + 40 * promo + rng.normal(size=900), "promo": promo})
    flags = ["--horizon", 32, "--target", "y", "--future", "promo", "--epochs", 1]
    model = seqserve.load(tiny.train("forecaster", table, tmp_path / "promo", *flags))
    failed = np.flatnonzero(promo)[-3]
    table.loc[failed, "y"] -= 40
    found = one(model, {"values": table.to_dict("list")}, last=300)
    assert (failed, failed + 1) in spans(found)
    assert len(found["events"]) <= 3


def test_several_channels_give_one_score_and_its_cause(zero_shot):
    values = dict(zip(("flow", "heat"), seasonal_noise(2, 200, 12) * [[1000], [1]], strict=True))
    values["heat"][150] += 15
    times = pd.date_range("2024-03-01", periods=200, freq="h").strftime("%Y-%m-%dT%H:%M:%S")
    found = one(zero_shot, {"id": "pump", "values": values, "timestamps": list(times)}, last=60)
    assert found["events"] == [
        {"start": 150, "end": 151, "score": max(found["scores"]), "channel": "heat"}
        | {"start_time": times[150], "end_time": times[150], "kind": "spike", "open": False}
        | {"value": values["heat"][150], "expected": (usual := found["expected"]["heat"][10])}
        | {"size": values["heat"][150] - usual}
    ]
    assert list(found["expected"]) == ["flow", "heat"]
    assert found["timestamps"] == list(times[140:])
    assert one(zero_shot, np.column_stack(list(values.values())))["events"][-1]["channel"] == 1


def test_scores_line_up_with_the_rows_given(zero_shot):
    days = pd.date_range("2024-01-01", periods=120).delete([30, 31, 117])
    values = seasonal_noise(1, 117, 1e9)[0]
    values[100] += 20
    item = {"values": values, "timestamps": list(days.strftime("%Y-%m-%d"))}
    whole, newest = one(zero_shot, item), one(zero_shot, item, last=20)
    assert whole["timestamps"] == item["timestamps"]
    assert newest["scores"] == whole["scores"][-20:]
    assert spans(newest) == [(100, 101)]

    item["timestamps"][50] = item["timestamps"][49]
    repeated = one(zero_shot, item)
    assert (100, 101) in spans(repeated)
    assert "1 row(s) repeat a time" in repeated["warnings"][0]
    with pytest.raises(InputError, match="appears more than once"):
        one(zero_shot, item | {"timestamps": ["2024-01-01"] * 117})


@pytest.mark.parametrize(
    ("values", "events"),
    [
        ([0] * 50, 0),
        ([7] * 40 + [8], 1),
        ([1e100, -1e100] * 30, 0),
        ([1e-300] * 30 + [1e100] * 30, 1),
    ],
)
def test_odd_series_get_finite_answers(model, values, events):
    found = one(model, values)
    json.dumps(found, allow_nan=False)
    assert found["scores"][:10] == [None] * 10
    assert all(0 <= score <= 1 for score in found["scores"][10:])
    assert len(found["events"]) == events


def test_bad_input_is_named(zero_shot, series_bundle):
    assert "too little history" in one(zero_shot, [1, 2, 3])["warnings"][0]
    skipped = zero_shot.anomalies([[None], [1] * 20, [1e101]], on_error="skip")["anomalies"]
    assert ["error" in each for each in skipped] == [True, False, True]
    for options in ({"level": 99}, {"last": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            one(zero_shot, [1, 2], **options)
    with pytest.raises(InputError, match="is a classifier"):
        one(seqserve.load(series_bundle), [1, 2])
