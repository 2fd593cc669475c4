"""`seqserve demo`, with local folders in place of its downloads."""

import shutil

from seqserve.model_export import demo
from seqserve.model_export.training.starters import ShortSeriesObjective
from tests import tiny
from tests.checkpoints import save_sentence_model


def test_a_failed_download_stops_nothing_and_is_tried_again(
    series_bundle, chronos_checkpoints, tmp_path, monkeypatch
):
    models, download = tmp_path / "models", tmp_path / "download"
    for name in demo.TRAINED:
        shutil.copytree(series_bundle, models / name)
    monkeypatch.setattr(demo, "PRETRAINED", {"zero-shot": str(download)})
    monkeypatch.setattr(ShortSeriesObjective, "steps_per_epoch", 1)
    half = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(chronos_checkpoints["2"], download, ignore=half)
    tiny.command("demo", "--out", models)
    assert not list(models.glob("zero-shot/*/manifest.json"))

    shutil.copytree(chronos_checkpoints["2"], download, dirs_exist_ok=True)
    tiny.command("demo", "--out", models)
    assert list(models.glob("zero-shot/*/manifest.json"))
    assert [each.name for each in (models / "waves").iterdir()] == ["1"]


def test_the_starter_embedder_is_made_unless_there_is_another(tmp_path, monkeypatch):
    save_sentence_model(download := tmp_path / "download", after=["Dense", "Normalize"])
    monkeypatch.setattr(demo, "TRAINED", ())
    monkeypatch.setattr(demo, "PRETRAINED", {"vectors": str(download)})
    tiny.command("demo", "--out", models := tmp_path / "models")
    (models / "vectors").rename(models / "own")
    (models / "notes.txt").touch()
    tiny.command("demo", "--out", models)
    assert not (models / "vectors").exists()
