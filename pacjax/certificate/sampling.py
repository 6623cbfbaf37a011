"""Means over rows, plain or balanced among classes, and their error from the sampling of rows."""

import numpy as np


def row_shares(strata: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Weights that add up to 1, and give an equal part to each stratum that has a counted row.

    ``strata`` are the rows' classes for a balanced mean, and all zero for a plain one.
    """
    sizes = np.bincount(strata, is_counted)
    return is_counted / np.maximum(sizes, 1)[strata] / np.count_nonzero(sizes)


def influences(values: np.ndarray, strata: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """How far each row moves the mean ``shares @ values``."""
    totals = np.bincount(strata, shares)
    means = np.bincount(strata, shares * values) / np.where(totals > 0, totals, 1)
    return shares * (values - means[strata])


def standard_error(row_influences: np.ndarray) -> float:
    """Of a figure that independent rows move by this much each."""
    return float(np.linalg.norm(row_influences))
