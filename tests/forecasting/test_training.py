"""Training: the heads, leakage, memory, calibration, and continuing."""

import json
import subprocess
import sys
import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import seqserve
from seqserve import InputError
from seqserve.core.items import Roster
from seqserve.core.panel import Panel, offsets_of
from seqserve.core.windows import Windows
from seqserve.forecaster.dataset import cut_for_training
from seqserve.forecaster.trained import Calibration, ForecasterContract
from seqserve.io.options import Reading
from seqserve.io.series import read_dataset
from seqserve.model_export import train_forecaster
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.export.verify import run_torch
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.models.forecaster import Forecaster, ForecasterConfig
from seqserve.model_export.training.forecast.calibration import fit_calibration
from seqserve.model_export.training.forecast.objective import FileObjective, Part
from seqserve.model_export.training.starters import make_seasonal
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.session import Session
from tests import tiny


def panel_of(*series):
    count, offsets = len(series), offsets_of([len(each) for each in series])
    values = np.concatenate(series).reshape(offsets[-1], -1)
    return Panel(roster=Roster(count), places=np.arange(count), values=values, offsets=offsets)


def objective_of(contract, panel, split):
    return FileObjective(contract, panel, cut_for_training(panel, split, contract.horizon), 64)


def random_network(head):
    """Its sizes fit no patch, and no weight is zero."""
    torch.manual_seed(0)
    encoder = EncoderConfig(width=16, heads=2, ff_width=32, channel_attention=True, dropout=0)
    sizes = {
        "context": 22,
        "horizon": 13,
        "patch": 4,
        "covariate_features": 3,
        "future_features": 5,
        "step_network": 8,
    }
    network = Forecaster(ForecasterConfig(encoder=encoder, head=head, channels=2, **sizes))
    for tensor in network.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    return network.eval()


def random_inputs(rows):
    rng = np.random.default_rng(0)
    shapes = {"history": (22, 3), "covariates": (22, 3), "future": (13, 5)}
    inputs = {name: rng.normal(size=(rows, *shape)).astype("f4") for name, shape in shapes.items()}
    places = np.arange(rows, dtype=np.int32)
    return inputs | {"channels": places[:, None] % 2, "groups": places // 2}


@pytest.mark.parametrize("head", ["linear", "last", "decoder"])
def test_each_head_exports_and_batches(head, tmp_path):
    network, inputs = random_network(head), random_inputs(10)
    expected = run_torch(network, inputs)["forecast"]
    for precision, tolerance in {"fp32": 1e-4, "int8": 0.3}.items():
        graph = CpuGraph(precision)
        graph.add_network(network.emit, inputs)
        graph.save(path := tmp_path / f"{precision}.onnx")
        stock, ours = (Session(path, precision, use_kernels=each) for each in (False, True))
        np.testing.assert_allclose(stock.run(inputs)["forecast"], expected, atol=tolerance)
        together = ours.run(inputs)["forecast"]
        np.testing.assert_allclose(together, expected, atol=tolerance)
        alone = ours.run({name: each[:2] for name, each in inputs.items()})["forecast"]
        np.testing.assert_array_equal(alone, together[:2])


def test_the_decoder_reads_only_earlier_patches_of_its_teacher():
    network, inputs = random_network("decoder"), random_inputs(2)
    free = run_torch(network, inputs)["forecast"]
    teacher = free[..., 0].copy()
    teacher[:, 4:] += 1  # from the second patch on
    forced = run_torch(network, inputs | {"teacher": teacher})["forecast"]
    np.testing.assert_allclose(forced[:, :8], free[:, :8], atol=1e-5)
    assert np.abs(forced[:, 8:] - free[:, 8:]).max() > 0.01


def test_the_test_part_changes_neither_the_model_nor_an_earlier_forecast(
    shops, shops_bundle, tmp_path
):
    changed = shops.copy()
    late = changed.ds > "2024-06-10"  # within the last 15% of every shop
    changed.loc[late, ["y", "weather"]] = [1e6, "snow"]
    flags = ["--horizon", 7, "--future", "promo", "--split", "0.7,0.15,0.15", "--epochs", 3]
    folders = shops_bundle, tiny.train("forecaster", changed, tmp_path / "changed", *flags)
    first, second = map(open_bundle, folders)
    assert first.manifest.contract == second.manifest.contract
    weights = [load_file(each.folder / "weights.safetensors") for each in (first, second)]
    assert all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())

    model = seqserve.load(shops_bundle)
    original, altered = (model.backtest(each.with_suffix(".csv")) for each in folders)
    untouched = altered.cutoff <= "2024-06-10"
    assert (altered.actual[untouched] == 1e6).any()
    same = (original.filter(like="q0.") == altered.filter(like="q0.")).all(axis=1)
    assert same.groupby([altered.id, altered.cutoff]).transform("all").equals(untouched)


