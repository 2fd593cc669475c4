"""The `zero-shot` starter, around a tiny Chronos-2 that reads 96 steps and forecasts 8."""

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests import tiny
from tests.released.store import make_zero_shot
from tests.servers import serve

LEVELS = [0.05, 0.1, 0.5, 0.9, 0.95]


@pytest.fixture(scope="module")
def bundle(chronos_checkpoints, tiny_folder):
    source = chronos_checkpoints["2"]
    return tiny.once(tiny_folder / "zero-shot", lambda out: make_zero_shot(source, out))


@pytest.fixture(scope="module")
def model(bundle):
    return seqserve.load(bundle, precision="int8")


@pytest.fixture
def runs(model, monkeypatch):
    """Each run of the graph, as the network that it took and the shape of its values."""
    seen, run = [], model.run_graph

    def record(inputs):
        seen.append(("small" if inputs["small"][0] else "large", *inputs["values"].shape))
        return run(inputs)

    monkeypatch.setattr(model, "run_graph", record)
    return seen


def wave(steps):
    return (20 + 5 * np.sin(np.arange(steps) * np.pi / 3)).round(3).tolist()


def priced(past, coming):
    return {"values": {"y": wave(len(past)), "price": past}, "future": {"price": coming}}


def dated(steps, frequency):
    times = pd.date_range("2024-01-01", periods=steps, freq=frequency)
    return {"values": wave(steps), "timestamps": times.to_numpy()}


def forecast(model, *items, horizon=6, **options):
    reply = model.forecast(list(items), horizon=horizon, quantiles=LEVELS, mean=True, **options)
    return reply["forecasts"]


@pytest.mark.parametrize(
    ("item", "horizon", "expected"),
    [
        (wave(48), 6, [("small", 1, 48, 1)]),
        (wave(49), 6, [("large", 1, 49, 1)]),
        (dated(48, "MS"), 6, [("small", 1, 48, 1)]),
        (dated(17, "W"), 6, [("large", 1, 17, 1)]),
        (wave(500), 6, [("large", 1, 96, 1)]),
        (priced([1.0, 2] * 10, [1] * 6), 6, [("large", 1, 20, 2)]),
        (priced([1.0] * 20, [1] * 6), 6, [("small", 1, 20, 1)]),
        (dated(500, "D"), 6, [("large", 1, 48, 1)]),
        (dated(500, "12h"), 6, [("large", 1, 96, 1)]),
        (dated(500, "D") | {"values": wave(450) + [None] * 50}, 6, [("large", 1, 96, 1)]),
        (dated(500, "D"), 50, [("large", 1, 500, 1), ("large", 1, 48, 1)]),
        (wave(20), 5000, [("large", 1, 20, 1), ("large", 1, 1, 1)]),
    ],
)
def test_a_series_takes_only_the_runs_that_it_needs(model, runs, item, horizon, expected):
    (answer,) = forecast(model, item, horizon=horizon)
    assert runs == expected
    paths = answer["quantiles"].values()
    lines = np.array([each["y"] if isinstance(each, dict) else each for each in paths])
    assert lines.shape == (len(LEVELS), horizon)
    assert (np.diff(lines, axis=0) >= 0).all()
    assert "warnings" not in answer or None in item["values"]


@pytest.mark.parametrize("horizon", [6, 40])
def test_an_answer_does_not_depend_on_which_networks_its_batch_takes(model, horizon):
    items = [wave(1), wave(30), wave(60), wave(300), [None] * 20 + wave(9)]
    items += [priced(past, [2] * horizon) for past in ([1.0, 2] * 10, [1.0] * 30, [3.0, 1] * 90)]
    items += [dated(steps, "h") for steps in (30, 90, 400)]
    items += [dated(steps, step) for steps in (20, 60, 800) for step in ("12h", "D")]
    alone = [forecast(model, item, horizon=horizon)[0] for item in items]
    assert forecast(model, *items, horizon=horizon) == alone


@pytest.mark.filterwarnings("ignore:For ")
@pytest.mark.parametrize("fill", [None, 0])
def test_a_fixed_text_is_no_covariate_in_a_series_with_holes(model, fill):
    days = pd.date_range("2024-01-01", periods=22).delete([5, 9])
    north = pd.DataFrame({"unique_id": "a", "ds": days, "y": wave(20), "region": "north"})
    both = pd.concat([north, north.assign(unique_id="b", region="south")])
    alone, beside = (model.predict(each, horizon=3, fill=fill) for each in (north, both))
    assert beside.point[:3].tolist() == alone.point.tolist()


def test_a_short_series_follows_its_season_and_level(model):
    (answer,) = forecast(model, (1e9 + np.array(wave(36))).tolist())
    for line in answer["quantiles"].values():  # a clean cycle leaves no doubt
        assert np.array(line) - 1e9 == pytest.approx(wave(42)[36:], abs=0.1)


def test_a_coming_covariate_changes_the_forecast(model):
    cheap, dear = forecast(model, *(priced([1.0, 2] * 10, [price] * 6) for price in (1, 2)))
    assert cheap["point"] != dear["point"]


def test_a_long_series_with_zeros_gets_exact_zeros(model):
    sales = [0.0, 0, 0, 40, 0, 0, 50] * 20
    floored, free = (forecast(model, sales, allow_negative=each)[0] for each in (False, True))
    lines, raw = (np.array(list(each["quantiles"].values())) for each in (floored, free))
    assert ((raw > 0) & (raw < 20)).any()
    assert ((lines == 0) | (lines >= 20)).all()


def test_a_history_whose_values_are_all_too_old_is_refused(model):
    with pytest.raises(InputError, match="no value in its newest 96 steps"):
        forecast(model, wave(20) + [None] * 100)


@pytest.mark.parametrize(("frequency", "cycle"), [("D", 364), ("B", 260), ("h", 168)])
def test_a_peak_of_earlier_cycles_lifts_the_forecast_from_beyond_the_context(
    model, frequency, cycle
):
    item, peak = dated(cycle + 40, frequency), np.zeros(cycle + 40)
    peak[32:56] = 14  # seen once, so the calendar leaves it alone
    low, high = (forecast(model, item | {"values": item["values"] + x})[0] for x in (-peak, peak))
    gaps = np.subtract(*(list(each["quantiles"].values()) for each in (high, low)))
    assert (gaps > 0).all()


def test_the_service_answers_as_the_library_does(bundle, model):
    items = [wave(30), wave(300), priced([1.0, 2] * 10, [1] * 6)]
    body = {"sequences": items, "horizon": 6, "quantiles": LEVELS, "mean": True}
    with serve(bundle) as server:
        assert server.client.post("/forecast", json=body).json()["forecasts"] == forecast(
            model, *items
        )


def test_fine_tuning_starts_from_its_chronos(bundle, tmp_path):
    tuned = train_forecaster(tiny.sales(60), tmp_path / "tuned", horizon=4, base=bundle, epochs=1)
    assert tuned.manifest.architecture["kind"] == "chronos_2"
