"""A certificate as a scikit-learn estimator."""

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from pacjax import priors
from pacjax.analysis import analyze
from pacjax.comparison import compare
from pacjax.data.frames import as_pandas
from pacjax.data.named import is_named

if TYPE_CHECKING or importlib.util.find_spec("sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import multiclass, validation
else:  # `from pacjax import *` must work without it

    def _needs_the_extra(*_: Any, **__: Any) -> None:
        raise ImportError("CertifiedClassifier needs scikit-learn: pip install 'pacjax[sklearn]'.")

    ClassifierMixin = type("ClassifierMixin", (), {"__new__": _needs_the_extra})
    BaseEstimator = object

_RULES = ("vote", "single")
_NOT_FOR_ANALYZE = ("prior", "rule")


class CertifiedClassifier(ClassifierMixin, BaseEstimator):
    """`analyze` for pipelines and cross-validation, with a bound on the error of ``predict``.

    The bound is void if an earlier step of a pipeline was fitted on the same rows, as a scaler or
    PCA is: pass a DataFrame instead, which is scaled safely. A search over K settings must pay with
    ``delta`` divided by K; a dict of priors does so by itself.

    Args:
        prior: As for `analyze`, by default ``priors.linear()``; or a dict, as for `compare`, of
            which the tightest is kept.
        rule: What predicts: the majority ``"vote"``, which is usually more accurate, or the
            ``"single"`` draw, whose bound has no factor of two.

    The other arguments are those of `analyze`.

    Attributes:
        bound_: With probability 1 − ``delta``, at least the true error of ``predict``.
        result_: The `Result`. Its ``bound`` is on the average error of its draws.
    """

    def __init__(
        self,
        prior: Any = None,
        *,
        delta: float = 0.05,
        effort: float = 1.0,
        rule: str = "vote",
        tolerance: float | str = "auto",
        classes: Any = None,
        method: str = "auto",
        prior_fraction: float = 0.0,
        optimizer: Any = None,
        seed: int = 0,
        progress: bool = False,
        max_seconds: float | None = None,
    ) -> None:
        self.prior, self.delta, self.effort, self.rule = prior, delta, effort, rule
        self.tolerance, self.classes, self.method = tolerance, classes, method
        self.prior_fraction, self.optimizer, self.seed = prior_fraction, optimizer, seed
        self.progress, self.max_seconds = progress, max_seconds

    def fit(self, X: Any, y: Any) -> Self:
        if self.rule not in _RULES:
            raise ValueError(f"rule must be one of {_RULES}, but is {self.rule!r}.")
        if isinstance(X := as_pandas(X), pd.DataFrame) or is_named(X):  # pacjax reads these itself
            validation.validate_data(self, X, y, skip_check_array=True)
            y = validation.column_or_1d(y, warn=True)
        else:
            X, y = validation.validate_data(self, X, y, allow_nd=True)
        multiclass.check_classification_targets(y)
        if self.classes is None and len(np.unique(y)) < 2:
            raise ValueError("y has one class. List every possible label in classes=.")
        options = self.get_params(deep=False).items()
        given = {name: value for name, value in options if name not in _NOT_FOR_ANALYZE}
        if isinstance(self.prior, Mapping):
            result = compare(self.prior, X, y, **given).best
        else:
            result = analyze(priors.linear() if self.prior is None else self.prior, X, y, **given)
        self.result_, self.classes_ = result, result.classes
        self._single = result.single() if self.rule == "single" else None
        self.bound_ = result.vote_bound if self._single is None else self._single.bound
        return self

    def _rows(self, X: Any) -> Any:
        validation.check_is_fitted(self)
        features = self.result_._features
        if features.layout is not None:
            return X
        if features.encoder is None:
            return validation.validate_data(self, X, reset=False, allow_nd=True)
        if not isinstance(X := as_pandas(X), pd.DataFrame):
            X = pd.DataFrame(X, columns=getattr(self, "feature_names_in_", None))
        return validation.validate_data(self, X, reset=False, skip_check_array=True)

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X)
        return (self._single or self.result_).predict(rows)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Shares of the vote, which are no calibrated chances. Draws that abstain count evenly."""
        if getattr(self, "_single", None) is not None:
            return (self.predict(X)[:, None] == self.classes_).astype(float)
        rows = self._rows(X)
        shares = self.result_.predict_proba(rows)
        shares += np.maximum(1 - shares.sum(axis=1, keepdims=True), 0) / shares.shape[1]
        return shares / shares.sum(axis=1, keepdims=True)