def test_the_validation_part_is_in_no_training_batch():
    values = np.r_[np.sin(np.arange(200)), np.full(50, 1e6)][:, None]
    contract = ForecasterContract(context=24, horizon=12, season=6)
    objective = objective_of(contract, panel_of(values, values), "200,50,0")
    for batch in objective.batches(np.random.default_rng(0)):
        assert (batch["target"] * batch["weight"]).abs().max() < 100
    assert objective.held["target"].max() > 1e5


def test_training_and_serving_give_the_graph_the_same_inputs(shops, shops_bundle):
    task = seqserve.load(shops_bundle).task
    panel = read_dataset(shops, Reading(future="promo")).panel
    objective = objective_of(task.contract, panel, "150,50,0")
    trained = objective.frame(Part(np.array([153]), panel.stops), np.array([0]))
    window = Windows.from_origins(panel, np.array([0]), np.array([153]), task.contract.context)
    served, _ = objective.framing.frame(next(task.runs(window, 7)).inputs)
    assert served.keys() == {"history", "covariates", "future"}
    for name, array in served.items():
        np.testing.assert_allclose(trained[name], array, atol=1e-5)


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


def test_windows_are_never_all_held():
    def peak(steps):
        panel = panel_of(np.random.default_rng(0).normal(size=(steps, 7)))
        contract = ForecasterContract(context=336, horizon=96, season=24)
        tracemalloc.start()
        objective = objective_of(contract, panel, f"{steps - 100},100,0")
        assert len(list(islice(objective.batches(np.random.default_rng(0)), 2))) == 2
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(174_200) - peak(17_420) < 6 * 174_200 * 7 * 8  # all windows: 432 times the data


def test_calibration_reaches_each_level_at_each_step():
    rng = np.random.default_rng(0)
    scores = 3 * rng.normal(size=(4000, 8)) * np.arange(1, 9)
    calibration = fit_calibration(scores[None], 4000, Calibration(), trust=1)
    edges = np.multiply.outer(calibration.above, calibration.stretch(8))
    exceeded = (scores > edges[:, None]).mean(1)
    np.testing.assert_allclose(exceeded[3], 0.1, atol=0.02)
    np.testing.assert_allclose(exceeded[0], 0.01, atol=0.006)


def test_steps_past_a_short_validation_part_keep_the_last_width():
    scores = 3 * np.random.default_rng(0).normal(size=(4000, 6))
    scores[:, 4:] = np.nan
    widths = fit_calibration(scores[None], 4000, Calibration(), trust=1).widths
    assert widths == pytest.approx([3 * 1.2816] * 6, rel=0.05)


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
    panel = panel_of(np.r_[table.y[:100], np.full(400, np.nan)])
    window = Windows.from_origins(panel, np.array([0]), np.array([500]), model.task.spec.context)
    quantiles = model.session.run(next(model.task.runs(window, 24)).inputs)["quantiles"]
    np.testing.assert_allclose(quantiles, table.y[99])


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
        load_network(each).state_dict() for each in (open_bundle(forecaster_bundle), bundle)
    )
    assert 0 < (old["stem.weight"] - new["stem.weight"]).abs().max() < 0.01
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


def test_the_starter_continues_cycles_and_trends(tmp_path):
    model, steps = seqserve.load(make_seasonal(tmp_path / "seasonal").folder), np.arange(120)
    wave = 10 * np.sin(2 * np.pi * steps / 24)
    for values, tolerance in [
        (wave, 0.1),
        (1e9 + wave, 0.1),
        (steps % 7, 0.1),
        (steps + wave, 3),
        (steps, 3),
        (0 * steps + 5, 1e-9),
    ]:
        point = model.forecast([values[:96]], horizon=24)["forecasts"][0]["point"]
        assert np.abs(point - values[96:]).mean() < tolerance


def test_air_passengers_beat_seasonal_naive(data, tmp_path):
    file = data / "forecasting/air_passengers/airline-passengers.csv"
    train_forecaster(file, tmp_path / "air", horizon=12, split="132,0,12")
    scores = json.loads(tiny.command("evaluate", tmp_path / "air", file, "--json"))
    assert scores["windows"] == 1
    assert scores["mae"] < 0.6 * scores["baselines"]["seasonal_naive"]["mae"]
