"""The routines behind scores and intervals, against worked examples and references."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as reference

from seqserve.evaluate import metrics
from seqserve.evaluate.compare import find_interval
from seqserve.evaluate.metrics import FORECAST_METRICS, LabelRows, NumberRows, Totals


def forecasts(actual):
    deciles = np.arange(8.0, 17)[:, None] * np.ones(len(actual))
    return NumberRows(np.array(actual), deciles[4], deciles[5], deciles, deciles[::8], scale=4.0)


def pool(rows):
    (totals := Totals(FORECAST_METRICS)).add(rows)
    return totals.pool()


def test_forecast_scores_match_a_worked_example():
    expected = {"mse": 34, "mae": 5, "mase": 1.25, "smape": (400 / 22 + 50) / 2, "coverage": 0.5}
    expected |= {"wape": 10 / 30, "bias": -6 / 30, "pinball": 36 / 18, "wql": 2 * 36 / 9 / 30}
    expected |= {"mean_mse": 29, "mean_bias": -4 / 30}
    assert pool(forecasts([10, np.nan, 20])) == pytest.approx(expected)


def test_a_score_that_no_row_defines_is_none():
    scores = pool(replace(forecasts([0.0, 0.0]), scale=np.nan))
    assert (scores["mase"], scores["wape"], scores["mae"]) == (None, None, 12)


def test_groups_add_up_over_pieces_and_a_weight_repeats_one():
    totals = Totals(FORECAST_METRICS, 3)
    totals.add(forecasts([10, np.nan, 20]), np.array([0, 1, 2]))
    totals.add(forecasts([3.0]), np.array([0]))
    np.testing.assert_allclose(totals.by_group()["mae"], [5.5, np.nan, 8])
    assert totals.pool(np.array([1.0, 5, 2])) == pytest.approx(pool(forecasts([10.0, 3, 20, 20])))


@pytest.mark.parametrize("weighted", [False, True])
def test_scores_of_items_agree_with_scikit_learn(weighted):
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=200) * 1.0 if weighted else None
    actual, shares = rng.integers(4, size=200), rng.dirichlet([1, 1, 1, 0.01], 200).clip(1e-9)
    shares /= shares.sum(1, keepdims=True)
    classes = LabelRows("abcd", actual, shares.argmax(1), shares)
    assert metrics.log_loss(classes) == pytest.approx(reference.log_loss(actual, shares))
    for rows in (classes, LabelRows("abcd", *(rng.random((2, 200, 4)) < 0.4))):
        pair, given = (rows.actual, rows.predicted), {"sample_weight": weights}
        expected = [reference.f1_score(*pair, average=each, **given) for each in ("macro", "micro")]
        expected.append(reference.accuracy_score(*pair, **given))
        found = metrics.macro_f1, metrics.micro_f1, metrics.accuracy
        assert [each(rows, weights) for each in found] == pytest.approx(expected)
    pair = rng.normal(size=(2, 200))
    assert metrics.score_errors(NumberRows(*pair), weights) == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(*pair, sample_weight=weights),
            "mae": reference.mean_absolute_error(*pair, sample_weight=weights),
        }
    )


@pytest.mark.parametrize("clusters", [6, 40])
def test_an_interval_holds_the_truth_about_95_times_in_100(clusters):
    rng, held = np.random.default_rng(0), []
    for sample in rng.normal(size=(600, clusters)):
        low, high = find_interval(
            sample.mean(), rng.choice(sample, (400, clusters)).mean(1), clusters
        )
        held.append(low <= 0 <= high)
    assert 0.92 < np.mean(held) < 0.98
    assert find_interval(1.0, np.ones(400), 4) is None
