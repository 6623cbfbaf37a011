"""Expectation propagation for a Gaussian under constraints on its signs.

It only shapes a proposal and guides the pilot. No error here can make a certificate wrong, so it
may be rough, in float32 and stopped early.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from pacjax.devices import spans

# Limits on a site's precision times its cavity's variance. Without a thin root the variance is
# recovered from that product, which float32 would lose if it were smaller.
_WEAKEST, _WEAKEST_THIN, _STRONGEST = 2e-4, 1e-9, 1e6
# The first sites' precision, times the variance that the other coordinates leave.
_FIRST_STRENGTH = 0.04
# float32 pays from this many coordinates, and serves up to this measure of the sites' sharpness.
_SINGLE_FROM, _SINGLE_SHARPNESS = 400, 3e5
# Newton's method for the means: the most steps, their lengths, and the squared miss to stop at.
_NUM_MEAN_STEPS, _LENGTHS, _MEANS_SETTLED = 20, (1.0, 0.5, 0.2, 0.05), 1e-5
# Full steps settle in half the sweeps, so they are shortened only once they oscillate.
_DAMPING, _SHORTEST_STEP = 0.7, 0.3
# Unrefined means need damping from the start, but it eases again.
_RECOVERY, _LONGEST_STEP = 1.1, 0.9
# Deviations past which a wall is not felt in float64. With many rows, most lie that far.
_FAR = 12
_TILE = 32


class Signs(NamedTuple):
    """N(mean, cov + diag(noise)), whose coordinates should have these signs."""

    cov: Any
    """It may be None beside ``root``."""
    mean: np.ndarray
    signs: np.ndarray
    costs: np.ndarray
    """The errors that a wrong sign adds. At a given price it has weight exp(−price·cost)."""
    noise: np.ndarray | float = 0.0
    root: np.ndarray | None = None
    """F with F Fᵀ = cov, if it has so few columns that working through it is quicker."""

    def times(self, vector: np.ndarray) -> np.ndarray:
        product = self.cov @ vector if self.root is None else self.root @ (vector @ self.root)
        return product + self.noise * vector


class Sites(NamedTuple):
    """Factors exp(slope·d − precision·d²/2) in the distance d from mean + cov @ slopes."""

    slopes: np.ndarray
    precisions: np.ndarray


class Inverse(NamedTuple):
    """Of B = I + S Σ S, where S² holds the sites' precisions; and what its diagonal says."""

    cavity_variances: np.ndarray
    times: Callable[[np.ndarray], np.ndarray]
    log_det: float
    """½ ln det B."""


class Tilted(NamedTuple):
    """N(z, 1) reweighted by 1 above zero and by a floor below it."""

    log_mass: np.ndarray
    shift: np.ndarray
    shrinkage: np.ndarray
    """1 less the variance."""
    below: np.ndarray


def tilt(z: np.ndarray, log_floors: np.ndarray) -> Tilted:
    above, mills, near = np.zeros(len(z)), np.zeros(len(z)), ~(z > _FAR)
    above[near] = special.log_ndtr(z[near])
    mills[near] = math.sqrt(2 / math.pi) / special.erfcx(-z[near] / math.sqrt(2))
    if log_floors.max() == -math.inf:
        return Tilted(above, mills, mills * (mills + z), np.zeros(len(z)))
    log_mass = np.logaddexp(above, below := special.log_ndtr(-z) + log_floors)
    shift = -np.expm1(log_floors) * mills * np.exp(above - log_mass)
    return Tilted(log_mass, shift, shift * (shift + z), np.exp(below - log_mass))


