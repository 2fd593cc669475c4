"""Training a series classifier."""

import json
import resource
import tomllib
from itertools import product
from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest

from load_tests.accuracy.generated import two_events
from load_tests.accuracy.trial import points_at_events
from seqserve import InputError, load
from seqserve.cli.main import explain
from seqserve.model_export import train_classifier
from tests.tiny import SMALL, command

NO_BANK = "[model]\nfilters = 0\n"
WORDS = list(map("".join, product(ascii_lowercase, repeat=3)))


def generate_waves(count, seed):
    """Noisy sine and square waves [count, 64] with a period of 16, and their labels."""
    rng = np.random.default_rng(seed)
    waves = np.sin(2 * np.pi * (np.arange(64) / 16 + rng.random((count, 1))))
    waves[1::2] = np.sign(waves[1::2])
    labels = ["square" if index % 2 else "sine" for index in range(count)]
    return (waves + rng.normal(0, 0.2, waves.shape)).round(2), labels


def labels_of(bundle, items):
    return np.array([each["label"] for each in load(bundle.folder).classify(items)["predictions"]])


def train(folder, values, labels, settings="", name="model", **options):
    np.savez(folder / "data.npz", X=values, y=labels)
    (folder / "config.toml").write_text(settings)
    return train_classifier(
        folder / "data.npz", folder / name, config=folder / "config.toml", **options
    )


def test_statistics_come_from_the_training_part_alone(tmp_path):
    levels = 2.0 ** np.arange(10)  # so that a sum of them shows which ones it has
    values = levels[:, None] + np.random.default_rng(0).permuted([np.arange(-4, 5)] * 10, axis=1)
    bundle = train(tmp_path, values, [*"ab" * 5], SMALL + NO_BANK, epochs=1)
    total = 8 * bundle.manifest.contract["mean"][0]
    assert total == pytest.approx(round(total)) and round(total).bit_count() == 8


def test_two_distant_events_are_learned_and_explained(tmp_path):
    bundle = train(
        tmp_path, *two_events(300, seed=0), "[model]\nfilters = 0\nstem_width = 32\n", epochs=12
    )
    values, classes = two_events(100, seed=1)
    assert (labels_of(bundle, values) == classes.astype(str)).mean() >= 0.97
    answers = load(bundle.folder).classify(values[:20], explain=True)["predictions"]
    assert sum(map(points_at_events, answers)) >= 18


def test_gunpoint_from_the_command_line(data, tmp_path):
    train_file, test_file = (data / f"series/GunPoint/GunPoint_{n}.ts" for n in ("TRAIN", "TEST"))
    out = tmp_path / "gun"
    printed = command(
        "train", "classifier", train_file, "--test", test_file, "--out", out, "--epochs", 20
    )
    scores = json.loads(command("evaluate", out, test_file, "--json"))
    assert scores["accuracy"] >= 0.9
    assert f"{scores['accuracy']:.4f}" in printed
    training = load(out).bundle.manifest.training
    assert (training["items"], training["validation"]["items"]) == (50, 10)


@pytest.mark.parametrize(
    "settings",
    [
        'norm_position = "post"\npositions = "learned"\n[model]\nstem = "patch"\nfilters = 16',
        '[model]\nstem = "step"\npooling = "mean"\nfilters = 0\n[training]\nvalidation = 0',
        "[model]\nstride = 3\nfilters = 16\n[training]\nmixed_precision = true\naccumulation = 2",
    ],
)
def test_other_settings_export_verified_graphs_for_unequal_lengths(tmp_path, settings):
    values = np.random.default_rng(0).normal(size=(12, 30, 14))
    values[::2, 17:] = np.nan
    bundle = train(tmp_path, values, np.arange(12) % 3, SMALL + settings, epochs=2)
    assert bundle.manifest.graphs[0].error < 1e-4
    given, config = tomllib.loads(SMALL + settings), bundle.manifest.architecture["config"]
    assert given["model"].items() <= config.items()
    assert given["encoder"].items() <= config["encoder"].items()


def test_one_example_a_class_is_enough(tmp_path):
    values, labels = generate_waves(2, seed=0)
    assert labels_of(train(tmp_path, values, labels, SMALL, epochs=30), values).tolist() == labels


def test_empty_sequences_and_a_constant_channel_leave_the_loss_finite(tmp_path, capsys):
    values, labels = generate_waves(20, seed=0)
    values = np.stack([values, np.full_like(values, 5000)], -1)
    values[3], values[4, 10:20] = np.nan, np.nan
    training = train(tmp_path, values, labels, SMALL + NO_BANK, epochs=2).manifest.training
    assert "Leaving out 1 sequence(s) with no values: '4'" in capsys.readouterr().err
    assert training["items"] == 19
    assert all(np.isfinite(each["train_loss"]) for each in training["history"])


