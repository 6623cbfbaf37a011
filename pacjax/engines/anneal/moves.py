"""Markov moves that leave exp(−energy)·N(0, I) invariant, for a whole population at once.

Their random numbers come from the host, which makes them as fast and has nothing to compile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pacjax.engines.anneal.potential import (
    Agreement,
    Potential,
    Terrain,
    energy,
    evaluate,
    raw_energy,
    settled,
)

NUM_LEAPS = 4
"""Gradients in one Hamiltonian move."""
# The share of the momentum that outlasts a move. With more, the heat of sharpening lingers.
_KEPT = 0.78


class Frame(NamedTuple):
    """Coordinates for the variables that have a gradient, and a step size for each.

    The first lie along the orthonormal columns of ``basis``. If those are fewer than the variables,
    one more for each variable follows, of which only the part across the basis counts. Under the
    prior all are independent and standard normal.
    """

    basis: Any
    transposed: Any
    """A copy of the basis. XLA would take nine times as long over a product with a view."""
    steps: Any
    guide: Any = None
    """For `jumps`: two histograms of each flat variable, as (2, variables, bins)."""

    def variables(self, position: Array) -> Array:
        size, rank = self.basis.shape
        along, across = position[:, :rank], position[:, rank:]
        if rank == size:
            return along @ self.transposed
        return across + (along - across @ self.basis) @ self.transposed

    def pull_back(self, gradient: Array) -> Array:
        """From a gradient by the variables to one by the coordinates."""
        along = gradient @ self.basis
        if self.basis.shape[0] == self.basis.shape[1]:
            return along
        return jnp.concatenate([along, gradient - along @ self.transposed], axis=1)


class Walkers(NamedTuple):
    position: Any
    """In a frame's coordinates."""
    momentum: Any
    flat: Any
    """The variables that matter but have no gradient, such as discrete ones."""
    fit: Agreement
    energy: Any


def noise_at(terrain: Terrain, smooth: Array, flat: Array) -> Array:
    z = jnp.concatenate([smooth, flat], axis=1)
    return z if terrain.order is None else z[:, terrain.order]


def gradient(terrain: Terrain, potential: Potential, smooth: Array, flat: Array) -> Array:
    """Of the energy. It only steers proposals, so a non-finite entry may be dropped."""

    def total(smooth: Array) -> Array:
        fit = evaluate(terrain, noise_at(terrain, smooth, flat))
        return raw_energy(terrain, potential, fit).sum()

    found = jax.grad(total)(settled(smooth))
    return jnp.where(jnp.isfinite(found), found, 0)


def metropolis(old: Walkers, new: Walkers, log_ratio: Array, dice: Array) -> tuple[Walkers, Array]:
    log_ratio = log_ratio + (old.energy - new.energy)
    chance = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    accept = dice < chance

    def choose(proposed: Array, current: Array) -> Array:
        return jnp.where(accept.reshape((-1,) + (1,) * (current.ndim - 1)), proposed, current)

    return jax.tree.map(choose, new, old), chance


def hamiltonian_move(
    terrain: Terrain,
    potential: Potential,
    steer: Potential,
    frame: Frame,
    walkers: Walkers,
    normals: Array,
    dice: Array,
) -> tuple[Walkers, Array, Array]:
    """HMC that turns with the prior exactly, is kicked by ``steer`` and accepts on ``potential``.

    It takes two dice for each particle. Also gives the chances, and the last forces.
    """
    start, momentum = walkers.position, _KEPT * walkers.momentum + (1 - _KEPT**2) ** 0.5 * normals
    # Unequal steps break periodic orbits, and let a particle in a tight corner get out.
    steps = frame.steps * jnp.exp(dice[0, :, None] - 0.5)
    tangent = steps / 4
    cos, sin = (1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2)

    def turn(position: Array, momentum: Array) -> tuple[Array, Array]:
        return cos * position + sin * momentum, cos * momentum - sin * position

    def leap(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, momentum = turn(*state[:2])
        force = frame.pull_back(gradient(terrain, steer, frame.variables(position), walkers.flat))
        return *turn(position, momentum - steps * force), force

    end, final, force = jax.lax.fori_loop(0, NUM_LEAPS, leap, (start, momentum, start))
    # Differences of squares, term by term, so that float32 does not cancel two large sums.
    change = (end - start) * (end + start) + (final - momentum) * (final + momentum)
    fit = evaluate(terrain, noise_at(terrain, settled(frame.variables(end)), walkers.flat))
    proposed = Walkers(end, final, walkers.flat, fit, energy(terrain, potential, fit))
    # A rejected particle turns back: with momentum that is kept, invariance needs it.
    refused = walkers._replace(momentum=-momentum)
    return *metropolis(refused, proposed, -change.sum(axis=1) / 2, dice[1]), force
