"""Large symmetric matrices on the host: checks, memory, and factors without jitter."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from pacjax.devices import spans

# The covariance, its factor, and two more while the proposal is built; then the rest.
_NUM_MATRICES = 4.5
# Shares of a row's variance. Under the first, a plain Cholesky pivot is too near rounding to
# trust; past the second, a matrix is wrong by more than rounding can explain.
_MIN_PIVOT, _MAX_DEFECT = 1e-10, 1e-8
# Rows in a tile of checks, and in one that is copied while it fits a core's cache.
_TILE, _COPIED = 256, 64


def _memory() -> float:
    """Bytes that this process may use: the machine's, or its container's."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def check_memory(size: int, alternative: str) -> None:
    needed, held = _NUM_MATRICES * 8 * size**2, _memory()
    if needed > held:
        raise ValueError(
            f"A Gaussian process on {size:,} rows needs about {needed / 1e9:,.0f} GB, but this "
            f"machine has {held / 1e9:,.0f} GB, enough for {int(size * math.sqrt(held / needed)):,}"
            f" rows. {alternative}"
        )


def row_scales(cov: np.ndarray) -> np.ndarray:
    """Standard deviations, with a positive stand-in for any that is zero."""
    variances = np.abs(np.diag(cov))
    return np.sqrt(np.where(variances > 0, variances, variances.max() or 1.0))


def check_symmetric(cov: np.ndarray, name: str) -> None:
    scales = row_scales(cov)
    for part in spans(len(cov), _TILE):
        own, gaps = scales[part], cov[:, part] - cov[part].T
        gaps = np.abs(gaps) / np.outer(scales, own)
        if gaps.max() > _MAX_DEFECT:
            i, j = np.add(np.unravel_index(gaps.argmax(), gaps.shape), (0, part.start))
            raise ValueError(
                f"{name} is not symmetric: it has {cov[i, j]:.9g} for rows {i} and {j}, but "
                f"{cov[j, i]:.9g} for {j} and {i}. If that is rounding, average the two."
            )


def submatrix(cov: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy of a symmetric matrix at these rows and columns, in the order that LAPACK takes."""
    values = np.empty((len(rows), len(rows)), order="F")
    columns = cov.T if cov.flags.f_contiguous else cov
    for part in spans(len(rows), _COPIED):
        places = rows[part]
        block = columns[places]
        block = block.take(rows, axis=1)
        values.T[part] = block
    return values


class Factor(NamedTuple):
    """A covariance as F Fᵀ. Values at the pivot rows are free, and fix those at the rest."""

    pivots: np.ndarray
    lower: np.ndarray
    """F at the pivots: lower triangular."""
    dependents: np.ndarray
    rest: np.ndarray
    """F at the dependents."""

    def _in_order(self, at_pivots: np.ndarray, at_dependents: np.ndarray) -> np.ndarray:
        values = np.empty((len(self.pivots) + len(self.dependents), at_pivots.shape[1]))
        values[self.pivots], values[self.dependents] = at_pivots, at_dependents
        return values

    def whole(self) -> np.ndarray:
        return self._in_order(self.lower, self.rest)

    def times(self, noise: np.ndarray) -> np.ndarray:
        """F @ noise, for noise of shape (rank, draws)."""
        return self._in_order(self.lower @ noise, self.rest @ noise)

    def transpose_times(self, values: np.ndarray) -> np.ndarray:
        return self.lower.T @ values[self.pivots] + self.rest.T @ values[self.dependents]

    def whiten(self, at_pivots: np.ndarray) -> np.ndarray:
        return linalg.solve_triangular(self.lower, at_pivots, lower=True, check_finite=False)


def cholesky(cov: np.ndarray) -> np.ndarray:
    """In place. Raises LinAlgError where the matrix is not positive definite to rounding."""
    return linalg.cholesky(cov, lower=True, overwrite_a=True, check_finite=False)


def factorise(cov: np.ndarray, name: str) -> Factor:
    """Refuses a matrix that is not positive semidefinite. Nothing is added to the diagonal."""
    size, scales = len(cov), row_scales(cov)
    lower, failed = lapack.dpotrf(cov, lower=1)
    if not failed and (np.diag(lower) ** 2 > _MIN_PIVOT * scales**2).all():
        return Factor(np.arange(size), lower, np.arange(0), np.zeros((0, size)))

    np.divide(cov, scales, out=lower)
    lower /= scales[:, None]
    rounding = max(size, 64) * np.finfo(float).eps
    lower, order, rank, _ = lapack.dpstrf(lower, tol=rounding, lower=1, overwrite_a=1)
    pivots, dependents = np.split(order.astype(int) - 1, [rank])
    rest = lower[rank:, :rank] * scales[dependents, None]
    for part in spans(len(dependents), _TILE):
        rows = dependents[part]
        left = cov[np.ix_(rows, dependents)] - rest[part] @ rest.T
        defects = np.abs(left) / np.outer(scales[rows], scales[dependents])
        if not defects.max() <= _MAX_DEFECT:
            raise ValueError(
                f"{name} is not positive semidefinite, so it is no covariance: what is left after "
                f"{rank} of {size} rows is off by {defects.max():.2g} of the variance. Check its "
                "formula, and compute it in float64. pacjax adds no jitter, which would change "
                "the answer; add noise to the diagonal yourself if you mean it."
            )
    lower = np.asfortranarray(np.tril(lower[:rank, :rank]))
    lower *= scales[pivots, None]
    return Factor(pivots, lower, dependents, rest)
