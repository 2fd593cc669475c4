"""The layouts of a classifier's table."""

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError
from seqserve.io.labelled import read_for_training, read_recordings
from seqserve.io.options import Body, Expected, Reading
from seqserve.model_export import train_classifier

ONE_CHANNEL = [("a", [[1.5], [2], [3]]), ("b", [[4], [5.5]])]
TWO_CHANNELS = [("a", [[1, 10], [2, 20]]), ("b", [[3, 30], [4, 40]])]
LONG = "id,time,x,y,label\nq,2,2,20,a\nr,1,3,30,b\nq,1,1,10,a\nr,2,4,40,b\n"


def read(source, expected=None, **reading):
    source = Body(source.encode()) if isinstance(source, str) else source
    if expected is None:
        found = read_for_training(source, Reading(**reading, stride=reading.get("window")))
        return [
            (label, each.tolist()) for label, each in zip(found.labels, found.arrays, strict=True)
        ]
    (found,) = read_recordings(source, Reading(**reading), expected)
    spans = zip(found.labels, found.starts, found.stops, strict=True)
    return [(label, found.values[start:stop].tolist()) for label, start, stop in spans]


@pytest.mark.parametrize(
    "text",
    [
        "a\t1.5\t2\t3\nb\t4\t5.5\tNaN\n",
        "t1,t2,t3,label\n1.5,2,3,a\n4,5.5,,b\n",
        "Class;t1;t2;t3\r\na;1,5;2;3\r\nb;4;5,5;\r\n",
        ",id,0,1,2,target\n0,p,1.5,2,3,a\n1,q,4,5.5,,b\n",
        "subject,t1,t2,t3,kind\n7.5,1.5,2,3,a\n8.5,4,5.5,,b\n",
        "id,value,label\n1,1.5,a\n1,2,a\n1,3,a\n2,4,b\n2,5.5,b\n",
    ],
)
def test_layouts_of_one_channel(text):
    assert read(text) == ONE_CHANNEL


@pytest.mark.parametrize(
    ("text", "reading"),
    [
        (LONG, {}),
        (
            LONG.replace(",1,", ",2024-01-09,", 2)
            .replace("q,2,", "q,2024-01-10,")
            .replace("r,2,", "r,2024-01-10,"),
            {},
        ),
        (
            LONG.replace("id,time", "trial,ms").replace("label", "move"),
            {"id": "trial", "time": "ms"},
        ),
        ("who,n,x,y,label\nA,1,1,10,a\nA,1,2,20,a\nA,2,3,30,b\nA,2,4,40,b\n", {"id": "who,n"}),
        ("x_1,x_2,y_1,y_2,label\n1,2,10,20,a\n3,4,30,40,b\n", {}),
        ("x,y,label\n1,10,a\n2,20,a\n3,30,b\n4,40,b\n", {"window": 2}),
    ],
)
def test_layouts_of_two_channels(text, reading):
    assert read(text, **reading) == TWO_CHANNELS


def test_cells_that_hold_lists(tmp_path):
    table = pd.DataFrame({"label": ["a", "b"], "signal": [[1.5, 2, 3], [4, 5.5]]})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    assert read(table) == read(tmp_path / "a.jsonl") == read(tmp_path / "a.parquet") == ONE_CHANNEL


def test_a_model_remembers_the_columns_that_training_was_given():
    expected = Expected(labelled=False, channels=("x", "y"), columns={"id": "trial", "time": "ms"})
    assert read(LONG.replace("id,time", "trial,ms"), expected) == TWO_CHANNELS


@pytest.mark.parametrize("text", ["1,2,1\n2,1,2\n", "1,1,2,1\n2,2,1,2\n"])
def test_a_models_length_tells_a_label_from_a_first_step(text):
    found = read(text, Expected(labelled=False, channels=("value",), labels=("1", "2"), steps=3))
    assert [np.ravel(values).tolist() for _, values in found] == [[1, 2, 1], [2, 1, 2]]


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
