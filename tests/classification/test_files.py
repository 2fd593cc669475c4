"""Archive files, arrays and folders of recordings."""

import json
import shutil

import numpy as np
import pytest

from seqserve import InputError, load
from seqserve.model_export import train_classifier
from tests.classification.samples import ARFF, TS, copy_with, save_recording
from tests.tiny import command


def backtest(bundle, path, known, **flags):
    """Scores a file on a copy of a model that knows one label, so others keep their spelling."""
    copy = copy_with(bundle, path.parent / "copy", labels=[known, "unused"])
    return load(copy, precision="fp32").backtest(path, **flags)


def assert_holds(bundle, path, labels, items, **flags):
    """Checks a file's labels, and that its sequences get to the bit the answers of `items`."""
    found = backtest(bundle, path, labels[0], **flags)
    listed = load(bundle, precision="fp32").classify(items)["predictions"]
    assert found["actual"].tolist() == labels
    assert found["confidence"].tolist() == [each["confidence"] for each in listed]
    return found


def test_ts_with_channels_gaps_and_unequal_lengths(channels_bundle, tmp_path):
    text = TS.replace(":up", ":0,1,0,2:up").replace(":down", ":2,0:down")
    (path := tmp_path / "a.ts").write_text("\ufeff# a note\r\n" + text.replace("\n", "\r\n"))
    items = [[[1, 5, 0], [2, 6, 1], [None, 7, 0], [4, 8, 2]], [[1, 3, 2], [2, 4, 0]]]
    assert_holds(channels_bundle, path, ["up", "Down"], items)


def test_colons_inside_timestamps(series_bundle, data, tmp_path):
    path = shutil.copy(data / "formats/ts/UnitTestTimeStamps_TRAIN.ts", tmp_path / "a.ts")
    assert backtest(series_bundle, path, "1")["actual"].tolist() == ["1", "1", "2", "2"]
    command("predict", series_bundle, path, "--output", out := tmp_path / "out.json")
    warnings = [each["warnings"][0] for each in json.loads(out.read_text())["predictions"]]
    assert [each.partition(",")[0] for each in warnings] == ["It has 4 steps"] * 4


def test_arff_with_a_gap_and_a_quoted_label(series_bundle, tmp_path):
    (path := tmp_path / "a.arff").write_text(ARFF)
    assert_holds(series_bundle, path, ["p", "q r"], [[1, 2], [None, 4]])


@pytest.mark.parametrize(
    "data",
    [
        "0,2,'5%' % the first\n3,0,q % it's the last",
        "{1 2}\n{0 3, 2 q}",
        "{1 2, 2 '5%'}, {4}\n3, 0, \"q\", {0.5}",
    ],
)
def test_arff_with_comments_ranges_weights_and_sparse_lines(series_bundle, tmp_path, data):
    (path := tmp_path / "a.arff").write_text(
        "@relation x % a note\n@attribute a numeric % volts\n@attribute 'b %' REAL [0,9]\n"
        f"@attribute c {{'5%', q}} % the class\n@data % follows\n{data}\n"
    )
    assert_holds(series_bundle, path, ["5%", "q"], [[0, 2], [3, 0]])


def test_a_regression_file_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="regression file"):
        train_classifier(data / "formats/ts/Covid3Month_TRAIN.ts", tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TS.replace("7,8", "x,8"), "Line 4.*Write a number"),
        (TS.replace("7,8", "inf,8"), "Line 4.*infinite"),
        (TS.replace(":up", ""), "Line 4.*header's labels"),
        (TS.replace("1,2:3,4", "1,2"), "Sequence 2 has 1 channel"),
        (TS.replace("@data\n", ""), "before `@data`"),
        (TS.split("1,2")[0], "no sequences"),
    ],
)
def test_a_broken_ts_file_is_explained(tmp_path, text, message):
    (path := tmp_path / "a.ts").write_text(text)
    with pytest.raises(InputError, match=message):
        train_classifier(path, tmp_path / "model")


def test_a_model_reads_the_test_part_of_an_npz_that_has_both(series_bundle, tmp_path):
    parts = {"X_train": np.ones((2, 5)), "y_train": [0, 1], "X_test": [[1, 2, 0, 2, 1]]}
    np.savez(path := tmp_path / "a.npz", **parts, y_test=[1])
    assert_holds(series_bundle, path, ["1"], parts["X_test"])


def test_a_pickle_in_an_npz_is_not_loaded(tmp_path):
    np.savez(path := tmp_path / "a.npz", X=np.array([[1], [1, 2]], object), y=[0, 1])
    with pytest.raises(InputError, match="Save plain arrays"):
        train_classifier(path, tmp_path / "model")


@pytest.mark.parametrize("suffix", [".wav", ".mat", ".npy", ".csv"])
def test_a_folder_of_recordings_is_cut_into_windows(series_bundle, tmp_path, suffix):
    signal, folder = np.arange(-50, 50) / 64, tmp_path / "data"
    for label in ("good", "worn"):
        save_recording(folder / label / f"a{suffix}", signal)
    (folder / "good" / f"._a{suffix}").write_text("left by a Mac")
    (folder / "good" / "README.txt").write_text("Recorded on the bench.")
    labels, starts = ["good"] * 3 + ["worn"] * 3, [0, 30, 60] * 2
    items = [signal[start : start + 40] for start in starts]
    found = assert_holds(series_bundle, folder, labels, items, window=40, stride=30)
    ids = [f"{label}/a{suffix}:{n}-{n + 40}" for label, n in zip(labels, starts, strict=True)]
    assert found["id"].tolist() == ids
