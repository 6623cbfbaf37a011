"""Step sizes, from the forces that the pilot's particles meet."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from pacjax.engines.anneal.blocks import Arrangement
from pacjax.engines.anneal.moves import NUM_LEAPS, Frame
from pacjax.engines.anneal.rotations import Rotation, rank

# The largest step, as an angle. A move that turns much further undoes its own work.
_MAX_STEP = 1.5 / NUM_LEAPS
# Forces up to this quantile count as usual.
_USUAL_FORCE = 0.9
# Others are cut to this multiple of it, or one particle deep in a wall would set every step.
_MOST_FORCE = 4
# The weight of new forces against all earlier ones.
_NEWS = 0.5
# Neighbouring axes that share their stiffness, where few forces are known for each.
_NEIGHBOURS = 9
# The joint block may get new axes once there are this many forces for each of them.
_FORCES_EACH = 8
# The share of the forces' correlations that both islands must see before that.
_LEAST_TRUST = 0.6
# Those correlations are shrunk by at least this factor.
_MOST_TRUST = 0.9


@dataclasses.dataclass(frozen=True)
class Stiffness:
    """The variance of the force along each axis, which is the energy's mean curvature there."""

    arrangement: Arrangement
    rotations: tuple[Rotation, ...]
    variances: np.ndarray
    """For each column of each block."""
    products: Any = 0.0
    """For each island: of its joint forces since the last turn, in units of their spread."""
    num_forces: int = 0

    @classmethod
    def of_prior(cls, arrangement: Arrangement, rotations: tuple[Rotation, ...]) -> "Stiffness":
        return cls(arrangement, rotations, np.zeros(sum(arrangement.widths)))

    @property
    def scales(self) -> np.ndarray:
        """About how far a particle can go along each axis."""
        return 1 / np.sqrt(1 + self.variances)

    def frame(self, step_size: float, dtype: Any) -> Frame:
        return Frame(self.rotations, np.minimum(step_size * self.scales, _MAX_STEP).astype(dtype))

    def updated(self, islands: Sequence[np.ndarray]) -> "Stiffness":
        """With the forces of two populations, as `moves.by_column` gives them."""
        blocks = self.arrangement.blocks
        forces = np.concatenate(islands, dtype=np.float64)
        counts = np.repeat([block.num_outputs for block in blocks], self.arrangement.widths)
        lengths = np.sqrt(np.square(forces * self.scales) @ counts)
        if (lengths > 0).sum() < 2:
            return self
        most = _MOST_FORCE * np.quantile(lengths[lengths > 0], _USUAL_FORCE)
        forces *= (most / np.maximum(lengths, most))[:, None]
        forces -= np.where(counts == 1, forces.mean(axis=0), 0)
        seen = np.square(forces).mean(axis=0)
        parts = zip(blocks, self.rotations, self.arrangement.by_block(seen), strict=True)
        for block, rotation, own in parts:
            if len(rotation.forward) == 2:
                own[rank(block.width) :] = own[rank(block.width) :].mean()
            if block.num_outputs == 1 and rotation.axes is None:
                # A few particles miss some of a group of like axes, which are neighbours here.
                np.maximum(own, ndimage.uniform_filter1d(own, _NEIGHBOURS, mode="nearest"), out=own)
        variances = self.variances + _NEWS * (seen - self.variances)
        if self.rotations[0].axes is None:
            return dataclasses.replace(self, variances=variances)
        joint = self.arrangement.by_block(forces / np.sqrt(1 + variances))[0]
        products = np.array([part.T @ part for part in np.split(joint, [len(islands[0])])])
        return dataclasses.replace(
            self,
            variances=variances,
            products=self.products + products,
            num_forces=self.num_forces + len(forces),
        )

    def turned(self) -> "Stiffness":
        """With the joint block along its forces' principal axes, as far as both islands show them.

        A network's particles settle in one of many like basins. Axes that suit that one alone would
        leave the runs that settle in others unable to move.
        """
        size = self.arrangement.widths[0]
        old = self.rotations[0].axes
        if old is None or size < 2 or self.num_forces < _FORCES_EACH * size:
            return self
        lengths = np.sqrt(np.diag(self.products.sum(axis=0))) + 1e-150
        first, second = self.products / lengths / lengths[:, None] * (1 - np.eye(size))
        trust = 4 * np.sum(first * second) / max(np.sum((first + second) ** 2), 1e-300)
        if trust < _LEAST_TRUST:
            return Stiffness(self.arrangement, self.rotations, self.variances)
        correlations = np.eye(size) + min(trust, _MOST_TRUST) * (first + second)
        spreads = np.sqrt(self.variances[:size])
        joint, turn = np.linalg.eigh(spreads[:, None] * correlations * spreads)
        rotation = Rotation.complete(np.linalg.qr(old @ turn)[0].astype(old.dtype))
        variances = np.concatenate([np.maximum(joint, 0), self.variances[size:]])
        return Stiffness(self.arrangement, (rotation, *self.rotations[1:]), variances)
