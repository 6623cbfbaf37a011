"""Fitting a frame, the moves' preconditioner, to gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, ndimage

from pacjax.engines.anneal.moves import NUM_LEAPS, Frame

# Up to this many dimensions a basis is complete; above, it has only the stiffest directions.
_MAX_COMPLETE, _RANK = 256, 128
# An angle. A move that turns much further undoes its own work.
_MAX_STEP = 1.5 / NUM_LEAPS
# Forces are cut to a multiple of this quantile, or one particle deep in a wall would set the frame.
_USUAL_FORCE, _MOST_FORCE = 0.9, 4
# The weight of new forces against all earlier ones.
_NEWS = 0.5
# The directions of a partial basis that share their stiffness.
_NEIGHBOURS = 9
# A complete basis may be turned once there are this many forces for each direction. The share of
# their correlations that both populations see must be at least this, and counts as at most that.
_FORCES_EACH, _LEAST_TRUST, _MOST_TRUST = 8, 0.6, 0.9


def rank(num_dims: int) -> int:
    return num_dims if num_dims <= _MAX_COMPLETE else _RANK


def stiffest(probes: np.ndarray) -> np.ndarray:
    """The leading directions of these gradients, orthonormal to rounding, as validity needs."""
    size, count = probes.shape[1], rank(probes.shape[1])
    if size == count:
        return np.linalg.eigh((wide := probes.astype(np.float64)).T @ wide)[1].astype(probes.dtype)
    tall = len(probes) >= size
    gram = probes.T @ probes if tall else probes @ probes.T
    top = linalg.eigh(gram, subset_by_index=(len(gram) - count, len(gram) - 1))[1][:, ::-1]
    basis = np.linalg.qr((top if tall else probes.T @ top).astype(np.float64))[0]
    return np.ascontiguousarray(basis, probes.dtype)


class Stiffness(NamedTuple):
    """The variance of the force in each coordinate, which is the energy's mean curvature there."""

    basis: np.ndarray
    transposed: np.ndarray
    variances: np.ndarray
    products: Any = 0.0
    """For each population: of its forces since the last turn, in units of their spread."""
    num_forces: int = 0

    @classmethod
    def of_prior(cls, basis: np.ndarray) -> "Stiffness":
        size, count = basis.shape
        return cls(basis, basis.T.copy(), np.zeros(count + size * (count < size)))

    @property
    def scales(self) -> np.ndarray:
        """About how far a particle can go in each coordinate."""
        return 1 / np.sqrt(1 + self.variances)

    def frame(self, step_size: float) -> Frame:
        steps = np.minimum(step_size * self.scales, _MAX_STEP)
        return Frame(self.basis, self.transposed, steps.astype(self.basis.dtype))

    def updated(self, islands: Sequence[np.ndarray]) -> "Stiffness":
        """With the forces of two populations."""
        forces, count = np.concatenate(islands, dtype=np.float64), self.basis.shape[1]
        lengths = np.linalg.norm(forces * self.scales, axis=1)
        if (lengths > 0).sum() < 2:
            return self
        most = _MOST_FORCE * np.quantile(lengths[lengths > 0], _USUAL_FORCE)
        forces *= (most / np.maximum(lengths, most))[:, None]
        forces -= forces.mean(axis=0)
        variances = np.square(forces).mean(axis=0)
        if count < len(self.basis):
            variances[count:] = variances[count:].mean()
            # A few particles miss some of a group of like directions, which are neighbours here.
            own = variances[:count]
            around = ndimage.uniform_filter1d(own, _NEIGHBOURS, mode="nearest")
            np.maximum(own, around, out=own)
        variances = self.variances + _NEWS * (variances - self.variances)
        if count < len(self.basis):
            return self._replace(variances=variances)
        parts = np.split(forces / np.sqrt(1 + variances), [len(islands[0])])
        products = self.products + np.array([part.T @ part for part in parts])
        return Stiffness(*self[:2], variances, products, self.num_forces + len(forces))

    def turned(self) -> "Stiffness":
        """With a basis along the forces' principal axes, as far as both populations show them.

        A network's particles settle in one of many like basins. Axes that suit that one alone would
        leave the runs that settle in others unable to move.
        """
        size = len(self.variances)
        if size < 2 or self.num_forces < _FORCES_EACH * size:
            return self
        lengths = np.sqrt(np.diag(self.products.sum(axis=0))) + 1e-150
        first, second = self.products / lengths / lengths[:, None] * (1 - np.eye(size))
        trust = 4 * np.sum(first * second) / max(np.sum((first + second) ** 2), 1e-300)
        if trust < _LEAST_TRUST:
            return self._replace(products=0.0, num_forces=0)
        correlations = np.eye(size) + min(trust, _MOST_TRUST) * (first + second)
        spreads = np.sqrt(self.variances)
        variances, turn = np.linalg.eigh(spreads[:, None] * correlations * spreads)
        basis = np.linalg.qr(self.basis @ turn)[0].astype(self.basis.dtype)
        return Stiffness(basis, basis.T.copy(), np.maximum(variances, 0))
