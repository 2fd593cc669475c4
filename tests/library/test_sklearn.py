"""The scikit-learn estimators, by that library's own checks and in its workflows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import seqserve
from seqserve.sklearn import SequenceClassifier, SequenceRegressor
from tests import tiny

ENCODER = {"width": 16, "heads": 2, "ff_width": 16, "layers": 1}
QUICK = {
    "encoder": ENCODER,
    "model": {"filters": 256, "dilations": [1]},
    "training": {"batch_size": 512, "novelty": False},
}
CLASSIFIER = SequenceClassifier(epochs=1, config=QUICK)
REGRESSOR = SequenceRegressor(epochs=1, config=QUICK)


@parametrize_with_checks([CLASSIFIER, REGRESSOR])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def waves(count=60):
    """[items, steps, channels], and how fast each one's first channel swings."""
    rng = np.random.default_rng(0)
    speeds, X = rng.uniform(0.2, 1.2, count), rng.normal(0, 0.1, (count, 32, 2))
    X[..., 0] += np.sin(speeds[:, None] * np.arange(32) + rng.uniform(0, 6, (count, 1)))
    return X, speeds


def test_a_pipeline_is_cross_validated():
    X, speeds = waves()
    pipeline = make_pipeline(FunctionTransformer(np.negative), CLASSIFIER)
    assert cross_val_score(pipeline, X, np.where(speeds > 0.7, "fast", "slow"), cv=2).min() > 0.75


def test_a_pickled_regressor_saves_a_bundle_with_its_answers(tmp_path, capsys):
    X, speeds = waves()
    uneven = [each[: 24 + number % 8] for number, each in enumerate(X)]
    fitted = clone(REGRESSOR).fit(uneven[:45], speeds[:45])
    assert fitted.score(uneven[45:], speeds[45:]) > 0.6
    bundle = pickle.loads(pickle.dumps(fitted)).save(tmp_path / "speed")
    served = pd.DataFrame(seqserve.load(bundle.folder, precision="fp32").regress(X)["predictions"])
    np.testing.assert_allclose(served.value, fitted.predict(X), atol=1e-4)
    np.testing.assert_allclose(served.interval.tolist(), fitted.predict_interval(X), atol=1e-4)
    assert capsys.readouterr() == ("", "")


def test_texts_are_classified_with_the_callers_own_labels():
    table = tiny.reviews()
    y = np.where(table.label == "praise", 10, 9)  # as text, these sort the other way round
    config = {"encoder": ENCODER, "training": {"learning_rate": 0.01}}
    fitted = SequenceClassifier(epochs=8, config=config).fit(table.text, y)
    again = pickle.loads(pickle.dumps(fitted))
    assert again.predict(["The film was superb.", "The app was broken."]).tolist() == [10, 9]
    assert again.score(table[["text"]], y) > 0.9
    with pytest.raises(seqserve.InputError, match="It takes a string"):
        fitted.predict([[1.0, 2.0], [1.0]])
