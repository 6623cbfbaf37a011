"""The one family of potentials that leads from the prior to every target.

    energy = strength · Σ_rows [h(u) − h(u + cap)] + excess · max(total loss − limit, 0)

with u = sharpness · margin and h a hinge with a rounded corner. As the sharpness grows at full
strength, the first term becomes the version space's indicator (no cap) or a fixed price for each
error (with a cap). The second term is exact, and serves tolerances, flat models and other losses.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pacjax.data.arrays import Rows, working_rows
from pacjax.families.losses import Loss, margins, row_losses
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.model.hypotheses import Hypotheses

# At this strength exp(−strength·h) takes as much mass from the right side of a wall as it leaves
# on the wrong side, so sharpening neither inflates nor shrinks the weights.
FULL_STRENGTH = 3.15


class Potential(NamedTuple):
    strength: Any = 0.0
    sharpness: Any = 1.0
    excess: Any = 0.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terrain:
    """All that a compiled step needs, passed as an argument so that new data compiles nothing."""

    hypotheses: Hypotheses
    rows: Rows
    loss: Loss | None
    limit: Any
    caps: Any = None
    """Per row, the price of an error over `FULL_STRENGTH`; None for no cap."""
    smooth: Any = None
    """The coordinates that gradient moves act on; None for all."""
    flat: Any = None
    """The coordinates that matter but have no gradient; None if there are none."""

    @classmethod
    def of(cls, classifiers: ModelClassifiers, rows: Rows) -> "Terrain":
        dtype = classifiers.hypotheses.dtype
        rows = working_rows(rows, dtype)
        return cls(classifiers.hypotheses, rows, classifiers.loss, dtype.type(0))


class Particles(NamedTuple):
    z: Array
    margins: Array
    total_loss: Array


def evaluate(terrain: Terrain, z: Array) -> Particles:
    scores = terrain.hypotheses.scores(z, jnp.asarray(terrain.rows.x))
    total = row_losses(scores, terrain.rows, terrain.loss).sum(axis=1)
    return Particles(z, margins(scores, jnp.asarray(terrain.rows.index)), total)


@jax.custom_jvp
def hinge(u: Array) -> Array:
    """0 above 1, −u below −1, and a parabola between."""
    return jnp.where(u < -1, -u, jnp.square(jnp.maximum(1 - u, 0)) / 4)


def hinge_slope(u: Array) -> Array:
    return jnp.clip((u - 1) / 2, -1, 0)


hinge.defjvps(lambda tangent, _, u: tangent * hinge_slope(u))


def row_energy(terrain: Terrain, u: Array) -> Array:
    if terrain.caps is None:
        return hinge(u)
    # The difference is constant below the ramp, where float32 would cancel two large numbers.
    u = jnp.maximum(u, -1 - terrain.caps)
    return hinge(u) - hinge(u + terrain.caps)


def row_slope(terrain: Terrain, u: Array) -> Array:
    return hinge_slope(u) - (0 if terrain.caps is None else hinge_slope(u + terrain.caps))


def energy(terrain: Terrain, potential: Potential, particles: Particles) -> Array:
    """−ln φ for each particle; infinite where a score is NaN."""
    smooth = row_energy(terrain, potential.sharpness * particles.margins).sum(axis=1)
    total = jnp.where(potential.strength > 0, potential.strength * smooth, 0)
    over = particles.total_loss - terrain.limit
    price = jnp.where(over <= 0, 0, potential.excess)
    total = total + price * jnp.where(over <= 0, 0, over)
    return jnp.where(jnp.isnan(total), jnp.inf, total)


def force(terrain: Terrain, potential: Potential, z: Array) -> Array:
    """The energy's gradient. It only steers proposals, so a non-finite entry may be dropped."""
    gradient = jax.grad(lambda z: energy(terrain, potential, evaluate(terrain, z)).sum())(z)
    return jnp.where(jnp.isfinite(gradient), gradient, 0)
