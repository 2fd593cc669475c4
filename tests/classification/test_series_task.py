"""A trained series classifier's answers."""

import json

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError, load
from seqserve.cli.output import describe_scores
from seqserve.encoder.classify import CLASSIFY, ClassifyOptions
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.export.kinds import make_framing
from seqserve.model_export.export.verify import run_framed
from seqserve.runtime.plan import BATCH_TOKENS, collate
from tests.tiny import command

SINE = np.sin(2 * np.pi * np.arange(64) / 16 + 0.3)


@pytest.fixture(scope="module")
def model(series_bundle):
    return load(series_bundle)


def answers(model, items, **options):
    return model.classify(items, **options)["predictions"]


@pytest.mark.parametrize(("batch", "steps"), [(1, 7), (3, 20), (5, 29)])
def test_fp32_agrees_with_torch_at_other_shapes(series_bundle, batch, steps):
    model, rng = load(series_bundle, precision="fp32"), np.random.default_rng(0)
    inputs = collate(model.task.first_rows([rng.normal(size=steps - n) for n in range(batch)]))
    expected = run_framed(load_network(model.bundle), make_framing(model.task), inputs)["logits"]
    np.testing.assert_allclose(model.session.run(inputs)["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_answer_does_not_depend_on_its_batch(series_bundle, precision):
    model, item = load(series_bundle, precision=precision), SINE[:37] + np.sign(SINE[:37]) / 2
    (alone,) = answers(model, [item])
    beside = answers(model, [np.tile(SINE, 8), item, 1000 * SINE])[1]
    assert beside["label"] == alone["label"]
    assert beside["probabilities"] == pytest.approx(alone["probabilities"], abs=1e-6)


def test_every_form_of_an_item_gets_the_same_answer(channels_bundle):
    model, steps = load(channels_bundle), np.column_stack([SINE, 0.9 * SINE, 1.1 * SINE])
    table = pd.DataFrame(steps, columns=["x", "y", "z"])
    named = {"values": table[["z", "x", "y"]].to_dict("list")}
    first, *others = answers(model, [steps, steps.tolist(), table, named])
    assert first["label"] == "sine"
    assert others == [first] * 3
    with pytest.raises(InputError, match=r"sequences\[1\].*1 channel.*takes 3"):
        model.classify([steps, SINE])


@pytest.mark.parametrize(
    "item", [[0.0] * 96, [5000.0] * 96, [1.0], 1e9 + 10 * SINE, 1e-300 * SINE, 1e99 * SINE]
)
def test_odd_values_get_a_finite_answer(model, item):
    (answer,) = answers(model, [item], explain=True)
    assert sum(answer["probabilities"].values()) == pytest.approx(1)
    json.dumps(answer, allow_nan=False)


@pytest.mark.parametrize(
    ("item", "message"), [([None] * 9, "every value is missing"), ([1e308, -1e308, 1e308], "limit")]
)
def test_unusable_values_are_refused_by_item(model, item, message):
    with pytest.raises(InputError, match=rf"sequences\[1\].*{message}"):
        model.classify([SINE, item])


def test_gaps_and_cuts_are_reported(model):
    limit = model.task.contract.step_limit
    long = np.resize(SINE, limit + 1)
    items = [[1, None, 3] * 20, [1, 2, 3] * 20, long, long[:-1]]
    gap, line, cut, fits = answers(model, items, window=False)
    assert gap["warnings"].pop(0) == "20 missing value(s) were filled in."
    assert gap == line
    assert "Truncated" in cut["warnings"][0]
    assert cut["probabilities"] == fits["probabilities"]
    with pytest.raises(InputError, match="Cut it into shorter items"):
        model.classify([long], truncate=False)


def test_drift_is_the_mean_in_training_z_scores(model):
    contract = model.task.contract
    inputs = model.task.parse([[contract.mean[0] + 3 * contract.std[0]] * 64])
    seen = model.answer(CLASSIFY, inputs, ClassifyOptions()).observations()
    assert seen.drift == pytest.approx([3])


def test_an_explanation_covers_the_item_in_small_runs(model):
    item, sizes = np.tile(SINE, 10), []
    plan = model.plan(CLASSIFY, model.task.parse([item]), ClassifyOptions(explain=True))
    while plan.rows:
        sizes.append(plan.rows.tokens)
        plan.step(model.run_graph, plan.rows.count)
    (answer,) = plan.result().records()
    spans = answer.pop("importance")
    assert sum(sizes) == plan.cost > BATCH_TOKENS >= max(sizes)
    assert [span["start"] for span in spans] + [640] == [0] + [span["end"] for span in spans]
    assert [answer] == answers(model, [item])


def test_scores_do_not_depend_on_the_batch_size(model, series_bundle):
    table = pd.read_csv(series_bundle.with_suffix(".csv"))
    items = [each.value.tolist() for _, each in table.groupby("id")]
    together = answers(model, items)
    assert len(together) == 40
    assert together == [answers(model, [item])[0] for item in items]


def test_predict_labels_a_recording_window_by_window(series_bundle, tmp_path):
    np.save(path := tmp_path / "long.npy", np.concatenate([SINE, np.sign(SINE), SINE]))
    command(
        "predict",
        series_bundle,
        path,
        "--window",
        64,
        "--stride",
        64,
        "--output",
        tmp_path / "out.csv",
    )
    table = pd.read_csv(tmp_path / "out.csv")
    assert table["id"].tolist() == ["0-64", "64-128", "128-192"]
    assert table["label"].tolist() == ["sine", "square", "sine"]


def test_large_scores_are_printed_in_full_and_in_line():
    header, row, _ = describe_scores({"mse": 1.755e14, "baselines": {"naive": {"mse": 0.5}}}).split(
        "\n"
    )
    assert row.split() == ["mse", "175,500,000,000,000", "0.5000"]
    assert len(header) == len(row)


@pytest.mark.parametrize("options", [{}, {"top_k": 1, "min_confidence": 1}, {"window": 16}])
def test_a_lone_item_gets_the_answer_that_it_gets_in_a_list(model, options):
    noise = np.random.default_rng(0).normal(size=64)
    usual = [SINE, SINE.astype(np.float32), SINE[::-1, None], SINE.tolist(), 1e6 + 1e4 * noise]
    others = [SINE[:3], np.tile(SINE, 3), [*SINE.tolist(), None], SINE > 0, np.c_[SINE, SINE]]
    items, options = [*usual, *others, SINE * 1e200], options | {"on_error": "skip"}
    assert [bool(model.task.encode_usual(each)) for each in items] == [True] * 5 + [False] * 6
    together = [answers(model, [item, SINE], **options)[0] for item in items]
    assert [answers(model, [item], **options)[0] for item in items] == together
    assert "unlike the training data" in together[4]["warnings"][-1]
