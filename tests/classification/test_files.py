"""Archive files, arrays and folders of recordings."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat, wavfile

from seqserve import InputError
from seqserve.io.labelled import read_for_training, read_recordings
from seqserve.io.options import Expected, Reading
from seqserve.model_export import train_classifier

TS = "@problemName x\n@classLabel true up Down\n@data\n1,2,?,4:5,6,7,8:up\n1,2:3,4:down\n"
ARFF = "@relation x\n@attribute a numeric\n@attribute b real\n@attribute c {p,'q r'}\n@data\n"
ARFF += "1,2,p\n?,4,'q r'\n"


def read(path, **reading):
    return read_for_training(path, Reading(**reading))


def same(first, second):
    assert first.labels.tolist() == second.labels.tolist()
    for a, b in zip(first.arrays, second.arrays, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_ts_with_channels_gaps_and_unequal_lengths(tmp_path):
    (path := tmp_path / "a.ts").write_text("\ufeff# a note\r\n" + TS.replace("\n", "\r\n"))
    first, second = (found := read(path)).arrays
    np.testing.assert_array_equal(first.T, [[1, 2, np.nan, 4], [5, 6, 7, 8]])
    assert (second.shape, *found.labels) == ((2, 2), "up", "Down")


def test_arff_with_a_gap_and_a_quoted_label(tmp_path):
    (path := tmp_path / "a.arff").write_text(ARFF)
    found = read(path)
    assert found.labels.tolist() == ["p", "q r"]
    np.testing.assert_array_equal(found.arrays[1][:, 0], [np.nan, 4])


@pytest.mark.parametrize(
    "data",
    [
        "0,2,'5%' % the first\n3,0,q % it's the last",
        "{1 2}\n{0 3, 2 q}",
        "{1 2, 2 '5%'}, {4}\n3, 0, \"q\", {0.5}",
    ],
)
def test_arff_with_comments_ranges_weights_and_sparse_lines(tmp_path, data):
    (path := tmp_path / "a.arff").write_text(
        "@relation x % a note\n@attribute a numeric % volts\n@attribute 'b %' REAL [0,9]\n"
        f"@attribute c {{'5%', q}} % the class\n@data % follows\n{data}\n"
    )
    assert (found := read(path)).labels.tolist() == ["5%", "q"]
    assert [each[:, 0].tolist() for each in found.arrays] == [[0, 2], [3, 0]]


def test_colons_inside_timestamps(data):
    found = read(data / "formats/ts/UnitTestTimeStamps_TRAIN.ts")
    assert [each.shape for each in found.arrays] == [(4, 1)] * 4
    assert found.labels.tolist() == ["1", "1", "2", "2"]


def test_a_regression_file_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="regression file"):
        train_classifier(data / "formats/ts/Covid3Month_TRAIN.ts", tmp_path)


@pytest.mark.parametrize(
    "name",
    [*(f"GunPoint_TRAIN.{each}" for each in ("arff", "tsv", "txt")), "BasicMotions_TRAIN.arff"],
)
def test_every_archive_format_gives_the_same_examples(data, name):
    stem = name.partition(".")[0]
    same(read(data / "formats/other" / name), read(next(data.glob(f"series/*/{stem}.ts"))))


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


@pytest.mark.parametrize("shape", [(4, 20, 3), (4, 3, 20)])
def test_npz_takes_either_order_of_steps_and_channels(tmp_path, shape):
    np.savez(path := tmp_path / "a.npz", X=np.ones(shape), y=[1.0, 2.0, 1.0, 2.0])
    assert (found := read(path)).labels.tolist() == list("1212")
    assert [each.shape for each in found.arrays] == [(20, 3)] * 4


def test_a_model_reads_the_test_part_of_an_npz_that_has_both(tmp_path):
    parts = {"X_train": np.ones((2, 5)), "y_train": [0, 1], "X_test": np.ones((1, 5))}
    np.savez(path := tmp_path / "a.npz", **parts, y_test=[1])
    assert len(read(path)) == 2
    assert len(next(read_recordings(path, Reading(), Expected(labels=("0", "1"))))) == 1


def test_a_pickle_in_an_npz_is_not_loaded(tmp_path):
    np.savez(path := tmp_path / "a.npz", X=np.array([[1], [1, 2]], object), y=[0, 1])
    with pytest.raises(InputError, match="Save plain arrays"):
        train_classifier(path, tmp_path / "model")


def save_recording(path, signal):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".wav":
        wavfile.write(path, 8000, (signal * 32768).astype(np.int16))
    elif path.suffix == ".mat":
        savemat(path, {"X105_DE_time": signal[:, None], "X105RPM": 1797})
    elif path.suffix == ".npy":
        np.save(path, signal)
    else:
        rows = np.column_stack([np.arange(len(signal)) / 8000, signal])
        np.savetxt(path, rows, delimiter=",", header="time,level", comments="")


@pytest.mark.parametrize("suffix", [".wav", ".mat", ".npy", ".csv"])
def test_a_folder_of_recordings_is_cut_into_windows(tmp_path, suffix):
    signal = np.arange(-50, 50) / 64
    for label in ("good", "worn"):
        save_recording(tmp_path / label / f"a{suffix}", signal)
    (tmp_path / "good" / f"._a{suffix}").write_text("left by a Mac")
    (tmp_path / "good" / "README.txt").write_text("Recorded on the bench.")
    found = read(tmp_path, window=40, stride=30)
    assert list(zip(found.labels, found.begins, strict=True)) == [
        (label, start) for label in ("good", "worn") for start in (0, 30, 60)
    ]
    assert found.ids[1] == f"good/a{suffix}:30-70"
    np.testing.assert_array_equal(found.arrays[1][:, 0], signal[30:70])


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
