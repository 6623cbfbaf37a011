"""The one family of potentials that leads from the prior to every target.

    energy = strength · Σ_rows capped(½ Σ_rivals max(offset − sharpness · gap, 0)²)
             + excess · max(total loss − limit, 0)

A gap is the true class's score less a rival's. As the sharpness grows, the first term becomes the
version space's indicator (no cap) or a fixed price for each error (with a cap). The second term is
exact, and serves tolerances, ties and other losses.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax.data.arrays import Rows, padded, padded_size, working_rows
from pacjax.families.losses import Loss
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.model.hypotheses import Hypotheses
from pacjax.tracing.layers import repeated, row_sums

# A cap that no energy reaches, and whose inverse float32 still holds; and the least cap.
NO_CAP, LEAST_CAP = 1e30, 1e-6


def settled(values: Array) -> Array:
    """Stored once. XLA would compute them anew in each use, and then fail to vectorise."""
    return jax.lax.optimization_barrier(values)


class Potential(NamedTuple):
    strength: Any = 0.0
    sharpness: Any = 0.0
    offset: Any = 0.0
    excess: Any = 0.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terrain:
    """All that a compiled step needs, passed as an argument so that new data compiles nothing."""

    hypotheses: Hypotheses
    rows: Rows
    """Padded, like all that follows."""
    loss: Loss | None
    walls: Any
    """(rivals, rows): which gaps count. With two classes a row has one."""
    scales: Any
    """Per row, what its gaps are multiplied by."""
    caps: Any
    """Per row, the price of an error."""
    limit: Any
    scale_free: Any = None
    """1 to divide a particle's gaps by their own size, or 0. None if that is never done."""
    order: Any = None
    """Each variable's place when those with a gradient come first; None if they do already."""

    @classmethod
    def of(cls, classifiers: ModelClassifiers, rows: Rows) -> "Terrain":
        hypotheses, size = classifiers.hypotheses, padded_size(len(rows.x))
        dtype, walls = hypotheses.dtype, (np.arange(size) < len(rows.x))[None]
        rows = Rows(*(padded(part, size) for part in working_rows(rows, dtype)))
        if hypotheses.score_shape:
            walls = walls & (rows.index != np.arange(hypotheses.score_shape[0])[:, None])
        ones = np.ones(size, dtype)
        return cls(hypotheses, rows, classifiers.loss, walls, ones, NO_CAP * ones, dtype.type(0))


class Agreement(NamedTuple):
    """How some particles fit the rows."""

    gaps: Any
    """(particles, rivals, rows)."""
    total_loss: Any


def gaps_and_losses(terrain: Terrain, z: Array) -> tuple[Array, Array]:
    """A zero score, a tie and a NaN are all errors. A padding row has no loss."""
    scores = terrain.hypotheses.scores(z, jnp.asarray(terrain.rows.x))
    index = terrain.rows.index
    if scores.ndim == 2:
        gaps = (settled(scores) * (2 * index - 1).astype(scores.dtype))[:, None]
    else:
        every = settled(jnp.swapaxes(scores, 1, 2))  # back to the order in which they were computed
        own = index == jnp.arange(every.shape[1])[:, None]
        gaps = jnp.where(own, every, 0).sum(axis=1, keepdims=True) - every
    if terrain.loss is None:
        losses = (terrain.walls & ~(gaps > 0)).any(axis=1).astype(scores.dtype)
    else:
        losses = jnp.where(terrain.walls.any(axis=0), terrain.loss(scores, terrain.rows.y), 0)
    return gaps * terrain.scales, losses


def evaluate(terrain: Terrain, z: Array) -> Agreement:
    gaps, losses = gaps_and_losses(terrain, z)
    if terrain.scale_free is not None:
        squares = row_sums(jnp.where(terrain.walls, gaps * gaps, 0)).sum(axis=1)
        squares /= terrain.walls.sum()
        plain = (terrain.scale_free == 0) | (squares == 0)
        gaps = gaps * repeated(jax.lax.rsqrt(jnp.where(plain, 1, squares))[:, None], gaps.shape[2])
    # No sharpness would tell a tie from a narrow win, so it counts as an error of the usual size.
    return Agreement(jnp.where(gaps == 0, -1, gaps), row_sums(losses))


def smooth_energy(terrain: Terrain, potential: Potential, gaps: Array) -> Array:
    depths = jax.nn.relu(potential.offset - potential.sharpness * settled(gaps))
    rows = jnp.where(terrain.walls, depths * depths, 0).sum(axis=1) / 2
    rows = jnp.where(rows > 2 * terrain.caps, 2 * terrain.caps, rows)
    total = row_sums(rows * (1 - rows * (0.25 / terrain.caps)))
    return jnp.where(potential.strength > 0, potential.strength * total, 0)


def raw_energy(terrain: Terrain, potential: Potential, fit: Agreement) -> Array:
    over = fit.total_loss - terrain.limit
    exact = jnp.where(over <= 0, 0, potential.excess) * jnp.where(over <= 0, 0, over)
    return smooth_energy(terrain, potential, fit.gaps) + exact


def energy(terrain: Terrain, potential: Potential, fit: Agreement) -> Array:
    """−ln φ for each particle; infinite where a score is NaN."""
    total = raw_energy(terrain, potential, fit)
    return jnp.where(jnp.isnan(total), jnp.inf, total)


def balanced_offset(cap: float) -> float:
    """Where a soft wall takes as much mass from its right side as it leaves on the wrong one.

    Sharpening such a wall does not move it, so the particles need not move far either.
    """
    cap = min(cap, 40.0)
    depths = np.linspace(0, 2 * math.sqrt(cap), 400)
    energies = depths**2 / 2 * (1 - depths**2 / (8 * cap))
    return float(np.trapezoid(np.expm1(cap - energies), depths) / math.expm1(cap))
