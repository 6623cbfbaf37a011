"""Fitting a frame, the moves' preconditioner, to gradients."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from pacjax.engines.anneal.moves import NUM_LEAPS, Frame

# Up to this many dimensions a basis is complete; above, it has only the stiffest directions.
_MAX_COMPLETE, _RANK = 256, 128
# An angle. A move that turns much further undoes its own work.
_MAX_STEP = 1.5 / NUM_LEAPS
# Forces are cut to a multiple of this quantile, or one particle deep in a wall would set the frame.
_USUAL_FORCE, _MOST_FORCE = 0.9, 4
# The weight of new forces against all earlier ones.
_NEWS = 0.5
# A complete basis is turned once there are this many forces for each direction. Their correlations
# are shrunk as if the second, for each direction, had shown none.
_FORCES_EACH, _DOUBT = 8, 8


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
    unused: tuple[np.ndarray, ...] = ()
    """Forces since the basis was last turned, in units of their spread."""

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

    def updated(self, forces: np.ndarray) -> "Stiffness":
        forces, count = forces.astype(np.float64), self.basis.shape[1]
        lengths = np.linalg.norm(forces * self.scales, axis=1)
        if (lengths > 0).sum() < 2:
            return self
        most = _MOST_FORCE * np.quantile(lengths[lengths > 0], _USUAL_FORCE)
        forces *= (most / np.maximum(lengths, most))[:, None]
        forces -= forces.mean(axis=0)
        variances = np.square(forces).mean(axis=0)
        if count < len(self.basis):
            variances[count:] = variances[count:].mean()
        variances = self.variances + _NEWS * (variances - self.variances)
        unused = (*self.unused, forces / np.sqrt(1 + variances)) if count == len(self.basis) else ()
        return self._replace(variances=variances, unused=unused)

    def turned(self) -> "Stiffness":
        """With a basis along the forces' principal axes, if they are enough to show them."""
        size, num_forces = len(self.variances), sum(map(len, self.unused))
        if size < 2 or num_forces < _FORCES_EACH * size:
            return self
        forces = np.concatenate(self.unused)
        forces = forces / (np.linalg.norm(forces, axis=0) + 1e-300)
        trust = num_forces / (num_forces + _DOUBT * size)
        correlations = trust * forces.T @ forces + (1 - trust) * np.eye(size)
        spreads = np.sqrt(self.variances)
        variances, turn = np.linalg.eigh(spreads[:, None] * correlations * spreads)
        basis = np.linalg.qr(self.basis @ turn)[0].astype(self.basis.dtype)
        return Stiffness(basis, basis.T.copy(), np.maximum(variances, 0))
