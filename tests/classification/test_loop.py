"""The training loop, on a line through some points."""

import signal

import pytest
import torch
from torch import nn

from seqserve import InputError
from seqserve.core.record import Record
from seqserve.model_export import train_forecaster
from seqserve.model_export.models.network import Network
from seqserve.model_export.training import loop
from seqserve.model_export.training.job import TrainingConfig
from seqserve.model_export.training.loop import rate_factor
from seqserve.model_export.training.trainer import check_learning
from tests import tiny

POINTS = torch.linspace(-1, 1, 32)[:, None]


class Line(Network):
    kind, config = "line", Record()

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Dropout(dropout), nn.Linear(8, 1))

    def forward(self, inputs):
        return {"y": self.layers(inputs["x"])}

    def emit(self, graph):
        raise NotImplementedError


class Points(loop.Objective):
    """`event` happens before the loss of batch number `at`."""

    def __init__(self, size=8, scores=None, at=None, event=None):
        self.size, self.steps_per_epoch = size, len(POINTS) // size
        self.scores, self.at, self.event = scores, at, event
        self.calls, self.seen = 0, []

    def batches(self, rng):
        return ({"x": x} for x in POINTS[rng.permutation(len(POINTS))].split(self.size))

    def loss(self, network, batch):
        self.calls += 1
        if self.calls == self.at:
            self.event()
        return (network(batch)["y"].float() - 3 * batch["x"]).square().mean()

    def validate(self, network):
        self.seen.append(weights(network))
        return self.scores and {"loss": self.scores[len(self.seen) - 1]}


def weights(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def trained(objective, checkpoint=None, dropout=0.0, **settings):
    network, config = (
        Line(dropout),
        TrainingConfig(**{"epochs": 5, "learning_rate": 0.1} | settings),
    )
    history = loop.fit(network, objective, config, checkpoint)
    return weights(network), history


@pytest.mark.parametrize(("schedule", "late"), [("cosine", 0.146), ("linear", 0.25), ("step", 0.1)])
def test_schedules_warm_up_and_decay(schedule, late):
    config = TrainingConfig(schedule=schedule, warmup=0.2)
    factors = [rate_factor(step, 100, config) for step in (0, 9, 20, 80)]
    assert factors == pytest.approx([0.05, 0.5, 1, late], abs=1e-3)


def test_accumulated_batches_equal_one_large_batch():
    torch.testing.assert_close(trained(Points(4), accumulation=4)[0], trained(Points(16))[0])


def test_mixed_precision_learns_too():
    mixed, history = trained(Points(), mixed_precision=True)
    assert history.epochs[-1]["train_loss"] < 0.05 * history.epochs[0]["train_loss"]
    assert not torch.equal(mixed, trained(Points())[0])


def test_early_stopping_restores_the_best_weights():
    objective = Points(scores=[3, 1, 2, 2, 0])
    final, history = trained(objective, patience=2)
    assert (len(history.epochs), history.best_epoch) == (4, 2)
    assert torch.equal(final, objective.seen[1])


def test_the_last_updates_are_averaged():
    trained(plain := Points(32))
    torch.testing.assert_close(trained(Points(32), average=0.6)[0], sum(plain.seen[2:]) / 3)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    ("event", "error"),
    [(lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt), (crash, MemoryError)],
)
def test_a_stopped_run_ends_as_if_it_had_never_stopped(tmp_path, monkeypatch, event, error):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0 if event is crash else 1000)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    settings = {"dropout": 0.2, "average": 0.8}
    with pytest.raises(error):
        trained(Points(at=11, event=event), tmp_path, **settings)
    signal.signal(signal.SIGINT, previous)
    resumed, history = trained(rest := Points(), tmp_path, **settings)
    whole, whole_history = trained(Points(), **settings)
    assert rest.calls in (9, 10)
    assert torch.equal(resumed, whole)
    assert history == whole_history


def test_other_settings_do_not_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    with pytest.raises(MemoryError):
        trained(Points(at=11, event=crash), tmp_path)
    trained(other := Points(), tmp_path, seed=1)
    assert other.calls == 20


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_damaged_resume_file_is_reported_and_passed_over(tmp_path, capsys, kept):
    whole = trained(Points(), tmp_path)[0]
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert torch.equal(trained(Points(), tmp_path)[0], whole)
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
    [(0.1, []), (1e-9, ["Overfitting a tiny subset"]), (1e30, ["Non-finite gradients"])],
)
def test_the_check_finds_a_model_that_cannot_learn(rate, problems):
    findings = check_learning(Line(), Points(), TrainingConfig(learning_rate=rate))
    assert [each.subject for each in findings if each.advice] == problems
