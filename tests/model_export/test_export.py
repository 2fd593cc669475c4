import json
import shutil

import pytest

import seqserve
from tests import tiny


def test_export_adds_a_version_and_says_what_it_checked(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    tiny.command("export", model)
    tiny.command("export", model, "--data", text_bundle.with_suffix(".csv"))
    trained, kept, checked = (
        seqserve.load(model, version=version).bundle.manifest for version in "123"
    )
    assert [each.scores for each in kept.graphs] == [each.scores for each in trained.graphs]
    assert (kept.checked_on, checked.checked_on) == ("data", "data")
    assert checked.graphs[1].scores["items"] == len(tiny.reviews())
    assert "AttentionBlockV1" in checked.graphs[1].operators


def test_export_keeps_fp32_where_data_chose_it(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    choice = {"precision": "fp32", "precision_reason": "with INT8, accuracy falls"}
    file = model / "1/manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | choice))
    tiny.command("export", model)
    loaded = seqserve.load(model, device="cpu")
    assert (loaded.bundle.version, loaded.session.precision) == ("2", "fp32")
    assert loaded.bundle.manifest.precision_reason == choice["precision_reason"]


def test_an_embedder_is_checked_against_fp32_on_data(request, tmp_path):
    stored = request.config.rootpath / "tests/released/format-2/embedder"
    model = shutil.copytree(stored, tmp_path / "model")
    tiny.reviews().to_csv(file := tmp_path / "texts.csv", index=False)
    tiny.command("export", model, "--data", file)
    bundle = seqserve.load(model).bundle
    fp32, int8 = (each.scores["cosine_to_fp32"] for each in bundle.manifest.graphs[:2])
    assert (bundle.version, fp32) == ("2", pytest.approx(1))
    assert 0.9 < int8 < fp32
