"""Cells that each hold a vector, such as an embedding: as a list, an array, or the text of one."""

import collections
import re
from typing import Any

import numpy as np
import pandas as pd

from pacjax.data.cells import is_text_without

_BRACKETED = re.compile(r"\s*[\[({](.*)[\])}]\s*", re.DOTALL)
_OPENING = re.compile(r"[\[({]")
_SEPARATORS = str.maketrans(",;[]", "    ")
# NumPy prints a long array with this in place of its middle.
_ELLIPSIS = "..."
# A column holds vectors if this share of its filled cells are vectors of one length.
_MOST = 0.9


def is_nested(cell: Any) -> bool:
    return isinstance(cell, list | tuple | set | dict) or getattr(cell, "ndim", 0) > 0


def holds_nested(cells: pd.Series) -> bool:
    if cells.dtype.kind != "O":
        return False
    given = cells.to_numpy(object)
    return pd.api.types.infer_dtype(given) != "string" and any(map(is_nested, given))


def as_vector(cell: Any) -> np.ndarray | None:
    """The cell's numbers, flattened; None if it holds anything else."""
    if isinstance(cell, str):
        found = _BRACKETED.fullmatch(cell)
        words = found[1].translate(_SEPARATORS).split() if found else []
        # "(5)" is a negative number, and "(0, 5]" a category from pandas.cut.
        is_interval = len(words) == 2 and cell.strip()[0] + cell.strip()[-1] in ("(]", "[)")
        if len(words) < 2 or is_interval:
            return None
        cell = words
    elif not is_nested(cell):
        return None
    try:
        return np.asarray(cell, np.float64).ravel()
    except (TypeError, ValueError):
        return None


def usual_size(cells: pd.Series) -> int | None:
    """The length of the column's vectors; None if it is no column of vectors."""
    if cells.dtype.kind != "O" or cells.dtype == "category":
        return None
    given = cells.to_numpy(object)
    filled = given[~pd.isna(given)]
    if is_text_without(filled, _OPENING):
        return None
    sizes: collections.Counter[int | None] = collections.Counter()
    for cell in filled:
        if isinstance(cell, str) and _ELLIPSIS in cell:
            _check_not_shortened(cell, str(cells.name))
        vector = as_vector(cell)
        if vector is None or len(vector):
            sizes[None if vector is None else len(vector)] += 1
    size, count = (sizes.most_common(1) or [(None, 0)])[0]
    return size if count >= _MOST * sizes.total() else None


def _check_not_shortened(cell: str, name: str) -> None:
    if as_vector(cell.replace(_ELLIPSIS, " ")) is not None:
        raise ValueError(
            f"Column {name!r} holds vectors that were printed with '...' in place of most of their "
            "numbers. Save the table as Parquet, or turn each vector into a list first."
        )


def read_vectors(cells: pd.Series, size: int) -> np.ndarray:
    """(rows, size). A cell that is missing or empty gives NaN."""
    values = np.full((len(cells), size), np.nan)
    given = cells.to_numpy(object)
    for row in np.flatnonzero(~pd.isna(given)):
        vector = as_vector(given[row])
        if vector is not None and len(vector) == size and not np.isinf(vector).any():
            values[row] = vector
        elif not _is_empty(given[row]):
            found = "no numbers" if vector is None else f"{len(vector):,} numbers"
            found = "infinity" if vector is not None and len(vector) == size else found
            raise ValueError(
                f"Column {str(cells.name)!r} holds vectors of {size:,} numbers, but {found} in row "
                f"{cells.index[row]}. Correct the cell, or leave it empty to have it imputed."
            )
    return values


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip("[]() ")
    return is_nested(cell) and len(cell) == 0
