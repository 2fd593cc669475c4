"""Regressors for series and texts."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from seqserve import InputError, load
from seqserve.model_export import train_regressor
from tests import tiny
from tests.servers import serve, wait_until

CAP, OFFSET = 40, 1e9


def machines(count, seed):
    """Each wears out, and `life` counts the steps that it has left, above a large offset."""
    rng, tables = np.random.default_rng(seed), []
    for unit in range(count):
        left = np.arange(rng.integers(50, 70))[::-1]
        wear = np.exp(-left / 25) + rng.normal(0, 0.01, len(left))
        columns = {"id": unit, "wear": wear, "life": OFFSET + left.clip(max=CAP)}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    out = tmp_path_factory.mktemp("regression") / "life"
    return tiny.train("regressor", machines(10, 0), out, "--target", "life", "--epochs", 3)


def test_a_whole_history_gets_the_value_at_its_last_step(bundle):
    model, wear = load(bundle), machines(1, 1)["wear"].to_numpy()
    found = model.regress([wear[:5], wear[:-20], wear])["predictions"]
    assert [each["value"] - OFFSET for each in found] == pytest.approx([CAP, 20, 0], abs=4)
    for each in found:
        low, high = each["interval"]
        assert low <= each["value"] <= high <= OFFSET + CAP
        assert 0 <= each["novelty"] <= 1
    assert (
        found[2:]
        == model.regress([wear[-model.bundle.manifest.contract["window"] :]])["predictions"]
    )
    assert "Worst errors" in (model.bundle.folder / "report.html").read_text()
    with pytest.raises(InputError, match="Call `regress`"):
        model.classify([wear])


def test_evaluate_and_predict_read_a_file(bundle, tmp_path):
    machines(8, 2).to_csv(file := tmp_path / "test.csv", index=False)
    scores = json.loads(tiny.command("evaluate", bundle, file, "--json", "--stride", 3))
    assert scores["mae"] <= scores["rmse"] < 0.2 * scores["baselines"]["mean"]["rmse"]
    assert scores["coverage"] > 0.75
    table = load(bundle).predict(machines(8, 2))
    assert list(table.columns) == ["id", "value", "low", "high", "novelty"]
    assert len(table) == 8 and (table["value"] < OFFSET + 4).all()


def test_a_test_file_may_give_only_each_last_target_and_use_decimal_commas(bundle, tmp_path):
    table = machines(3, 3).groupby("id").head(30).reset_index(drop=True)
    table["life"] = (table["life"] + 0.5).where(table.index % 30 == 29)
    table.to_csv(file := tmp_path / "last.csv", index=False, sep=";", decimal=",", na_rep="NaN")
    scores = json.loads(tiny.command("evaluate", bundle, file, "--json"))
    assert scores["items"] == 3 and scores["mae"] < 6


def test_the_service_answers_and_counts_novel_inputs(bundle, tmp_path):
    shutil.copytree(bundle, tmp_path / "models/life")
    wear = machines(1, 1)["wear"].to_numpy()
    items = [wear.tolist(), (1000 * wear).tolist()]
    with serve(tmp_path / "models") as server:
        reply = server.client.post("/regress", json={"sequences": items}).json()
        assert reply == load(bundle).regress(items)
        assert "unlike the training data" in reply["predictions"][1]["warnings"][0]
        assert wait_until(lambda: server.metric("seqserve_novelty_checks_total")) == 2
        assert server.metric("seqserve_novel_items_total", model="life") == 1


def test_stock_onnx_runtime_gives_the_value(bundle):
    model, wear = load(bundle, precision="fp32"), machines(1, 1)["wear"].to_numpy()[30:40]
    session = onnxruntime.InferenceSession(model.bundle.folder / "cpu-fp32.onnx")
    inputs = {"values": wear[None, :, None], "lengths": np.array([10], np.int32)}
    (value,) = session.run(["value"], inputs)
    assert value.item() == pytest.approx(model.regress([wear])["predictions"][0]["value"], abs=1e-3)


def test_a_rating_is_learned_from_texts(tmp_path):
    table = tiny.reviews()
    table["stars"] = table.pop("label").map({"praise": 5, "complaint": 1})
    model = load(
        tiny.train("regressor", table, tmp_path / "stars", "--target", "stars", "--epochs", 12)
    )
    good, bad = model.regress(["The meal was superb.", "The app was dull."])["predictions"]
    assert 4 < good["value"] <= 5 and 1 <= bad["value"] < 2


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["high", "low"] * 4, "not a finite number"), ([3] * 8, "Every target is 3")],
)
def test_unusable_targets_are_named(tmp_path, targets, message):
    table = pd.DataFrame(np.eye(8)).add_prefix("t").assign(y=targets)
    with pytest.raises(InputError, match=message):
        train_regressor(table, tmp_path / "m", target="y")
