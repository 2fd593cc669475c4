"""Training a forecaster: leakage, accuracy, continuing, and mistakes."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests import tiny


def test_the_test_part_changes_neither_the_model_nor_an_earlier_forecast(
    shops, shops_bundle, tmp_path
):
    changed = shops.copy()
    late = changed.ds > "2024-06-10"  # within the last 15% of every shop
    changed.loc[late, ["y", "weather"]] = [1e6, "snow"]
    flags = ["--horizon", 7, "--future", "promo", "--split", "0.7,0.15,0.15", "--epochs", 3]
    folders = shops_bundle, tiny.train("forecaster", changed, tmp_path / "changed", *flags)
    first, second = (seqserve.load(each).bundle for each in folders)
    assert first.manifest.contract == second.manifest.contract
    weights = [load_file(each.folder / "weights.safetensors") for each in (first, second)]
    assert all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())

    model = seqserve.load(shops_bundle)
    original, altered = (model.backtest(each.with_suffix(".csv")) for each in folders)
    untouched = altered.cutoff <= "2024-06-10"
    assert (altered.actual[untouched] == 1e6).any()
    same = (original.filter(like="q0.") == altered.filter(like="q0.")).all(axis=1)
    assert same.groupby([altered.id, altered.cutoff]).transform("all").equals(untouched)


def test_the_validation_part_is_in_no_training_batch(tmp_path):
    def train(name, level):
        values = np.sin(np.arange(250)) + np.repeat([0, level], [200, 50])
        table = pd.DataFrame({"a": values, "b": -values})
        flags = {"context": 24, "horizon": 12, "season": 6, "split": "200,50,0", "epochs": 1}
        bundle = train_forecaster(
            table, tmp_path / name, config={"model": {"refit": False}}, **flags
        )
        return bundle.manifest.training["history"][0]

    usual, raised = train("usual", 0), train("raised", 1e6)
    assert raised["train_loss"] == usual["train_loss"]
    assert raised["loss"] > 1e4 * usual["loss"]


STOCK = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
values = numpy.array(json.loads(sys.argv[2]), numpy.float64)[None, :, None]
(quantiles,) = session.run(["quantiles"], {"values": values, "lengths": [values.shape[1]]})
levels = json.loads(session.get_modelmeta().custom_metadata_map["levels"])
assert "seqserve" not in sys.modules
print(json.dumps(dict(zip(levels, quantiles[0, :, :, 0].tolist()))))
"""


def test_stock_onnx_runtime_gives_the_answer_from_raw_values(forecaster_bundle):
    values = tiny.sales(70).sales.tolist()
    values[-5] = None
    model = seqserve.load(forecaster_bundle, precision="fp32")
    command = [sys.executable, "-c", STOCK, model.bundle.folder / "cpu-fp32.onnx"]
    stock = json.loads(subprocess.check_output([*command, json.dumps(values)]))
    (served,) = model.forecast([values])["forecasts"]
    for level, wanted in served["quantiles"].items():
        np.testing.assert_allclose(stock[level], wanted, rtol=1e-5)


def test_covariates_lower_the_backtest_error(shops_bundle):
    scores = json.loads(
        tiny.command("evaluate", shops_bundle, shops_bundle.with_suffix(".csv"), "--json")
    )
    # Without them, no forecast can beat 0.63 of seasonal naive's error on these series.
    assert scores["mase"] < 0.5 * scores["baselines"]["seasonal_naive"]["mase"]
    assert 0.7 < scores["coverage"] < 0.9


@pytest.fixture(scope="module")
def offices(tmp_path_factory):
    """Hourly loads that are 0 at weekends, with odd days, and a model of all but two weeks."""
    rng, shape = np.random.default_rng(0), (4, 12, 7, 24)  # offices, weeks, days, hours
    usual = rng.uniform(50, 150, (4, 1, 7, 24)) * (np.arange(7) < 5)[:, None]
    odd = np.where(rng.random((4, 12, 7, 1)) < 0.1, 0.3, 1)
    odd[:, -2:] = 1
    loads = (usual * odd * rng.normal(1, 0.05, shape)).reshape(4, -1)
    times = pd.date_range("2024-01-01", periods=loads.shape[1], freq="h")
    table = pd.DataFrame(
        {"id": np.repeat(list("abcd"), len(times)), "ds": np.tile(times, 4), "y": loads.ravel()}
    )
    out = tmp_path_factory.mktemp("offices") / "model"
    bundle = train_forecaster(table[table.ds < times[-336]], out, horizon=24, epochs=1)
    return seqserve.load(bundle.folder), table


