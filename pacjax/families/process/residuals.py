"""Drawing the part of a process that a particle leaves random, jointly over rows."""

import numpy as np
from scipy.linalg import lapack

from pacjax.families.process.factor import row_scales

# The most rows that are drawn jointly, which costs their cube.
JOINT_ROWS = 2048
# A share of a row's variance this small is rounding, and is not drawn.
_NEGLIGIBLE = 1e-10


def draw_residuals(
    gram: np.ndarray, loadings: np.ndarray, num_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """(draws, rows), with the covariance ``gram`` less what the rows' ``loadings`` explain."""
    scales = row_scales(np.diag(gram))
    left = (gram - loadings @ loadings.T) / np.outer(scales, scales)
    if left.diagonal().max() <= _NEGLIGIBLE:
        return np.zeros((num_draws, len(left)))
    lower, order, rank, _ = lapack.dpstrf(left, tol=_NEGLIGIBLE, lower=1)
    root = np.tril(lower)[np.argsort(order), :rank]
    return rng.standard_normal((num_draws, rank)) @ root.T * scales
