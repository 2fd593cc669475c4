"""No route gives out training data, whichever release made the bundle."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests import tiny
from tests.servers import serve

STORED = sorted((Path(__file__).parents[1] / "released").glob("format-*/*"))
MARK = "zqsecret"  # in every id, category, text and file name
PRICE = 7654.321  # the highest in training


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    work, rng = tmp_path_factory.mktemp(MARK), np.random.default_rng(0)
    series = pd.DataFrame(rng.normal(size=(40, 16)).round(7)).add_prefix("t")
    series = series.assign(id=[f"{MARK}{n}" for n in range(40)], label=["<i>a", "b"] * 20)
    sales = pd.concat(
        tiny.sales(72).assign(store=f"{MARK}{n}", region=f"{MARK}-{n % 2}") for n in range(4)
    )
    sales["price"] = np.append(rng.uniform(7000, 7600, len(sales) - 1).round(3), PRICE)[::-1]
    sales["offer"] = rng.choice([f"{MARK}-deal", f"{MARK}-none"], len(sales))
    roles = "--id store --target sales --future price --future offer --static region --horizon 4"
    for name, task, table, flags in [
        ("series", "classifier", series, ""),
        ("sales", "forecaster", sales, roles),
    ]:
        bundle = tiny.train(task, table, work / f"{MARK}-{name}", "--epochs", 1, *flags.split())
        assert MARK in (bundle / "1/report.html").read_text()
        shutil.copytree(bundle, work / "models" / name)
    for stored in STORED:
        shutil.copytree(stored, work / "models" / f"{stored.name}-{stored.parent.name}")
    return work / "models"


@pytest.fixture(scope="module")
def client(folder):
    with serve(folder) as server:
        yield server.client


def read_manifest(model):
    return json.loads((model / "1/manifest.json").read_text())


def read_everything(client, name):
    """The model's descriptions, its answer to its own example, and some of its refusals."""
    details = client.get(f"/models/{name}").json()
    route, field = details["route"], details["field"]
    pages = "/models", f"/models/{name}", f"/models/{name}/report", f"/v2/models/{name}", "/metrics"
    replies = [*map(client.get, pages), client.post(route, json=details["example"])]
    assert [reply.status_code for reply in replies] == [200] * len(replies), replies[-1].text
    for item in ([[1] * 9], {"values": {"other": [1, 2], "more": [1, 2]}}, None):
        replies.append(client.post(route, json={"model": name, field: [item]}))
    return "\n".join(reply.text for reply in replies)


def test_no_route_holds_an_item_an_id_or_a_files_name(client, folder):
    schema = client.get("/openapi.json").text
    for model in sorted(folder.iterdir()):
        served, manifest = schema + read_everything(client, model.name), read_manifest(model)
        file = (manifest.get("training") or {}).get("file", MARK)
        secrets = [MARK, str(PRICE)[:6], file, "fingerprint"]
        secrets += list(tiny.reviews()["text"])
        assert not [secret for secret in secrets if secret in served], model.name
        assert "<svg" not in served and "<img" not in served and "<i>a</" not in served
        if manifest["kind"].startswith("series"):
            real = np.ravel(manifest["contract"]["example"]).tolist()
            numbers = set(map(float, re.findall(r"-?\d+\.\d+", served)))
            assert np.mean([value in numbers for value in real]) < 0.3, model.name


def test_a_warning_does_not_tell_the_range_of_a_covariate(client):
    body = client.get("/models/sales").json()["example"]
    body["sequences"][0]["future"]["price"] = [1e6] * 4
    (answer,) = client.post("/forecast", json=body).json()["forecasts"]
    assert "'price'" in str(answer["warnings"]) and str(PRICE)[:6] not in json.dumps(answer)


def test_scores_and_names_are_still_served(client, folder):
    details, page = client.get("/models/series").json(), client.get("/models/series/report").text
    manifest = read_manifest(folder / "series")
    by_precision = {each["precision"]: each["scores"] for each in manifest["graphs"]}
    scores = manifest["training"].get("validation") or by_precision[manifest["precision"]]
    accuracy = scores["accuracy"]
    assert details["contract"]["labels"] == ["<i>a", "b"]
    assert details["scores"]["baselines"]["majority"]["accuracy"] == 0.5
    assert f"<td>{accuracy:.1%}</td><td>50.0%</td>" in page
    assert "&lt;i&gt;a" in page and "<i>" not in page
