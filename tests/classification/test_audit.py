import io

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError
from tests import tiny
from tests.checkpoints import save_sentence_model
from tests.classification.test_label_sets import complaints


def audit(table, folder, *flags):
    table.to_csv(file := folder / "data.csv", index=False)
    return pd.read_csv(io.StringIO(tiny.command("audit", file, *flags)))


@pytest.mark.parametrize("pretrained", [False, True])
def test_wrong_labels_of_texts_come_first(tmp_path, pretrained):
    table = tiny.reviews()
    base = save_sentence_model(tmp_path / "e", corpus=list(table.text)) if pretrained else "scratch"
    table.loc[[3, 50], "label"] = "complaint"
    found = audit(table, tmp_path, "--from", base)
    assert len(found) == len(table) and found.doubt.is_monotonic_decreasing
    assert set(found.row[:2]) == {5, 52}  # below the header, counted from 1
    assert set(found.text[:2]) == set(table.text[[3, 50]])
    assert list(found.suggested[:2]) == ["praise", "praise"]


def test_a_missing_label_of_several_comes_first(tmp_path):
    table = complaints()
    table.loc[7, "label"] = "late;rude"
    first = audit(table, tmp_path, "--from", "scratch", "--multi-label").iloc[0]
    assert (first.row, first.label, first.suggested) == (9, "late|rude", "broken|late|rude")


def test_wrong_labels_of_series_come_first(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    waves = np.sin(np.arange(40) * (0.3 + 0.4 * labels[:, None]) + 6 * rng.random((60, 1)))
    table = pd.DataFrame(waves + rng.normal(0, 0.2, waves.shape)).add_prefix("t")
    labels[[10, 30]] = 2
    table.assign(label=labels).to_csv(file := tmp_path / "data.csv", index=False)
    tiny.command("audit", file, "--output", tmp_path / "doubts.jsonl")
    assert set(pd.read_json(tmp_path / "doubts.jsonl", lines=True).id[:2]) == {11, 31}
    with pytest.raises(InputError, match="would replace the input"):
        tiny.command("audit", file, "--output", file)


def test_a_recording_with_the_wrong_label_has_the_most_doubtful_windows(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(12) % 2
    waves = np.sin(np.arange(120) * (0.3 + 0.6 * labels[:, None])) + rng.normal(0, 0.3, (12, 120))
    labels[4] = 1
    np.savez(file := tmp_path / "data.npz", X=waves, y=labels)
    found = pd.read_csv(io.StringIO(tiny.command("audit", file, "--window", 40, "--stride", 40)))
    assert list(found.id[:3]) == [5] * 3 and set(found.start[:3]) == {0, 40, 80}
