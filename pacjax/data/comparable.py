"""Inputs of any form as a matrix of numbers, whose rows are equal where the inputs are."""

import pickle
from typing import Any

import numpy as np
import pandas as pd

from pacjax.data.frames import as_pandas
from pacjax.data.named import is_named
from pacjax.data.sparse import as_scipy, is_sparse

# A sparse matrix is made dense up to this many cells. A larger one is projected at random.
_MOST_DENSE = 1 << 25
_NUM_PROJECTIONS = 8


def cell_codes(cells: Any) -> np.ndarray:
    """Numbers that are equal where the cells are."""
    try:
        return pd.factorize(cells)[0]
    except (TypeError, NotImplementedError):  # lists and the like have no hash
        return pd.factorize(np.array([pickle.dumps(cell) for cell in cells], object))[0]


def _column(cells: pd.Series) -> np.ndarray:
    """Numbers stay numbers, so that indicators can be told by their larger value."""
    is_number = isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf"
    return cells.to_numpy(np.float64) if is_number else cell_codes(cells)


def comparable(x: Any) -> np.ndarray:
    """Of an array, a frame, a dict of those, a sparse matrix, or a list of texts or objects."""
    if is_named(x):
        return np.hstack([comparable(part) for part in x.values()])
    x = as_scipy(x)
    if is_sparse(x):
        if x.shape[0] * x.shape[1] <= _MOST_DENSE:
            return x.toarray()
        return x @ np.random.default_rng(0).normal(size=(x.shape[1], _NUM_PROJECTIONS))
    x = as_pandas(x)
    if isinstance(x, list | tuple) and len({np.shape(row) for row in x}) > 1:
        x = pd.DataFrame({"row": x})
    if not isinstance(x, pd.DataFrame):
        array = np.asarray(x).reshape(len(x), -1)
        if array.dtype.kind in "biuf":
            return array
        x = pd.DataFrame(array).infer_objects()
    return np.column_stack([_column(cells) for _, cells in x.items()])
