"""Markov moves that leave exp(−energy)·N(0, I) invariant, for a whole population at once."""

import math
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
from pacjax.engines.anneal.rotations import Rotation

Blocks = tuple[Any, ...]

NUM_LEAPS = 4
"""Gradients in one Hamiltonian move."""
# The share of the momentum that outlasts a move. With more, the heat of sharpening lingers.
_KEPT = 0.78


class Frame(NamedTuple):
    """The preconditioner: axes for each block, and a step size along each axis."""

    rotations: tuple[Rotation, ...]
    steps: Any
    """For each column of each block."""
    guide: Any = None
    """For `jumps`: two histograms of each flat variable, as (2, variables, bins)."""

    def variables(self, position: Blocks) -> Blocks:
        return tuple(map(Rotation.variables, self.rotations, position))

    def coordinates(self, variables: Blocks) -> Blocks:
        return tuple(map(Rotation.coordinates, self.rotations, variables))


class Walkers(NamedTuple):
    position: Blocks
    """Along a frame's axes."""
    momentum: Blocks
    flat: Any
    """The variables that matter but have no gradient, such as discrete ones."""
    fit: Agreement
    energy: Any


def roll(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Uniform numbers, each in the middle of its cell: none is 0, and normals are symmetric."""
    return jax.random.uniform(key, shape, dtype) + jnp.finfo(dtype).eps / 2


def as_normals(dice: Array) -> Array:
    """Standard normal numbers from uniform ones."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * dice - 1)


def gradient(terrain: Terrain, potential: Potential, variables: Blocks, flat: Array) -> Blocks:
    """Of the energy. It only steers proposals, so a non-finite entry may be dropped."""

    variables = settled(variables)

    def on(part: Terrain) -> Blocks:
        def total(variables: Blocks) -> Array:
            return raw_energy(part, potential, evaluate(part, variables, flat)).sum()

        return jax.grad(total)(variables)

    def add_tile(found: Blocks, tile: Any) -> tuple[Blocks, None]:
        return jax.tree.map(jnp.add, found, on(tile.of(terrain))), None

    is_sum_over_rows = terrain.loss is None and terrain.scale_free is None
    if terrain.tiles is not None and is_sum_over_rows:
        found, _ = jax.lax.scan(add_tile, jax.tree.map(jnp.zeros_like, variables), terrain.tiles)
    else:
        found = on(terrain)
    return tuple(jnp.where(jnp.isfinite(block), block, 0) for block in found)


def by_column(forces: Blocks) -> Array:
    """(particles, columns of all blocks): the force, or its rms over a matrix's outputs."""
    sizes = [f[:, 0] if f.shape[1] == 1 else jnp.sqrt(jnp.square(f).mean(axis=1)) for f in forces]
    return jnp.concatenate(sizes, axis=1)


def metropolis(old: Walkers, new: Walkers, log_ratio: Array, dice: Array) -> tuple[Walkers, Array]:
    """Each particle's new or old state, and its chance of the new one."""
    log_ratio = log_ratio + (old.energy - new.energy)
    chance = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    accept = dice < chance

    def choose(proposed: Array, current: Array) -> Array:
        return jnp.where(accept.reshape((-1,) + (1,) * (current.ndim - 1)), proposed, current)

    return jax.tree.map(choose, new, old), chance


def _turn(position: Array, momentum: Array, step: Array) -> tuple[Array, Array]:
    """The prior's own motion for about half a step: a rotation, made of three shears.

    Shears keep volume however their factors round. A rounded sine and cosine would not, and over a
    million coordinates that would show in the acceptance.
    """
    tangent = step / 4
    halfway = position + tangent * momentum
    momentum = momentum - 2 * tangent / (1 + tangent**2) * halfway
    return halfway + tangent * momentum, momentum


def _change_of_squares(old: Blocks, new: Blocks) -> Any:
    """Term by term, so that float32 does not cancel two large sums."""
    pairs = zip(old, new, strict=True)
    return sum(((after - before) * (after + before)).sum(axis=(1, 2)) for before, after in pairs)


def hamiltonian_move(
    terrain: Terrain,
    potential: Potential,
    steer: Potential,
    frame: Frame,
    walkers: Walkers,
    normals: Array,
    dice: Array,
) -> tuple[Walkers, Array, Blocks]:
    """HMC that turns with the prior exactly, is kicked by ``steer`` and accepts on ``potential``.

    ``normals`` is (particles, coordinates), and ``dice`` is (particles, 2). Also gives the chances
    of acceptance, and the last forces.
    """
    arrangement = terrain.arrangement
    start = walkers.position
    fresh = zip(walkers.momentum, arrangement.unflattened(normals), strict=True)
    momentum = tuple(_KEPT * old + (1 - _KEPT**2) ** 0.5 * new for old, new in fresh)
    # Unequal steps break periodic orbits, and let a particle in a tight corner get out.
    steps = arrangement.by_block(frame.steps * jnp.exp(dice[:, :1, None] - 0.5))

    def turn(position: Blocks, momentum: Blocks) -> tuple[Blocks, ...]:
        return tuple(zip(*map(_turn, position, momentum, steps), strict=True))

    def leap(_: Array, state: tuple[Blocks, ...]) -> tuple[Blocks, ...]:
        position, momentum = turn(*state[:2])
        force = frame.coordinates(gradient(terrain, steer, frame.variables(position), walkers.flat))
        kicked = jax.tree.map(lambda speed, step, push: speed - step * push, momentum, steps, force)
        return *turn(position, kicked), force

    end, final, force = jax.lax.fori_loop(0, NUM_LEAPS, leap, (start, momentum, start))
    change = _change_of_squares(start + momentum, end + final)
    fit = evaluate(terrain, settled(frame.variables(end)), walkers.flat)
    proposed = Walkers(end, final, walkers.flat, fit, energy(terrain, potential, fit))
    # A rejected particle turns back: with momentum that is kept, invariance needs it.
    refused = walkers._replace(momentum=jax.tree.map(jnp.negative, momentum))
    return *metropolis(refused, proposed, -change / 2, dice[:, 1]), force