class Propagation:
    """Parallel EP. A sweep costs two triangular factorisations."""

    def __init__(self, problem: Signs, freedom: float, refine: bool = True) -> None:
        """``freedom`` is the share of a typical coordinate's variance that the others leave.

        ``refine`` settles the means within each sweep, which pays where factorising is dear.
        """
        self.problem, size = problem, len(problem.mean)
        root = problem.root
        own = np.diag(problem.cov) if root is None else np.einsum("ij,ij->i", root, root)
        self._variances = own + problem.noise
        self.sites = Sites(np.zeros(size), _FIRST_STRENGTH / (freedom * self._variances))
        self.z = np.zeros(size)
        """Each cavity's mean on its right side, in standard deviations."""
        self.cavity_variances = self._variances
        self.log_mass, self.change = -math.inf, math.inf
        self._single, self._step = size > _SINGLE_FROM, 1.0 if refine else _DAMPING
        self._refine, self._owed = refine, np.zeros(size)
        """Without ``refine``: the change of the slopes that waits for the next factor."""

    def inverse_factor(self) -> tuple[np.ndarray, float]:
        """L⁻¹ and ln det L, for L Lᵀ = I + S Σ S and S² the precisions."""
        problem, precisions = self.problem, self.sites.precisions
        size, roots = len(precisions), np.sqrt(precisions)
        rough = (precisions * self._variances).max() * math.sqrt(size) < _SINGLE_SHARPNESS
        for dtype in (np.float32, np.float64) if self._single and rough else (np.float64,):
            matrix = np.zeros((size, size), dtype, order="F")
            for part in spans(size, _TILE):
                block = problem.cov[part.start :, part] * roots[part]
                block *= roots[part.start :, None]
                # A constant far below rounding keeps float32 from slow subnormal numbers.
                np.add(block, 1e-12, out=matrix[part.start :, part], casting="same_kind")
            matrix[np.diag_indices(size)] += 1 + problem.noise * precisions
            potrf, trtri = linalg.get_lapack_funcs(("potrf", "trtri"), (matrix,))
            matrix, failed = potrf(matrix, lower=1, overwrite_a=1)
            if not failed:
                log_det = float(np.log(np.diag(matrix).astype(float)).sum())
                return trtri(matrix, lower=1, overwrite_c=1)[0], log_det
            self._single = False
        raise np.linalg.LinAlgError("The sites are too sharp for float64.")

    def _inverse(self) -> Inverse:
        root, precisions = self.problem.root, self.sites.precisions
        if root is None:
            half, log_det = self.inverse_factor()
            (trmv,) = linalg.get_blas_funcs(("trmv",), (half,))
            kept = np.clip(np.einsum("ij,ij->j", half, half).astype(float), 1e-9, 1 - 1e-5)
            return Inverse(
                (1 - kept) / (kept * precisions),
                lambda v: trmv(half, trmv(half, v.astype(half.dtype), lower=1), lower=1, trans=1),
                log_det,
            )
        # Woodbury's identity, for a diagonal plus a few columns.
        ridge = 1 + self.problem.noise * precisions
        scaled = root.T * np.sqrt(precisions / ridge)
        core = linalg.cholesky(np.eye(len(scaled)) + scaled @ scaled.T, lower=True)
        spread = linalg.lapack.dtrtri(core, lower=1)[0] @ root.T
        variances = (self.problem.noise + np.einsum("ij,ij->j", spread, spread) / ridge) / ridge
        gains = np.sqrt(precisions) / ridge
        return Inverse(
            variances / np.maximum(1 - precisions * variances, 1e-9),
            lambda v: v / ridge - gains * (spread @ (gains * v) @ spread),
            float(np.log(np.diag(core)).sum() + np.log(ridge).sum() / 2),
        )

    def sweep(self, price: float) -> None:
        problem, (slopes, precisions), inverse = self.problem, self.sites, self._inverse()
        variances = np.minimum(inverse.cavity_variances, self._variances)
        scales, roots = problem.signs * np.sqrt(variances), np.sqrt(precisions)
        log_floors, gain = -price * problem.costs, 1 + precisions * variances

        def look(slopes: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, Tilted, np.ndarray]:
            z = (problem.mean + pull - variances * slopes) / scales
            tilted = tilt(z, log_floors)
            return z, tilted, tilted.shift - slopes * scales

        if not self._refine:
            slopes = slopes + roots * inverse.times(self._owed / roots)
        z, tilted, miss = look(slopes, pull := problem.times(slopes))
        # Newton's method for the means, with the factor standing in for the Hessian.
        for _ in range(_NUM_MEAN_STEPS * self._refine):
            if np.mean(miss**2) < _MEANS_SETTLED:
                break
            step = roots * inverse.times(gain * miss / (scales * roots))
            moved = problem.times(step)
            trials = [look(slopes + t * step, pull + t * moved) for t in _LENGTHS]
            best = int(np.argmin([np.sum(trial[2] ** 2) for trial in trials]))
            slopes, pull = slopes + _LENGTHS[best] * step, pull + _LENGTHS[best] * moved
            z, tilted, miss = trials[best]

        site_terms = tilted.log_mass + (np.log(gain) + variances * slopes**2) / 2
        self.log_mass = float(site_terms.sum() - slopes @ pull / 2 - inverse.log_det)
        shrinkage = np.minimum(tilted.shrinkage, 1 - 1 / _STRONGEST)
        weakest = _WEAKEST if problem.root is None else _WEAKEST_THIN
        wanted = np.maximum(shrinkage / (1 - shrinkage), weakest) / variances
        gaps = np.log((1 + wanted * variances) / gain)
        before, self.change = self.change, math.sqrt(np.mean(gaps**2) + np.mean(miss**2))
        if self.change > before:
            self._step = max(_DAMPING * self._step, _SHORTEST_STEP)
        elif not self._refine:
            self._step = min(_RECOVERY * self._step, _LONGEST_STEP)
        self.sites = Sites(slopes, precisions + self._step * (wanted - precisions))
        self._owed = self._step * (1 + wanted * variances) * miss / scales
        self.z, self.cavity_variances = z, variances
