"""scikit-learn estimators for sequences and texts. They need the `train` extra."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from seqserve.model_export.export.verify import Preview
from seqserve.model_export.training.job import Config

from .core.arrays import Array, Floats
from .core.console import silence_progress
from .evaluate.items import predict_column
from .io.arguments import as_source
from .io.cells import label_text
from .model_export.api import choose_trainer, make_job
from .model_export.export.release import describe_hold
from .model_export.training.targets import Classes, Numbers, Targets
from .runtime.bundle import Bundle

__all__ = ["SequenceClassifier", "SequenceRegressor"]


class SequenceEstimator(BaseEstimator):
    """What the classifier and the regressor share.

    `X` is [items, steps], [items, steps, channels], a list of sequences, or a list of texts.

    `epochs`, `config` and `base` are those of `train_classifier`, and None chooses as it does.
    `fit` writes nothing, and `predict` runs the fp32 graph. `save` makes a bundle to serve.
    """

    _targets: ClassVar[type[Targets]]

    def __init__(
        self,
        *,
        epochs: int | None = None,
        config: Config | None = None,
        base: str | PathLike[str] | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.epochs = epochs
        self.config = config
        self.base = base
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def save(self, out: str | PathLike[str], *, promote: bool = False) -> Bundle:
        """Adds a verified version to `out` (`MODELS/NAME`), as `seqserve train` does.

        It warns if the version is held back. With `promote`, it is served anyway.
        """
        check_is_fitted(self)
        with nullcontext() if self.verbose else silence_progress():
            bundle = self._trained.export(Path(out), promote=promote)
        if not self.verbose and (notice := describe_hold(bundle)):
            warnings.warn(notice, stacklevel=2)
        return bundle

    def _train(self, items: Sequence[Any], y: Array) -> Self:
        if len(items) < 2:
            raise ValueError(f"X has {len(items)} sample. Training takes at least two.")
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        flags = {"epochs": self.epochs, "seed": int(seed), "device": self.device}
        job = make_job(as_source((items, y)), None, self.config, self.base, {}, **flags)
        with nullcontext() if self.verbose else silence_progress():
            self._trained = choose_trainer(job, self._targets).train()
        self.model_ = Preview(self._trained.network, self._trained.task)
        return self

    def _check_items(self, X: Any, *, reset: bool = False) -> Sequence[Any]:
        """Lists the items. An array must have the steps that it had in `fit`; a list need not."""
        if not reset:
            check_is_fitted(self)
        if (listed := find_texts(X) or find_uneven_sequences(X)) is not None:
            if reset:
                for name in vars(self).keys() & {"n_features_in_", "feature_names_in_"}:
                    delattr(self, name)
            return listed
        rules = {"allow_nd": True, "dtype": np.float64, "ensure_all_finite": "allow-nan"}
        return list(validate_data(self, X, reset=reset, **rules))

    def _check_targets(self, y: Any, dtype: type | None) -> Array:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        y = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
        return np.asarray(column_or_1d(y, warn=True))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags


class SequenceClassifier(ClassifierMixin, SequenceEstimator):
    __doc__ = f"Trains as `seqserve train classifier` does.\n\n{SequenceEstimator.__doc__}"
    _targets = Classes

    def fit(self, X: Any, y: Any) -> Self:
        items, y = self._check_items(X, reset=True), self._check_targets(y, None)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y has one class. A classifier needs examples of at least two.")
        return self._train(items, y)

    def predict_proba(self, X: Any) -> Floats:
        """Gives probabilities as [items, classes], in the order of `classes_`."""
        items = self._check_items(X)
        shares = predict_column(self.model_, items, "probabilities")
        labels = self.model_.task.contract.labels
        # Training merges a rare misspelling into its class, and a `base` may know more classes.
        by_label = dict(zip(labels, shares.T, strict=True))
        names = (label_text(each).strip() for each in self.classes_.tolist())
        found = np.column_stack([by_label.get(name, np.zeros(len(items))) for name in names])
        return np.asarray(found / found.sum(1, keepdims=True))

    def predict(self, X: Any) -> Array:
        likeliest = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[likeliest])


class SequenceRegressor(RegressorMixin, SequenceEstimator):
    __doc__ = f"Trains as `seqserve train regressor` does.\n\n{SequenceEstimator.__doc__}"
    _targets = Numbers

    def fit(self, X: Any, y: Any) -> Self:
        return self._train(self._check_items(X, reset=True), self._check_targets(y, np.float64))

    def predict(self, X: Any) -> Floats:
        items = self._check_items(X)
        return predict_column(self.model_, items, "values")

    def predict_interval(self, X: Any) -> Floats:
        """Gives [items, 2]: the low and high ends, which held 90% of the validation targets."""
        values = self.predict(X)
        if (intervals := self.model_.task.contract.target.intervals(values)) is None:
            raise ValueError("There were no validation items to set an interval on.")
        return np.asarray(intervals)


def find_texts(X: Any) -> list[str] | None:
    """Finds the texts of a list, a Series or a table of one column, or else gives None."""
    if hasattr(X, "shape"):
        X = np.asarray(X)
        X = X.ravel().tolist() if X.ndim and X.shape[1:] in ((), (1,)) else None
    if not isinstance(X, list | tuple) or not any(isinstance(each, str) for each in X):
        return None
    return [each if isinstance(each, str) else "" for each in X]


def find_uneven_sequences(X: Any) -> list[Floats] | None:
    """Finds the sequences of a list or a Series that no one array holds, or else gives None."""
    nested = getattr(X, "ndim", None) == 1 and X.dtype == object
    if not (nested or isinstance(X, list | tuple)) or not all(map(np.ndim, X)):
        return None
    if not nested and len(set(map(len, X))) < 2:
        return None
    return [np.asarray(each, np.float64) for each in X]
