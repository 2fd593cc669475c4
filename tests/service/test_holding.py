"""A worse version is held back from a running service, and an ordinary retrain is not."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import export_model, train_classifier, train_forecaster
from seqserve.sklearn import SequenceRegressor
from tests import tiny
from tests.servers import serve, wait_until
from tests.service.calls import SALES, answer
from tests.versions import make_waves

SMALL = {"encoder": {"width": 16, "heads": 2, "ff_width": 32, "layers": 1}}
QUICK = SMALL | {"model": {"filters": 32, "dilations": [1, 2]}, "training": {"novelty": False}}


def train_sales(table, out, **keywords):
    return train_forecaster(table, out, horizon=12, context=48, epochs=1, config=SMALL, **keywords)


def shuffle(table, column):
    return table.assign(**{column: np.random.default_rng(0).permutation(table[column])})


def describe(model):
    return json.loads(tiny.command("info", model, "--json"))


def list_holds(model):
    return {each["version"]: each["reason"] for each in describe(model)["held"]}


def served(model):
    return seqserve.load(model).bundle.version


def test_a_forecaster_of_shuffled_values_is_never_served(forecaster_bundle, tmp_path, capsys):
    def listed():
        return answer(server.client.get("/models"))["models"][0]

    def wait_for_version(version):
        body = {"sequences": [SALES]}
        wait_until(lambda: answer(server.client.post("/forecast", json=body))["version"] == version)

    model = shutil.copytree(forecaster_bundle, tmp_path / "my sales")
    with serve(tmp_path, "--reload-seconds", 0.01, "--workers", 2) as server:
        train_sales(shuffle(tiny.sales(), "sales"), model)
        command = capsys.readouterr().err.split("To serve it anyway: seqserve ")[1]
        export_model(model / "2")  # the same weights are no better
        wait_until(lambda: server.metric("seqserve_held_versions") == 2)
        wait_until(lambda: len(listed()["held"]) == 2)
        assert all("not worth serving" in each["reason"] for each in listed()["held"])
        assert json.loads(tiny.command("info", model, "--json"))["held"] == listed()["held"]
        assert listed()["version"] == served(model) == "1"
        assert not any("Serving version" in line["message"] for line in server.log())

        train_sales(tiny.sales(181), model, seed=1)  # the next night's, with one more row
        wait_for_version("4")
        wait_until(lambda: server.metric("seqserve_held_versions") == 0)
        assert "Version 1 of my sales is served" in seqserve.rollback(model)

        tiny.command(*shlex.split(command))
        wait_for_version("2")


def test_a_model_trained_on_corrections_to_some_classes_is_held(tmp_path):
    reviews, model = tiny.reviews(), tmp_path / "reviews"
    asked = reviews[:30].assign(text=reviews.text[:30] + " Was it?", label="question")
    train_classifier(pd.concat([reviews, asked]), model, config=SMALL, base="scratch", epochs=2)
    reviews[::12].to_csv(file := tmp_path / "corrections.csv", index=False)
    flags = "train", "classifier", file, "--out", model, "--from", model, "--epochs", 1
    tiny.command(*flags)
    assert "lacks labels that the served version has: question" in tiny.command("info", model)
    assert served(model) == "1"
    tiny.command(*flags, "--promote")
    assert (served(model), describe(model)["chosen"]) == ("3", "newest")
    shutil.copytree(model / "1", model / "4")
    other = train_classifier(
        reviews, tmp_path / "elsewhere", config=SMALL, base="scratch", epochs=1
    )
    shutil.copytree(other.folder, model / "5")
    assert list_holds(model) == {"5": "it lacks labels that the served version has: question"}


def test_a_classifier_is_judged_by_the_rows_that_are_new_to_both(series_bundle, tmp_path):
    model, table = shutil.copytree(series_bundle, tmp_path / "waves"), make_waves(200, seed=2)
    blind = QUICK | {"model": {"filters": 0}, "training": {"learning_rate": 1e-9}}
    train_classifier(table, model, config=blind, epochs=2)
    assert "clearly worse than version 1 on 40 items that neither" in list_holds(model)["2"]
    train_classifier(table, model, config=QUICK, epochs=2)
    assert served(model) == "3"
    swapped = table.id % 7 < 2  # the served version has learned these rows, with the right labels
    table.loc[swapped, "label"] = table.label[swapped].map({"sine": "square", "square": "sine"})
    train_classifier(table, model, config=QUICK, epochs=2)
    assert "clearly worse than version 3 on rows that each" in list_holds(model)["4"]

    for version in "13":
        shutil.rmtree(model / version)
    with pytest.raises(InputError, match=r"Every version of .* is held back"):
        seqserve.load(model)


def test_a_model_of_a_cut_off_file_gets_no_benefit_of_the_doubt(series_bundle, tmp_path):
    model = shutil.copytree(series_bundle, tmp_path / "waves")
    manifest = json.loads((file := model / "1/manifest.json").read_text())
    manifest["training"]["items"] = 1000
    file.write_text(json.dumps(manifest))
    table = make_waves(100, seed=3)
    table.loc[table.id % 8 == 0, "label"] = "square"  # so that it makes a mistake or two
    train_classifier(table, model, config=QUICK, epochs=2)
    assert "100 items where version 1 had 1,000" in list_holds(model)["2"]


def test_an_estimator_says_when_its_version_is_held(tmp_path):
    rng, model = np.random.default_rng(0), tmp_path / "level"
    levels = rng.uniform(-2, 2, 100)
    items = levels[:, None] + rng.normal(0, 0.2, (100, 12))
    good, bad = (
        SequenceRegressor(config=QUICK, epochs=2).fit(items, y) for y in (levels, levels[::-1])
    )
    bad.save(model)  # a first version has nothing to wait behind
    assert served(model) == "1"
    good.save(model)
    with pytest.warns(UserWarning, match="Version 3 is held back"):
        bad.save(model)
    assert served(model) == "2"


def test_if_better_scores_no_step_that_a_forecaster_learned(forecaster_bundle, tmp_path):
    model = shutil.copytree(forecaster_bundle, tmp_path / "sales")
    train_sales(tiny.sales(200)[10:], model)  # a window that has moved on
    assert served(model) == "2"
    found = seqserve.compare(tiny.sales(205)[140:], [model / "1", model / "2"])
    assert (found.models[1]["count"], found.models[1]["horizon"], found.trained_on) == (1, 5, [])
    with pytest.raises(InputError, match=r"sales/2 trained on these rows.*now version 1 answers"):
        seqserve.promote(model, 2, if_better=tiny.sales(200)[140:])
    assert served(model) == "1"


def test_a_model_tuned_on_too_few_items_to_check_is_held(series_bundle, tmp_path):
    def tune(table):
        config = {"training": {"novelty": False}}
        return train_classifier(table, model, base=model, config=config, epochs=2)

    model = shutil.copytree(series_bundle, tmp_path / "waves")
    tune(make_waves(4, seed=4))  # too few to hold any out
    tune(make_waves(16, seed=5))
    assert ["tuned on only" in why for why in list_holds(model).values()] == [True, True]
    tune(make_waves(40, seed=6))
    assert served(model) == "4"
    manifest = json.loads((file := model / "4/manifest.json").read_text())
    manifest["training"]["items"] = 10_000
    file.write_text(json.dumps(manifest))
    tune(make_waves(300, seed=7))  # a small share too, but enough to check
    assert served(model) == "5"