@pytest.mark.filterwarnings("ignore:.*Only the newest")
def test_hourly_series_follow_their_usual_week_within_the_band(offices):
    model, table = offices
    days = pd.date_range(end=table.ds.max().floor("D"), periods=14)
    made = pd.concat(model.predict(table[table.ds < day]) for day in days)
    made["y"] = np.concatenate([table.y[table.ds.dt.floor("D") == day] for day in days])
    working = made[made.y > 0]
    # The noise alone gives 0.04, and a copy of last week 0.056 or more.
    assert (working.point / working.y - 1).abs().mean() < 0.055
    assert 0.7 < working.y.between(working["q0.1"], working["q0.9"]).mean() < 0.97
    assert made.point[made.y == 0].mean() < 1


def test_a_gap_longer_than_the_networks_window_keeps_the_last_value(offices):
    model, table = offices
    (answer,) = model.forecast([np.r_[table.y[:100], np.full(400, np.nan)]])["forecasts"]
    np.testing.assert_allclose([answer["point"], *answer["quantiles"].values()], table.y[99])


def test_holes_constants_and_uneven_times_train_a_mixed_decoder(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(1, 500, 150).cumsum(), "min")
    wave = np.where(rng.random(150) < 0.2, np.nan, np.sin(np.arange(150)))
    table = pd.DataFrame({"time": times, "wave": wave, "stuck": 0.1})
    table.to_csv(file := tmp_path / "uneven.csv", index=False)
    (config := tmp_path / "c.toml").write_text('[model]\nhead = "decoder"\nchannels = "mixed"')
    bundle = train_forecaster(file, tmp_path / "m", horizon=9, epochs=1, config=config)
    assert bundle.manifest.contract["gap"]
    assert np.isfinite(bundle.manifest.training["history"][0]["train_loss"])
    model = seqserve.load(bundle.folder)
    answer = model.forecast(table, horizon=20)["forecasts"][0]
    np.testing.assert_allclose(answer["point"]["stuck"], 0.1)
    assert any("irregular" in each for each in answer["warnings"])
    assert len(model.forecast([table[["wave", "stuck"]].to_numpy()])["forecasts"][0]["point"]) == 9


def test_training_continues_from_a_bundle(forecaster_bundle, tmp_path):
    file = forecaster_bundle.with_suffix(".csv")
    bundle = train_forecaster(file, tmp_path / "m", horizon=12, base=forecaster_bundle, epochs=1)
    old, new = (
        load_file(folder / "weights.safetensors")["stem.weight_panels"]
        for folder in (forecaster_bundle / "1", bundle.folder)
    )
    assert 0 < (old - new).abs().max() < 0.01
    assert [path.name for path in (tmp_path / "m").iterdir()] == ["1"]
    with pytest.raises(InputError, match="Give --horizon 12"):
        train_forecaster(file, tmp_path / "m", horizon=6, base=forecaster_bundle)


def test_check_finds_constants_leaks_and_pasted_rows(tmp_path):
    table = tiny.sales(400).assign(stuck=1.0)
    table.loc[300:, "sales"] = table.sales[:100].to_numpy()
    table.assign(revenue=3 * table.sales).to_csv(file := tmp_path / "sales.csv", index=False)
    flags = ["--horizon", 6, "--target", "sales", "--future", "revenue", "--check"]
    printed = tiny.command("train", "forecaster", file, "--out", tmp_path / "m", *flags)
    assert "PROBLEM Duplicates across splits" in printed
    assert "PROBLEM Constant channels: 'stuck'" in printed
    assert "PROBLEM Covariates that copy a target: 'revenue'" in printed
    assert "ok      Overfitting a tiny subset" in printed
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("months", "flags", "message"),
    [
        (3, {}, "too few values"),
        (60, {"split": "50,20,20"}, "needs 90 rows"),
        (60, {"split": "half"}, "TRAIN,VALIDATION,TEST"),
        (60, {"target": "profit"}, "no column 'profit'"),
        (60, {"context": 10**6}, "context"),
    ],
)
def test_a_mistake_stops_training_early(tmp_path, months, flags, message):
    tiny.sales(months).to_csv(file := tmp_path / "sales.csv", index=False)
    with pytest.raises(InputError, match=message):
        train_forecaster(file, tmp_path / "m", horizon=6, **flags)


def test_air_passengers_beat_seasonal_naive(data, tmp_path):
    file = data / "forecasting/air_passengers/airline-passengers.csv"
    train_forecaster(file, tmp_path / "air", horizon=12, split="132,0,12")
    scores = json.loads(tiny.command("evaluate", tmp_path / "air", file, "--json"))
    assert scores["windows"] == 1
    assert scores["mae"] < 0.6 * scores["baselines"]["seasonal_naive"]["mae"]
