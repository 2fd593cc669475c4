"""What training reads from a source when no model guides it, value by value.

No answer shows these values, so the tests call the readers themselves.
"""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import wavfile

from seqserve import InputError
from seqserve.io.cells import split_labels
from seqserve.io.labelled import read_for_training, read_recordings
from seqserve.io.options import Body, Expected, Reading
from seqserve.io.texts import holds_text, read_labelled_texts
from tests.classification.samples import ARFF, LONG, TS, save_recording

ONE_CHANNEL = [("a", [[1.5], [2], [3]]), ("b", [[4], [5.5]])]
TWO_CHANNELS = [("a", [[1, 10], [2, 20]]), ("b", [[3, 30], [4, 40]])]
SETS = [["a", "b, c"], [], ["a"]]


def read(path):
    return read_for_training(path, Reading())


def list_examples(source, **reading):
    source = Body(source.encode()) if isinstance(source, str) else source
    found = read_for_training(source, Reading(**reading, stride=reading.get("window")))
    return [(label, each.tolist()) for label, each in zip(found.labels, found.arrays, strict=True)]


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
    assert list_examples(text) == ONE_CHANNEL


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
    assert list_examples(text, **reading) == TWO_CHANNELS


def test_cells_that_hold_lists(tmp_path):
    table = pd.DataFrame({"label": ["a", "b"], "signal": [[1.5, 2, 3], [4, 5.5]]})
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    assert (
        list_examples(table)
        == list_examples(tmp_path / "a.jsonl")
        == list_examples(tmp_path / "a.parquet")
        == ONE_CHANNEL
    )


@pytest.mark.parametrize(
    ("columns", "sets"),
    [
        ({"label": ["1,0", None, "1"]}, [["1", "0"], [], ["1"]]),
        ({"tags": ["a | b", "", "a; a"]}, [["a", "b"], [], ["a"]]),
        ({"labels": SETS}, SETS),
        ({"a": [1, 0, 1], "b, c": [1.0, None, 0.0]}, SETS),
        ({"a": [True, False, True], "b, c": ["x", "", ""], "author": ["p", "q", "r"]}, SETS),
    ],
)
def test_each_way_to_write_labels(tmp_path, columns, sets):
    table = pd.DataFrame({"text": ["one text", "another", "a third"], **columns})
    table.to_csv(tmp_path / "t.csv", index=False)
    for source in (table, tmp_path / "t.csv"):
        found = read_labelled_texts(source, Reading(), multi_label=True)
        assert list(map(split_labels, found.labels)) == sets


def test_series_are_not_taken_for_text():
    table = b"when,label,x\n2024-01-01 10:00,walking up,1\n2024-01-01 11:00,walking up,2\n"
    assert not holds_text(Body(table), Reading())


def test_training_reads_the_train_part_of_an_npz_that_has_both(tmp_path):
    parts = {"X_train": np.ones((2, 5)), "y_train": [0, 1], "X_test": np.ones((1, 5))}
    np.savez(path := tmp_path / "a.npz", **parts, y_test=[1])
    assert len(read(path)) == 2


def same(first, second):
    assert first.labels.tolist() == second.labels.tolist()
    for a, b in zip(first.arrays, second.arrays, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [*(f"GunPoint_TRAIN.{each}" for each in ("arff", "tsv", "txt")), "BasicMotions_TRAIN.arff"],
)
def test_every_archive_format_gives_the_same_examples(data, name):
    stem = name.partition(".")[0]
    same(read(data / "formats/other" / name), read(next(data.glob(f"series/*/{stem}.ts"))))


@pytest.mark.parametrize("shape", [(4, 20, 3), (4, 3, 20)])
def test_npz_takes_either_order_of_steps_and_channels(tmp_path, shape):
    np.savez(path := tmp_path / "a.npz", X=np.ones(shape), y=[1.0, 2.0, 1.0, 2.0])
    assert (found := read(path)).labels.tolist() == list("1212")
    assert [each.shape for each in found.arrays] == [(20, 3)] * 4


def test_recordings_at_two_sample_rates_take_the_first(tmp_path):
    save_recording(tmp_path / "a/1.wav", np.zeros(10))
    wavfile.write(tmp_path / "a/2.wav", 16000, np.zeros(10, np.int16))
    found = read(tmp_path)
    assert (list(map(len, found.arrays)), found.sample_rate) == ([10, 5], 8000)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for suffix in (".wav", ".mat", ".npy"):
        save_recording(folder / f"a{suffix}", np.arange(8) / 8)
    np.savez(folder / "a.npz", X=np.ones((2, 3)), y=[0, 1])
    (folder / "a.ts").write_text(TS)
    (folder / "a.arff").write_text(ARFF)
    (folder / "a.csv").write_text("id,time,x,label\na,1,2,p\na,2,3,p\nb,1,4,q\nb,2,,q\n")
    return folder


@pytest.mark.parametrize("suffix", [".ts", ".arff", ".csv", ".npz", ".npy", ".wav"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(place=st.floats(0, 1), cut=st.integers(0, 9), patch=st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(samples, suffix, place, cut, patch):
    whole = (samples / f"a{suffix}").read_bytes()
    start = int(place * len(whole))
    (path := samples / f"damaged{suffix}").write_bytes(whole[:start] + patch + whole[start + cut :])
    with suppress(InputError):
        for piece in read_recordings(path, Reading(), Expected()):
            assert piece.values.ndim == 2 and not np.isinf(piece.values).any()


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(["0", "1", "0.0", "1.0"], "0101"), (["true", "False", "true", "TRUE"], ["true", "False"])],
)
def test_one_label_spelled_two_ways_is_one_class(labels, classes):
    rows = "".join(f"{label},0.5,1.5,2.5\n" for label in labels)
    assert {label for label, _ in list_examples(f"label,t1,t2,t3\n{rows}")} == set(classes)
