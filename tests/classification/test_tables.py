"""What a model knows of a table's layout, and the mistakes in a table."""

import json

import pandas as pd
import pytest

from seqserve import InputError, load
from seqserve.model_export import train_classifier
from tests.classification.samples import LONG, copy_with
from tests.tiny import command


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LONG.replace("q,2", "q,1"), "Rows 2 and 4 have the same 'time'"),
        (LONG.replace("r,1", ",1"), "Row 3 has no 'id'"),
        (LONG.replace("r,1", "r,"), "Row 3 has no 'time'"),
        (LONG.replace("40,b", "40,a"), "Sequence r has several labels"),
        (LONG.replace("30", "3o"), "Row 3, column 'y' holds '3o'"),
        ("x,y,label\n1,10,a\n2,20,a\n", "--id.*--window"),
        ("t1,t2,t3\n1.5,2,3.5\n4.5,5,6.5\n", "Name it with --label"),
        ("t1,t2,label\n1,2,a\n3,4,\n", "Sequence 2 has no label"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        train_classifier(path, tmp_path / "model")


def test_a_model_remembers_the_columns_that_training_was_given(channels_bundle, tmp_path):
    model = load(copy_with(channels_bundle, tmp_path, columns={"id": "trial", "time": "ms"}))
    steps = {"x": [2, 3, 1, 4], "y": [20, 30, 10, 40], "z": [0, 1, 2, 3]}
    table = pd.DataFrame({"trial": list("qrqr"), "ms": [2, 1, 1, 2], **steps, "label": "sine"})
    items = {"q": [[1, 10, 2], [2, 20, 0]], "r": [[3, 30, 1], [4, 40, 3]]}
    listed = [{"id": id, "values": values} for id, values in items.items()]
    assert model.classify(table) == model.classify(listed)


@pytest.mark.parametrize("text", ["1,2,1\n2,1,2\n", "1,1,2,1\n2,2,1,2\n"])
def test_a_models_length_tells_a_label_from_a_first_step(series_bundle, tmp_path, text):
    folder = copy_with(series_bundle, tmp_path / "m", labels=["1", "2"], min_steps=3, max_steps=3)
    (file := tmp_path / "a.csv").write_text(text)
    command("predict", folder, file, "--output", out := tmp_path / "out.json")
    listed = load(folder).classify([[1, 2, 1], [2, 1, 2]])
    assert json.loads(out.read_text())["predictions"] == listed["predictions"]


@pytest.mark.parametrize("names", [["x", "y"], ["x", "y", "speed", "load"]])
def test_a_table_that_lacks_a_channel_is_told_which_it_has(channels_bundle, names):
    table = pd.DataFrame({name: [1.5, 2, 3] for name in names})
    with pytest.raises(InputError, match=r"'x', 'y'.*It needs 3: 'x', 'y', 'z'"):
        load(channels_bundle).predict(table)
