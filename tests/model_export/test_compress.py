"""`seqserve prune` and `seqserve distill`."""

import numpy as np
import pytest
import torch

import seqserve
from seqserve import InputError
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.models.text import TextClassifier, TextConfig
from seqserve.model_export.training.compress import (
    PRUNE,
    UNLABELLED,
    build_student,
    splice,
)
from seqserve.model_export.training.pruning import list_blocks, prune_into
from seqserve.runtime.bundle import open_bundle
from tests import tiny

IDS = torch.randint(50, (96, 12), generator=torch.manual_seed(0))
SEEN, UNSEEN = ({"ids": ids, "lengths": torch.full((len(ids),), 12)} for ids in IDS.split(64))


def teacher(**settings):
    torch.manual_seed(0)
    encoder = EncoderConfig(width=16, heads=4, ff_width=24, **settings)
    network = TextClassifier(TextConfig(encoder=encoder, vocabulary=50, classes=3))
    network.words.data.normal_()
    return network.eval()


def pruned(network, **sizes):
    student = build_student(network, PRUNE, {"model": {}, "encoder": sizes})
    prune_into(network, student, [SEEN])
    return student


def distance(network, student):
    with torch.no_grad():
        return (network(UNSEEN)["logits"] - student(UNSEEN)["logits"]).abs().max().item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_position": "post", "bias": False, "positions": "rotary"},
        {"merges": [1, 2], "attention": {"kind": "swin", "window": 4}},
        {"attention": {"kind": "reformer", "chunk": 4}, "conformer_taps": 3},
    ],
)
def test_the_parts_that_do_nothing_are_the_ones_removed(settings):
    network = teacher(**settings)
    for index, layer in enumerate(network.encoder.layers):
        for block in list_blocks(layer):
            if hasattr(block, "out"):
                block.out.weight.data[:, 4 * index : 4 * index + 8] = 0  # two heads
            else:
                block.down.weight.data[:, index::3] = 0
    assert distance(network, pruned(network, heads=2, ff_width=16)) < 1e-5
    assert distance(network, pruned(network, heads=1, ff_width=4)) > 1e-3


def test_refitting_makes_up_for_a_lost_unit_with_its_twin():
    network = teacher(layers=1)
    block = network.encoder.layers[0].feed_forward
    with torch.no_grad():
        block.up.weight[1:], block.up.bias[1:] = block.up.weight[0], block.up.bias[0]
    total = block.down.weight.sum(1, keepdim=True)
    found = pruned(network, ff_width=1).encoder.layers[0].feed_forward.down.weight
    torch.testing.assert_close(found, total, atol=0.03 * total.abs().max().item(), rtol=0.03)


def test_fewer_layers_keep_the_first_the_last_and_their_windows():
    network = teacher(layers=3, windows=[4, 6])
    for block in list_blocks(network.encoder.layers[1]):
        for weights in block.parameters():
            weights.data.zero_()
    student = pruned(network, layers=2)
    assert student.config.encoder.windows == (4, 0)
    assert distance(network, student) < 1e-5


def test_a_spliced_text_keeps_its_ends_and_loses_its_label():
    lengths = torch.arange(3, 13).repeat(4)
    ids = (torch.arange(12) < lengths[:, None]) * torch.arange(10, 50)[:, None]
    ids[:, 0], ids[torch.arange(40), lengths - 1] = 1, 2
    batch = {"ids": ids, "lengths": lengths, "targets": torch.ones(40, dtype=torch.int64)}
    spliced = splice(batch, np.random.default_rng(0))
    assert torch.equal(spliced["ids"].clamp(max=3), ids.clamp(max=3))
    changed = (spliced["ids"] != ids).any(1)
    assert 5 < changed.sum() < 35
    assert torch.equal(spliced["targets"] == UNLABELLED, changed)


def table(output):
    """The comparison's rows, by name."""
    return {line[:12].strip(): line[12:].split() for line in output.splitlines()[1:]}


def test_a_pruned_series_model_is_an_ordinary_bundle(series_bundle, tmp_path):
    file, out = series_bundle.with_suffix(".csv"), tmp_path / "pruned"
    flags = "--heads", 1, "--ff-width", 32, "--epochs", 3, "--test", file
    rows = table(tiny.command("prune", series_bundle, file, "--out", out, *flags))
    assert rows["heads"] == ["2", "1"] and rows["ff_width"] == ["64", "32"]
    assert float(rows["same label"][0]) >= 0.95
    assert open_bundle(out).manifest.training["teacher"]["model"] == "waves"
    assert [path.name for path in out.iterdir()] == ["1"]
    assert seqserve.load(out).task.contract == seqserve.load(series_bundle).task.contract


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
    old, new = (open_bundle(each).manifest.architecture["config"] for each in (series_bundle, out))
    assert (new["filters"], new["stem_width"]) == (0, old["stem_width"] // 2)
    assert float(rows["same label"][0]) >= 0.9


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
