"""`seqserve prune` and `seqserve distill`."""

import json
from pathlib import Path

import pytest
from PIL import Image

from seqserve import InputError
from tests import tiny


def read_manifest(model):
    return json.loads((model / "1/manifest.json").read_text())


def table(output):
    """The comparison's rows, by name."""
    return {line[:12].strip(): line[12:].split() for line in output.splitlines()[1:]}


def test_a_pruned_series_model_is_an_ordinary_bundle(series_bundle, tmp_path):
    file, out = series_bundle.with_suffix(".csv"), tmp_path / "pruned"
    flags = "--heads", 1, "--ff-width", 32, "--epochs", 3, "--test", file
    rows = table(tiny.command("prune", series_bundle, file, "--out", out, *flags))
    assert rows["heads"] == ["2", "1"] and rows["ff_width"] == ["64", "32"]
    assert float(rows["same label"][0]) >= 0.95
    assert read_manifest(out)["training"]["teacher"]["model"] == "waves"
    assert [path.name for path in out.iterdir()] == ["1"]
    assert read_manifest(out)["contract"] == read_manifest(series_bundle)["contract"]


def test_a_student_learns_a_class_from_unlabelled_texts_alone(text_bundle, tmp_path):
    reviews, out = tiny.reviews(), tmp_path / "student"
    reviews[reviews["label"] == "praise"].to_csv(praise := tmp_path / "praise.csv", index=False)
    (more := tmp_path / "more.txt").write_text("\n".join(reviews["text"]))
    (config := tmp_path / "narrow.toml").write_text("[encoder]\nwidth = 16\nff_width = 32\n")
    flags = "--unlabelled", more, "--config", config, "--test", text_bundle.with_suffix(".csv")
    rows = table(tiny.command("distill", text_bundle, praise, "--out", out, "--epochs", 12, *flags))
    assert rows["width"] == ["32", "16"]
    assert float(rows["accuracy"][1]) >= 0.95


def test_a_series_student_has_a_smaller_stem_and_no_bank(series_bundle, tmp_path):
    file, out = series_bundle.with_suffix(".csv"), tmp_path / "student"
    flags = "--epochs", 25, "--test", file
    rows = table(tiny.command("distill", series_bundle, file, "--out", out, *flags))
    old, new = (read_manifest(each)["architecture"]["config"] for each in (series_bundle, out))
    assert (new["filters"], new["stem_width"]) == (0, old["stem_width"] // 2)
    assert float(rows["same label"][0]) >= 0.9


@pytest.mark.parametrize("method", ["prune", "distill"])
def test_an_image_classifier_is_made_smaller(method, tmp_path):
    teacher, out = Path(__file__).parents[1] / "released/format-2/image", tmp_path / "small"
    for place, label in enumerate(read_manifest(teacher)["contract"]["labels"]):
        (folder := tmp_path / "pictures" / label).mkdir(parents=True)
        for shade in range(4):
            Image.new("RGB", (20, 20), (200 * place, 60 * shade, 0)).save(folder / f"{shade}.png")
    rows = table(tiny.command(method, teacher, folder.parent, "--out", out, "--epochs", 1))
    assert rows["heads"] == ["2", "1"]
    assert tiny.command("predict", out, folder.parent).count(".png,") == 8


def test_mistakes_are_named_before_any_training(text_bundle, chronos_bundle, tmp_path):
    file, out = text_bundle.with_suffix(".csv"), tmp_path / "out"
    tiny.reviews().replace("praise", "good").to_csv(other := tmp_path / "other.csv", index=False)
    (config := tmp_path / "config.toml").write_text("[model]\nvocabulary = 100\n")
    for arguments, message in [
        (("prune", text_bundle, file, "--heads", 3), "heads is 3, and the model has only 2"),
        (("prune", text_bundle, file, "--test", other), "has the labels.*good"),
        (("distill", text_bundle, file, "--config", config), "`vocabulary` stays"),
        (("distill", chronos_bundle, file), "is a forecaster"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny.command(*arguments, "--out", out)
    assert not out.exists()
