"""`seqserve anomalies`, and `evaluate` against labelled windows."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from load_tests.anomalies import seasonal_noise
from seqserve import InputError
from tests.tiny import command


@pytest.fixture
def pumps(tmp_path):
    """Pump `b` has a spike at 10:00 on 11 March."""
    values, times = seasonal_noise(2, 300, 24), pd.date_range("2024-03-01", periods=300, freq="h")
    values[1, 250] += 30
    columns = {"id": np.repeat(["a", "b"], 300), "time": np.tile(times, 2), "flow": values.ravel()}
    pd.DataFrame(columns).to_csv(tmp_path / "pumps.csv", index=False)
    return tmp_path / "pumps.csv"


def test_the_command_the_reply_and_a_data_frame_agree(chronos_bundle, pumps):
    plot = pumps.with_suffix(".svg")
    printed = command("anomalies", chronos_bundle, pumps, "--plot", plot)
    table = pd.read_csv(io.StringIO(printed), parse_dates=["time"])
    assert printed.splitlines()[1].endswith(",,,,,False,False,none")
    assert table.loc[table.score.idxmax(), ["id", "time", "flag", "cause"]].tolist() == [
        *("b", pd.Timestamp("2024-03-11 10:00"), True, True)
    ]
    assert "#dc2626" in plot.read_text()

    model, frame = seqserve.load(chronos_bundle), pd.read_csv(pumps)
    pd.testing.assert_frame_equal(model.predict(frame, route="anomalies"), table, check_dtype=False)
    reply = pumps.with_suffix(".json")
    command("anomalies", chronos_bundle, pumps, "--last", 60, "--output", reply)
    newest = json.loads(reply.read_text())["anomalies"][1]
    assert newest["scores"] == pytest.approx(table.score[-60:].tolist())


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("w.json", '{"b": [["2024-03-11 10:00", "2024-03-11 20:00:00"]]}'),
        ("w.csv", "ID;Start;End\nb;2024-03-11 10:00;2024-03-11 20:00\n"),
    ],
)
def test_evaluate_scores_labelled_windows(chronos_bundle, pumps, name, labels):
    (windows := pumps.with_name(name)).write_text(labels)
    scores = json.loads(command("evaluate", chronos_bundle, pumps, "--windows", windows, "--json"))
    assert (scores["best_nab"], scores["window_recall"]) == (100, 1)
    assert (scores["series"], scores["steps"], scores["windows"]) == (2, 600, 1)
    assert list(scores["baselines"]) == ["rolling_z", "seasonal_naive"]
    assert all(each["window_recall"] == 1 for each in scores["baselines"].values())
    rows = seqserve.load(chronos_bundle).backtest(pumps, windows=windows)
    assert np.flatnonzero(rows.labelled).tolist() == list(range(550, 561))


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        ('{"c": []}', [], "no series or file has such a name"),
        ('{"b": ["2024-03-11"]}', [], r"\[start, end\] pairs"),
        ('[["2020-01-01", "2020-01-02"]]', [], "holds no step"),
        ("[[3, 5]]", [], "times are dates"),
        ("[]", ["--horizon", 3], "Leave out --horizon"),
    ],
)
def test_wrong_windows_are_named(chronos_bundle, pumps, labels, flags, message):
    (windows := pumps.with_name("w.json")).write_text(labels)
    with pytest.raises(InputError, match=message):
        command("evaluate", chronos_bundle, pumps, "--windows", windows, *flags)


def test_a_folder_of_nab_files_is_scored(chronos_bundle, data):
    """Some of these repeat a time or have holes."""
    nab = data / "anomaly/nab"
    arguments = nab / "realAdExchange", "--windows", nab / "windows.json", "--json"
    scores = json.loads(command("evaluate", chronos_bundle, *arguments))
    assert (scores["series"], scores["windows"]) == (6, 14)
    assert scores["best_nab"] > 50
