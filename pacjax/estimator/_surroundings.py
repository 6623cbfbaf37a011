"""What scikit-learn did to the rows before the estimator got them.

A step of a pipeline is told nothing of the steps before it, or of a search around it. They are
found on the call stack, where each is the ``self`` of a call to ``fit``.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, ParameterGrid, RandomizedSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags

from pacjax.data.arrays import evenly_spaced
from pacjax.data.frames import as_pandas
from pacjax.data.named import take_rows

# This many rows are also transformed one at a time.
_NUM_ALONE = 8
# Of a row's largest value: what another order of summation in float32 can explain.
_ROUNDING = 1e-4


class Surroundings(NamedTuple):
    doubt: str | None
    """Why the inputs may have been made from these very rows; None if they cannot have been."""
    num_choices: int
    """The settings among which searches choose, on these rows."""
    comes_from_texts: bool
    """Whether a pipeline made the inputs from texts, in which a word may rightly give the label."""


def _callers(estimator: Any) -> Iterator[tuple[Any, Any]]:
    """Each other estimator that has a method at work, with the rows that it was given."""
    found: dict[int, tuple[Any, Any]] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, BaseEstimator) and owner is not estimator:
                earlier = found.get(id(owner), (None, None))[1]
                found[id(owner)] = owner, frame.f_locals.get("X", earlier)
        frame = frame.f_back
    yield from found.values()


def _learns(step: Any) -> bool:
    """Unless it is known not to."""
    if step is None or isinstance(step, str | FrozenEstimator):
        return False
    if isinstance(step, Pipeline):
        return any(_learns(inner) for _, inner in step.steps)
    if isinstance(step, FeatureUnion):
        return any(_learns(inner) for _, inner in step.transformer_list)
    if isinstance(step, ColumnTransformer):
        # A function that picks the columns would look at the rows.
        picks = any(callable(columns) for _, _, columns in step.transformers)
        inner = [step.remainder, *(each for _, each, _ in step.transformers)]
        return picks or any(map(_learns, inner))
    is_sampler = hasattr(step, "fit_resample")
    return is_sampler or not isinstance(step, BaseEstimator) or get_tags(step).requires_fit


def _cells(row: Any) -> pd.Series:
    dense = row.toarray() if sparse.issparse(row) else as_pandas(row)
    return pd.Series(np.asarray(dense).ravel())


def _are_alike(alone: Any, among_others: Any) -> bool:
    if sparse.issparse(alone) and sparse.issparse(among_others):
        slack = _ROUNDING * abs(among_others).max()
        return alone.shape == among_others.shape and abs(alone - among_others).max() <= slack
    first = _cells(alone)
    second = _cells(among_others)
    if len(first) != len(second):
        return False
    numbers = [pd.to_numeric(each, errors="coerce").astype(np.float64) for each in (first, second)]
    slack = _ROUNDING * np.nan_to_num(numbers[1].abs().max())
    is_close = np.isclose(numbers[0], numbers[1], 0, slack)
    return bool((is_close | (first.astype(str) == second.astype(str)) | second.isna()).all())


def maps_each_row_alone(transform: Callable[[Any], Any], x: Any, transformed: Any) -> bool:
    """Whether a few rows come out the same by themselves as they did in ``transformed``."""
    num_rows = np.shape(transformed)[0]
    rows = np.unique(evenly_spaced(num_rows, _NUM_ALONE))[:, None]
    with np.errstate(all="ignore"):
        return all(
            _are_alike(transform(take_rows(x, row)), take_rows(transformed, row)) for row in rows
        )


def _doubt_about(pipeline: Pipeline, x: Any) -> str | None:
    for name, step in pipeline.steps[:-1]:
        if _learns(step):
            return f"the pipeline's step {name!r} was fitted on the same rows"

    def transform(rows: Any) -> Any:
        for _, step in pipeline.steps[:-1]:
            rows = rows if step is None or isinstance(step, str) else step.transform(rows)
        return rows

    try:
        is_by_row = maps_each_row_alone(transform, x, transform(x))
    except Exception:  # a user's function may raise anything on a single row
        is_by_row = False
    return (
        None if is_by_row else "a step of the pipeline maps a row otherwise alone than in a batch"
    )


def _are_texts(x: Any) -> bool:
    is_flat = isinstance(x, list | tuple) or getattr(x, "ndim", None) == 1
    return is_flat and isinstance(next(iter(x), None), str)


def surroundings(estimator: Any) -> Surroundings:
    """Call it from ``fit``."""
    doubt = None
    num_choices = 1
    comes_from_texts = False
    for owner, x in _callers(estimator):
        if isinstance(owner, Pipeline):
            doubt = doubt or _doubt_about(owner, x)
            comes_from_texts |= _are_texts(x)
        elif isinstance(owner, GridSearchCV):
            num_choices *= len(ParameterGrid(owner.param_grid))
        elif isinstance(owner, RandomizedSearchCV):
            num_choices *= owner.n_iter
        else:
            name = type(owner).__name__
            doubt = doubt or f"it was fitted inside {name}, which may have made or picked its rows"
    return Surroundings(doubt, num_choices, comes_from_texts)
