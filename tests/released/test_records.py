"""A record that a release wrote must open in every later one, and go on growing.

`python -m tests.released.test_records` stores a sample of the next schema version.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pytest

import seqserve
from tests import tiny
from tests.servers import serve, wait_until

HERE = Path(__file__).parent
MODELS = {"forecaster": "chronos-bolt", "classifier": "text", "regressor": "text-regressor"}
NEWEST = max(int(each.name) for each in HERE.glob("records/*"))  # of the samples' versions
HISTORY = tiny.sales(30).assign(id="a")
TEXTS = pd.DataFrame({"id": [1, 2, 3], "text": ["A superb film.", "A dull meal.", "Late again."]})


def copy_models(folder):
    for name, source in MODELS.items():
        shutil.copytree(HERE / "format-2" / source / "1", folder / name / "1")
    return folder


def connect_all(server):
    return (seqserve.connect(server.url, name) for name in MODELS)


def evaluate_all(record, folder):
    found = {}
    for name in MODELS:
        flags = ("--recorded", record, "--json", "--examples", file := folder / "examples.csv")
        scores = json.loads(tiny.command("evaluate", name, *flags))
        found[name] = {key: x for key, x in scores.items() if isinstance(x, int | float)}
        found[name]["examples"] = file.read_text()
    return found


def store():
    folder = HERE / "records" / str(NEWEST + 1)
    folder.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        models = copy_models(Path(scratch))
        with serve(models, "--record", record := models / "record.db", "--record-inputs") as server:
            forecaster, classifier, regressor = connect_all(server)
            forecaster.predict(HISTORY[:24], horizon=6)
            forecaster.feedback(HISTORY[24:27])
            labels = classifier.predict(TEXTS).label
            classifier.feedback(TEXTS.assign(label=[labels[0], "another", None]))
            regressor.predict(TEXTS)
            regressor.feedback(TEXTS.assign(actual=[4, 1.5, None]))
        (folder / "scores.json").write_text(json.dumps(evaluate_all(record, models)) + "\n")
        with closing(sqlite3.connect(record)) as database:
            database.execute("VACUUM INTO ?", [str(folder / "record.db")])


@pytest.mark.parametrize("folder", sorted(HERE.glob("records/*")), ids=lambda each: each.name)
def test_a_stored_record_keeps_its_scores_and_takes_more_actuals(folder, tmp_path):
    record = shutil.copy(folder / "record.db", tmp_path)
    stored = json.loads((folder / "scores.json").read_text())
    for name, found in evaluate_all(record, tmp_path).items():
        assert {key: found[key] for key in stored[name]} == pytest.approx(stored[name])
    with serve(copy_models(tmp_path / "models"), "--record", record) as server:
        forecaster, classifier, regressor = connect_all(server)
        assert regressor.details["live"]["1"]["rmse"] == pytest.approx(stored["regressor"]["rmse"])
        assert classifier.details["live"]["1"]["accuracy"] == 0.5
        assert forecaster.feedback(HISTORY)["matched"] == 6
        wait_until(lambda: server.metric("seqserve_live_pairs", model="forecaster") == 6)


def test_this_version_has_a_sample_and_a_later_one_is_refused(tmp_path):
    record = shutil.copy(HERE / f"records/{NEWEST}/record.db", tmp_path)
    with closing(sqlite3.connect(record)) as database, database:
        database.execute("UPDATE seqserve_schema SET version = version + 1")
    with pytest.raises(seqserve.InputError, match="Upgrade seqserve"):
        evaluate_all(record, tmp_path)


if __name__ == "__main__":
    store()
