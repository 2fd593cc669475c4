import json
import shutil

import pytest

import seqserve
from seqserve import InputError


@pytest.fixture
def model(text_bundle, tmp_path):
    return shutil.copytree(text_bundle, tmp_path / "model")


def test_the_newest_version_is_the_highest_number(model):
    for name in ("9", "10", "notes"):
        shutil.copytree(model / "1", model / name)
    assert seqserve.load(model).bundle.version == "10"
    assert seqserve.load(model, version=9).bundle.version == "9"
    assert seqserve.load(model / "9").bundle.version == "9"
    with pytest.raises(InputError, match=r"It has 1, 9, 10\."):
        seqserve.load(model, version=2)


@pytest.mark.parametrize("name", ["cpu-int8.onnx", "cpu-int8.weights", "tokenizer.json"])
def test_a_changed_or_missing_file_is_named(model, name):
    file = model / "1" / name
    file.write_bytes(file.read_bytes() + b" ")
    with pytest.raises(InputError, match=f"{name} does not match"):
        seqserve.load(model, precision="int8")
    file.unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        seqserve.load(model, precision="int8")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade seqserve"),
        ({"kind": "video_classifier"}, "Upgrade seqserve"),
        ({"contract": {}}, "cannot be read"),
        ({"graphs": 3}, "cannot be read"),
    ],
)
def test_a_manifest_that_this_release_cannot_read(model, change, message):
    file = model / "1" / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        seqserve.load(model)
