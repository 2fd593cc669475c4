"""Training a series classifier: its parts, then whole runs."""

import json
import resource
import signal
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from load_tests.accuracy.generated import two_events
from load_tests.accuracy.trial import points_at_events
from seqserve import InputError, load
from seqserve.cli.main import explain
from seqserve.io.recordings import Recordings, cut_windows
from seqserve.model_export import train_classifier
from seqserve.model_export.models.series import StretchedPositions
from seqserve.model_export.training import loop
from seqserve.model_export.training.heads import fit_ridge
from seqserve.model_export.training.series.data import (
    Augmentation,
    ScaledSeries,
    SeriesData,
    SeriesTraining,
)
from seqserve.model_export.training.splits import stratified_split
from seqserve.model_export.training.starters import generate_waves, make_waves
from seqserve.model_export.training.targets import Classes
from tests.tiny import SMALL, command

NO_BANK = "[model]\nfilters = 0\n"


def labels_of(bundle, items):
    return np.array([each["label"] for each in load(bundle.folder).classify(items)["predictions"]])


def train(folder, values, labels, settings="", name="model", **options):
    np.savez(folder / "data.npz", X=values, y=labels)
    (folder / "config.toml").write_text(settings)
    return train_classifier(
        folder / "data.npz", folder / name, config=folder / "config.toml", **options
    )


def test_a_file_sorted_by_label_gets_a_stratified_split():
    targets = np.repeat([0, 1, 2, 3], [50, 30, 19, 1])
    training, validation = stratified_split(targets, 0.2, seed=0)
    assert np.bincount(targets[validation], minlength=4).tolist() == [10, 6, 4, 0]
    assert sorted([*training, *validation]) == list(range(100))


@pytest.mark.parametrize("recordings", [1, 5])
def test_no_step_of_a_recording_is_on_both_sides_of_the_split(recordings):
    rng = np.random.default_rng(0)
    whole = Recordings.from_grid(rng.normal(size=(2 * recordings, 400, 1)), list("ab" * recordings))
    windows = cut_windows(whole, 40, 10, labelled=True)
    data = SeriesData(windows)
    training, validation = data.split(0.2, seed=0)
    first, second = (
        {(windows.places[n], windows.begins[n] + step) for n in part for step in range(40)}
        for part in (training, validation)
    )
    assert first.isdisjoint(second)
    assert set(data.targets.values[validation]) == {0, 1}
    shared = {n for n, _ in first} & {n for n, _ in second}
    assert len(shared) == (2 if recordings == 1 else 0)


def test_statistics_come_from_the_training_part_alone(tmp_path):
    levels = 2.0 ** np.arange(10)  # so that a sum of them shows which ones it has
    values = levels[:, None] + np.random.default_rng(0).permuted([np.arange(-4, 5)] * 10, axis=1)
    bundle = train(tmp_path, values, [*"ab" * 5], SMALL + NO_BANK, epochs=1)
    total = 8 * bundle.manifest.contract["mean"][0]
    assert total == pytest.approx(round(total)) and round(total).bit_count() == 8


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 3))
    targets = rng.multinomial(1, softmax(logits, axis=1)).argmax(1)
    scale = Classes(targets.astype(str)).best_scale(3 * logits, np.arange(4000))
    assert scale == pytest.approx(1 / 3, rel=0.06)


def test_class_weights_move_answers_towards_a_rare_class():
    targets = np.repeat([0, 1], [190, 10])
    torch.manual_seed(0)
    rates = torch.randn(200, 3) + torch.tensor(targets)[:, None]
    classes, indices = Classes(targets.astype(str)), np.arange(200)
    head, found = torch.nn.Linear(3, 2), []
    for power in (0, 0.5, 1):
        fit_ridge(head, rates, *classes.least_squares(indices, power))
        found.append(head(rates[190:]).argmax(1).sum())
    assert found[0] < found[1] <= found[2]


def test_left_out_scores_are_not_those_of_the_fit():
    torch.manual_seed(0)
    rates, targets = torch.randn(60, 400), np.arange(60) % 2  # nothing to learn, much to memorise
    left_out = fit_ridge(head := torch.nn.Linear(400, 2), rates, np.eye(2)[targets], np.ones(60))
    assert (head(rates).argmax(1).numpy() == targets).mean() > 0.95
    assert (left_out.argmax(1) == targets).mean() < 0.65


@pytest.mark.parametrize("roughness", [0.1, 1.4])
@pytest.mark.parametrize("change", [None, "noise", "scaling", "shift", "crop", "masking"])
def test_each_augmentation_has_its_switch_and_spares_the_padding(change, roughness):
    values = [np.sin(np.arange(n, dtype=np.float32) / 3)[:, None] + 5 for n in (60, 80) * 8]
    batch = ScaledSeries(values, np.zeros(16, int)).batch(np.arange(16))
    off = dict.fromkeys(("noise", "scaling", "shift", "crop", "masking"), 0)
    config = SeriesTraining(**off | ({change: 0.2} if change else {}))
    changed = Augmentation(config, np.ones(1), roughness)(batch, np.random.default_rng(0))
    assert torch.allclose(changed["values"], batch["values"], atol=1e-5) == (change is None)
    for row, length in zip(changed["values"], changed["lengths"], strict=True):
        assert row[:length].min() > 3 and not row[length:].any()


def test_learned_positions_stretch_to_each_rows_length():
    positions = StretchedPositions(rows=3, width=2)
    added, table = positions(torch.zeros(2, 5, 2), torch.tensor([3, 5])), positions.table
    torch.testing.assert_close(added[0, :3], table)
    torch.testing.assert_close(added[1, ::2], table)
    torch.testing.assert_close(added[1, 1], table[:2].mean(0))


def test_the_starter_model_tells_sine_from_square(tmp_path):
    bundle, (values, labels) = make_waves(tmp_path / "waves"), generate_waves(1000, seed=1)
    assert bundle.manifest.precision == "int8"
    assert (labels_of(bundle, values) == labels).mean() >= 0.99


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


def test_an_interrupted_refit_resumes_to_the_same_weights(tmp_path, monkeypatch):
    arguments = tmp_path, *generate_waves(20, seed=0), SMALL + "[model]\nfilters = 16"
    whole, update, updates = train(*arguments, "whole", epochs=4), loop.TrainingState.update, []

    def counted(run, batches):
        updates.append(update(run, batches))
        if len(updates) == 4:  # 2 are before the refit
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(loop.TrainingState, "update", counted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        train(*arguments, epochs=4)
    signal.signal(signal.SIGINT, previous)
    resumed = train(*arguments, epochs=4)
    assert len(updates) == 6
    name = "weights.safetensors"
    assert resumed.manifest.checksums[name] == whole.manifest.checksums[name]
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["1"]


def test_training_from_a_bundle_keeps_what_it_knew(series_bundle, tmp_path):
    values, labels = generate_waves(21, seed=0)
    settings = NO_BANK + "[training]\nlearning_rate = 1e-9"
    bundle = train(
        tmp_path, values, [*labels[:-1], "other"], settings, base=series_bundle, epochs=1
    )
    assert bundle.manifest.contract["mean"] == list(load(series_bundle).task.contract.mean)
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