def test_training_from_a_bundle_keeps_what_it_knew(series_bundle, tmp_path):
    values, labels = generate_waves(21, seed=0)
    settings = NO_BANK + "[training]\nlearning_rate = 1e-9"
    bundle = train(
        tmp_path, values, [*labels[:-1], "other"], settings, base=series_bundle, epochs=1
    )
    assert bundle.manifest.contract["mean"] == load(series_bundle).bundle.manifest.contract["mean"]
    assert (labels_of(bundle, values) == labels).mean() > 0.8


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["a"] * 30, {}, "at least two"),
        (np.linspace(0, 1, 30), {}, "measurements or ids"),
        ([0, 1] * 15, {"settings": "[model]\nstemm = 1"}, "no setting `stemm`"),
        ([0, 1] * 15, {"settings": "[model]\nclasses = 9"}, "cannot be set"),
        ([0, 1] * 15, {"base": "some/encoder"}, "not a series classifier's bundle"),
    ],
)
def test_mistakes_are_named_before_training(tmp_path, labels, options, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, np.ones((30, 8)), labels, **options)
    assert not (tmp_path / "model").exists()


def test_a_data_frame_and_a_dict_stand_for_the_two_files(tmp_path):
    values, labels = generate_waves(12, seed=0)
    table = pd.DataFrame(values).add_prefix("t").assign(label=labels)
    config = {"model": {"filters": 0}, "encoder": {"layers": 1}}
    manifest = train_classifier(table, tmp_path / "m", config=config, epochs=1).manifest
    assert manifest.architecture["config"]["encoder"]["layers"] == 1
    assert (manifest.training["file"], manifest.training["items"]) == ("a data frame", 10)


def test_a_full_disk_gives_a_message_and_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            train(tmp_path, *generate_waves(8, seed=0), SMALL + NO_BANK, epochs=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in explain(raised.value)
    assert not list((tmp_path / "model").iterdir())


@pytest.mark.parametrize("kind", ["texts", "series"])
def test_a_test_file_without_labels_is_refused_before_training(tmp_path, kind):
    values, labels = generate_waves(20, seed=0)
    texts = {
        "text": [f"a {label} wave of {word}" for label, word in zip(labels, WORDS, strict=False)]
    }
    table = pd.DataFrame(texts if kind == "texts" else values).add_prefix("my ")
    table.to_csv(test := tmp_path / "test.csv", index=False)
    table.assign(label=labels).to_csv(file := tmp_path / "train.csv", index=False)
    flags = ["--label", "label", "--epochs", 1] + ["--from", "scratch"] * (kind == "texts")
    with pytest.raises(InputError, match="label"):
        command("train", "classifier", file, "--test", test, "--out", tmp_path / "m", *flags)
    assert not (tmp_path / "m").exists()


def problems(tmp_path, values, labels, *flags):
    np.savez(file := tmp_path / "data.npz", X=values, y=labels)
    (config := tmp_path / "small.toml").write_text(SMALL + "[model]\nstem_width = 16")
    printed = command(
        "train", "classifier", file, "--out", tmp_path / "m", "--check", "--config", config, *flags
    )
    assert not (tmp_path / "m").exists()
    lines = (line.removeprefix("PROBLEM ") for line in printed.splitlines() if "PROBLEM" in line)
    return dict(line.split(": ", 1) for line in lines)


def test_the_check_passes_good_data_and_names_each_fault(tmp_path):
    values, labels = generate_waves(20, seed=0)
    assert problems(tmp_path, values, labels) == {}
    values = np.stack([values, np.ones_like(values)], -1)
    np.savez(test := tmp_path / "test.npz", X=values[2:4], y=labels[2:4])
    found = problems(tmp_path, values, ["sien", *labels[1:]], "--test", test)
    assert "= 3" in found.pop("Duplicates across splits")
    assert found == {"Constant channels": "'channel_2'", "Classes with under 3 items": "'sien'"}
    found = problems(tmp_path, np.ones((8, 6)), labels[:8])
    assert found.keys() >= {"Constant predictions", "Overfitting a tiny subset"}
    assert "Equal items with different labels" in found


@pytest.mark.parametrize("kind", ["texts", "series"])
def test_repeated_items_with_random_labels_score_as_chance(tmp_path, capsys, kind):
    rng = np.random.default_rng(0)
    if kind == "texts":
        table = pd.DataFrame({"text": list(map(" ".join, rng.choice(WORDS, (150, 6))))})
    else:
        table = pd.DataFrame(rng.normal(size=(150, 24))).add_prefix("t")
    table = pd.concat([table.assign(label=rng.choice(["keep", "drop"], 150))] * 4)
    (config := tmp_path / "c.toml").write_text(SMALL)
    training = train_classifier(table, tmp_path / "m", config=config, epochs=4).manifest.training
    assert training["validation"]["accuracy"] < 0.8 and training["copies"] == 450
    assert "450 of the 600 items are copies" in capsys.readouterr().err
