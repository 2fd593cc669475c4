"""The training loop, watched through torch's own hook on every optimizer."""

import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from seqserve import InputError
from seqserve.model_export import train_classifier, train_forecaster
from seqserve.sklearn import SequenceClassifier
from tests import tiny
from tests.classification.test_training import generate_waves
from tests.model_export.test_train_text import word_salads

WAVES = generate_waves(20, seed=0)
ENCODER = {"width": 16, "heads": 2, "ff_width": 16, "layers": 1}
PLAIN = {"batch_size": 4, "novelty": False, "refit": False, "average": 0}


def configure(dropout=0, **training):
    return {
        "model": {"filters": 0, "stem_width": 8, "dilations": [1]},
        "encoder": ENCODER | {"dropout": dropout},
        "training": PLAIN | training,
    }


def join(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


@contextmanager
def watch_updates(at=None, event=None):
    """Records every update, and the `final` weights. `event` happens in update number `at`."""
    run, trained = SimpleNamespace(rates=[], weights=[], gradients=[]), []

    def note(optimizer, *_):
        trained[:] = (each for group in optimizer.param_groups for each in group["params"])
        run.rates.append(optimizer.param_groups[0]["lr"])
        run.weights.append(join(trained))
        run.gradients.append(join(each.grad for each in trained if each.grad is not None))
        if len(run.rates) == at:
            event()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with register_optimizer_step_post_hook(note):
            yield run
    finally:
        signal.signal(signal.SIGINT, previous)
    run.final = join(trained) if trained else None


def fit(config, data=WAVES):
    with watch_updates() as run:
        SequenceClassifier(config=config).fit(*data)
    return run


def train(out, config, data=WAVES, **stop):
    with watch_updates(**stop) as run:
        run.manifest = train_classifier(data, out, config=config).manifest
    run.history = run.manifest.training["history"]
    run.checksum = run.manifest.checksums["weights.safetensors"]
    return run


@pytest.mark.parametrize(("schedule", "late"), [("cosine", 0.146), ("linear", 0.25), ("step", 0.1)])
def test_schedules_warm_up_and_decay(schedule, late):
    run = fit(configure(schedule=schedule, warmup=0.2, epochs=5, validation=0, learning_rate=1e-3))
    factors = [1e3 * run.rates[update] for update in (0, 2, 5, 20)]
    assert len(run.rates) == 25 and factors == pytest.approx([0.2, 0.6, 1, late], abs=1e-3)


@pytest.mark.parametrize("words", [4, 400])  # so many are too large to store, and are recomputed
def test_accumulated_batches_equal_one_large_batch(words):
    data = list(map(" ".join, word_salads(30, words))), [0, 1] * 15  # 6 are held out
    one, several = (
        fit({"encoder": ENCODER | {"dropout": 0}, "training": {"epochs": 3} | sizes}, data)
        for sizes in ({"batch_size": 24}, {"batch_size": 6, "accumulation": 4})
    )
    assert len(one.gradients) == 3
    torch.testing.assert_close(several.gradients, one.gradients)


def test_mixed_precision_learns_too(tmp_path):
    settings = {"epochs": 15, "batch_size": 16, "learning_rate": 0.05, "label_smoothing": 0}
    mixed = train(tmp_path, configure(mixed_precision=True, **settings))
    assert mixed.history[-1]["train_loss"] < 0.05 * mixed.history[0]["train_loss"]
    assert not torch.equal(mixed.final, fit(configure(**settings)).final)


def test_early_stopping_restores_the_best_weights(tmp_path):
    noise = np.random.default_rng(0).normal(size=(20, 16)), WAVES[1]
    run = train(tmp_path, configure(epochs=30, patience=2, learning_rate=0.02), noise)
    best = run.manifest.training["best_epoch"]
    assert best == 1 + np.argmin([each["loss"] for each in run.history])
    assert len(run.history) == best + 2 < 30
    assert torch.equal(run.final, run.weights[4 * best - 1])


def test_the_last_updates_are_averaged():
    run = fit(configure(epochs=1, validation=0, average=0.6))
    torch.testing.assert_close(run.final, sum(run.weights[2:5]) / 3)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    ("event", "error", "at", "refit", "left"),
    [
        (interrupt, KeyboardInterrupt, 14, True, 4),  # 8 updates are before the refit
        (interrupt, KeyboardInterrupt, 8, False, 8),  # at the end of an epoch
        (crash, MemoryError, 11, False, 6),
    ],
)
def test_a_stopped_run_ends_as_if_it_had_never_stopped(
    tmp_path, monkeypatch, event, error, at, refit, left
):
    config, out = configure(dropout=0.2, epochs=4, average=0.8, refit=refit), tmp_path / "model"
    config["model"]["filters"] = 16
    with monkeypatch.context() as patch, pytest.raises(error):
        if event is crash:  # so that each update seems to take long enough to be saved
            patch.setattr(time, "monotonic", iter(range(0, 10**6, 60)).__next__)
        train(out, config, at=at, event=event)
    assert {path.suffix for path in out.iterdir()} == {".safetensors"}  # and so no pickle
    resumed, whole = train(out, config), train(tmp_path / "whole", config)
    assert len(resumed.rates) == left
    assert (resumed.checksum, resumed.history) == (whole.checksum, whole.history)
    assert [path.name for path in out.iterdir()] == ["1"]


def stop_half_way(out):
    with pytest.raises(KeyboardInterrupt):
        train(out, configure(epochs=2), at=4, event=interrupt)


def test_other_settings_do_not_resume_and_clear_the_earlier_checkpoint(tmp_path):
    stop_half_way(tmp_path)
    assert len(train(tmp_path, configure(epochs=2, seed=1)).rates) == 8
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_damaged_checkpoint_is_reported_and_passed_over(tmp_path, capsys, kept):
    stop_half_way(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert torch.equal(train(tmp_path, configure(epochs=2)).final, fit(configure(epochs=2)).final)
    assert "is damaged" in capsys.readouterr().err


def test_a_diverging_run_says_what_to_do(tmp_path):
    with pytest.raises(InputError, match=r"not finite.*Lower `learning_rate`"):
        train_forecaster(
            tiny.sales(), tmp_path, horizon=6, config={"training": {"learning_rate": 1e30}}
        )


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_explained(tmp_path):
    with pytest.raises(InputError, match="--device cpu"):
        train_forecaster(tiny.sales(), tmp_path, horizon=6, device="cuda")


@pytest.mark.parametrize(
    ("rate", "problems"),
    [(1e-2, []), (1e-9, ["Overfitting a tiny subset"]), (1e30, ["Non-finite gradients"])],
)
def test_the_check_finds_a_model_that_cannot_learn(tmp_path, rate, problems):
    tiny.sales(60).to_csv(file := tmp_path / "sales.csv", index=False)
    (config := tmp_path / "c.toml").write_text(f"[training]\nlearning_rate = {rate}")
    flags = "--out", tmp_path / "m", "--horizon", 6, "--config", config, "--check"
    lines = tiny.command("train", "forecaster", file, *flags).splitlines()
    assert [line[8:].split(":")[0] for line in lines if line.startswith("PROBLEM")] == problems
