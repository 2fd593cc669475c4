"""`evaluate` and `predict`."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from tests.tiny import command, sales


def evaluate(*arguments):
    return json.loads(command("evaluate", *arguments, "--json"))


def predict(*arguments):
    return pd.read_csv(io.StringIO(command("predict", *arguments)))


def test_a_loss_to_a_baseline_is_said_plainly(forecaster_bundle, tmp_path):
    table = sales(100)
    table.loc[87:, "sales"] = 100.0
    table.to_csv(file := tmp_path / "flat.csv", index=False)
    printed = command("evaluate", forecaster_bundle, file, "--split", "88,0,12")
    assert "The model loses to repeating the last value" in printed


def test_the_harness_gives_the_published_baselines(data, forecaster_bundle):
    folder = data / "forecasting/m4_hourly"
    files = [folder / "Hourly-train.csv", "--test", folder / "Hourly-test.csv"]
    scores = evaluate(forecaster_bundle, *files, "--horizon", 48, "--season", 24)
    baseline = scores["baselines"]["seasonal_naive"]
    assert (baseline["smape"], baseline["mase"]) == pytest.approx((13.912, 1.193), abs=5e-4)


def test_beijing_trains_and_forecasts_as_it_is(data, tmp_path):
    file, out = data / "forecasting/beijing_pm25/pollution.csv", tmp_path / "air"
    flags = ["--horizon", 6, "--context", 48, "--epochs", 1, "--split", "1200,300,0"]
    command("train", "forecaster", file, "--out", out, "--target", "pm2.5", *flags)
    table = predict(out, file)
    assert table.time[0] == "2015-01-01T00:00:00"
    assert table.point.between(-10, 100).all()


def test_predict_writes_the_same_answers_in_each_format(forecaster_bundle, tmp_path):
    file = forecaster_bundle.with_suffix(".csv")
    reply = seqserve.load(forecaster_bundle).forecast(sales(), horizon=3)
    for name in ("a.json", "a.jsonl"):
        command("predict", forecaster_bundle, file, "--horizon", 3, "--output", tmp_path / name)
    assert json.loads((tmp_path / "a.json").read_text()) == reply
    assert [json.loads((tmp_path / "a.jsonl").read_text())] == reply["forecasts"]
    table = predict(forecaster_bundle, file, "--horizon", 3, "--quantile", 0.25)
    assert list(table) == ["id", "channel", "time", "point", "q0.25", "warnings"]
    assert set(table.channel) == {"sales"}
    assert table.time.tolist() == ["2025-01-01", "2025-02-01", "2025-03-01"]
    assert table.point.tolist() == pytest.approx(reply["forecasts"][0]["point"])


def test_known_covariates_come_from_a_file_or_from_trailing_rows(shops, shops_bundle, tmp_path):
    coming = shops.ds > "2024-06-23"
    shops[~coming].to_csv(past := tmp_path / "past.csv", index=False)
    shops[coming][["unique_id", "ds", "promo"]].to_csv(future := tmp_path / "next.csv", index=False)
    shops.assign(y=shops.y.mask(coming)).to_csv(both := tmp_path / "both.csv", index=False)
    table = predict(shops_bundle, past, "--future-file", future, "--plot", tmp_path / "plot.svg")
    pd.testing.assert_frame_equal(table, predict(shops_bundle, both))
    np.testing.assert_allclose(table.point, shops.y[coming], rtol=0.2)
    assert table.id.unique().tolist() == ["north", "south", "'=east"]  # no formula
    assert "south: y" in (tmp_path / "plot.svg").read_text()
    with pytest.raises(InputError, match="--future-file"):
        predict(shops_bundle, past)


def test_a_failed_run_leaves_the_old_output(forecaster_bundle, tmp_path):
    (items := tmp_path / "items.jsonl").write_text("[1, 2, 3]\n" * 1100 + "[null]\n")
    (output := tmp_path / "out.csv").write_text("yesterday's")
    with pytest.raises(InputError, match=r"sequences\[1100\]"):
        command("predict", forecaster_bundle, items, "--output", output)
    assert output.read_text() == "yesterday's"
    assert {each.name for each in tmp_path.iterdir()} == {"items.jsonl", "out.csv"}
    with pytest.raises(InputError, match="would replace the input"):
        command("predict", forecaster_bundle, items, "--output", items)


def test_both_commands_serve_a_classifier(series_bundle):
    file = series_bundle.with_suffix(".csv")
    table = predict(series_bundle, file)
    assert list(table) == [
        "id",
        "label",
        "confidence",
        "probability_sine",
        "probability_square",
        "novelty",
    ]
    assert (table.label == ["sine", "square"] * 20).mean() == evaluate(series_bundle, file)[
        "accuracy"
    ]
    assert "majority" in command("evaluate", series_bundle, file)
    with pytest.raises(InputError, match="is a classifier"):
        predict(series_bundle, file, "--horizon", 3)


def test_the_prices_example_reports_beside_its_baselines(tmp_path, request):
    rng = np.random.default_rng(0)
    close = 50 * np.exp(rng.normal(0, 0.01, 160).cumsum())
    prices = {"Open": np.roll(close, 1), "High": 1.01 * close, "Low": 0.99 * close, "Close": close}
    days = pd.bdate_range("2020-01-01", periods=160, name="Date")
    table = pd.DataFrame(prices | {"Volume": rng.integers(1000, 2000, 160)}, days)
    table.to_csv(file := tmp_path / "prices.csv")
    script = request.config.rootpath / "examples/prices/run.py"
    arguments = [sys.executable, script, file, "--out", tmp_path, "--epochs", "1"]
    printed = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    row = next(line.split() for line in printed.splitlines() if line.startswith("Close"))
    expected = 100 * np.abs(np.diff(np.log(close))[-24:]).mean()
    assert [float(each) for each in row[2:4]] == pytest.approx([expected] * 2, abs=1e-3)
    assert "always saying" in printed


def test_a_classifiers_explanation_needs_json(text_bundle, tmp_path):
    (file := tmp_path / "texts.csv").write_text("text\nThe parcel was broken.\n")
    with pytest.raises(InputError, match="Write JSON"):
        predict(text_bundle, file, "--explain")
    command("predict", text_bundle, file, "--explain", "--output", out := tmp_path / "a.jsonl")
    assert json.loads(out.read_text())["importance"]
