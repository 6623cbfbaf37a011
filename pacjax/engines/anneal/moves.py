"""Markov moves that leave exp(−energy)·N(0, I) invariant, for a whole population at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pacjax.engines.anneal.potential import Particles, Potential, Terrain, energy, evaluate, force

# An angle: a step of π/2 would already forget where it began.
MAX_STEP_SIZE = 1.3
# Steps vary from this share of their size over that range. That breaks periodic orbits, and lets a
# particle in a tight corner get out.
_SHORTEST, _RANGE = 0.5, 0.9
# The finest nudge of a flat coordinate is e to minus half of this.
_NUDGE_RANGE = 10


class Frame(NamedTuple):
    """A Gaussian near the target, whose dynamics the moves follow exactly.

    Its standard deviation is ``scales`` along the orthonormal columns of ``basis``. If they are
    fewer than the dimensions, it is 1 in every other direction.
    """

    mean: Any
    basis: Any
    scales: Any

    def stretch(self, vectors: Array, power: int) -> Array:
        """Multiply by the covariance to the power ``power / 2``."""
        along = vectors @ self.basis
        if self.basis.shape[0] == self.basis.shape[1]:
            return (along * self.scales**power) @ self.basis.T
        return vectors + (along * (self.scales**power - 1)) @ self.basis.T


class Walkers(NamedTuple):
    particles: Particles
    energy: Array


def as_key(data: Array) -> Array:
    """Keys travel as plain data, which the host can make without compiling anything."""
    return jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")


def subkey(key: Array, first: Any, second: Any) -> Array:
    """Threefry is a cipher, so keys that merely differ give independent streams."""
    return key + jnp.array([first, second]).astype(jnp.uint32)


def random_numbers(key: Array, size: int, num_normals: int, dtype: Any) -> tuple[Array, Array]:
    """Normals (size, num_normals) and uniforms (3, size), in one call: each compiles slowly."""
    normals = jax.random.normal(as_key(key), (size, num_normals + 3), dtype)
    return normals[:, 3:], (1 + jax.lax.erf(normals[:, :3].T * 0.5**0.5)) / 2


def _metropolis(old: Walkers, new: Walkers, log_ratio: Array, dice: Array) -> tuple[Walkers, Array]:
    log_ratio = log_ratio + (old.energy - new.energy)
    chance = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
    accept = dice < chance

    def choose(proposed: Array, current: Array) -> Array:
        return jnp.where(accept.reshape((-1,) + (1,) * (current.ndim - 1)), proposed, current)

    return jax.tree.map(choose, new, old), chance


def walkers_at(terrain: Terrain, potential: Potential, z: Array) -> Walkers:
    particles = evaluate(terrain, z)
    return Walkers(particles, energy(terrain, potential, particles))


def hamiltonian_move(
    terrain: Terrain,
    potential: Potential,
    steer: Potential,
    frame: Frame,
    step_size: Array,
    num_steps: Array,
    walkers: Walkers,
    momentum: Array,
    dice: Array,
) -> tuple[Walkers, Array]:
    """HMC that rotates about the frame, is kicked by ``steer`` and accepts on ``potential``."""
    z, smooth = walkers.particles.z, terrain.smooth
    start = z if smooth is None else z[:, smooth]
    angle = step_size * (_SHORTEST + _RANGE * dice[0, :, None])
    cos, sin = jnp.cos(angle / 2), jnp.sin(angle / 2)

    def rotate(offset: Array, velocity: Array) -> tuple[Array, Array]:
        return cos * offset + sin * velocity, cos * velocity - sin * offset

    def whole(part: Array) -> Array:
        return part if smooth is None else z.at[:, smooth].set(part)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        offset, velocity = rotate(*state)
        position = frame.mean + offset
        gradient = force(terrain, steer, whole(position))
        gradient = position + (gradient if smooth is None else gradient[:, smooth])
        return rotate(offset, velocity - angle * (frame.stretch(gradient, 2) - offset))

    state = (start - frame.mean, frame.stretch(momentum, 1))
    offset, velocity = jax.lax.fori_loop(0, num_steps, step, state)
    end, final = frame.mean + offset, frame.stretch(velocity, -1)
    # Differences of squares, term by term, so that float32 does not cancel two large sums.
    change = (end - start) * (end + start) + (final - momentum) * (final + momentum)
    proposed = walkers_at(terrain, potential, whole(end))
    return _metropolis(walkers, proposed, -change.sum(axis=1) / 2, dice[1])


def coordinate_moves(
    terrain: Terrain, potential: Potential, num_moves: Array, walkers: Walkers, key: Array
) -> Walkers:
    """Change one flat coordinate at a time: half redraw it, half nudge it at a random scale."""
    size, dtype = len(walkers.energy), walkers.energy.dtype
    key = jax.random.key_data(jax.random.fold_in(as_key(key), 2**32 - 1))

    def move(i: Array, walkers: Walkers) -> Walkers:
        noise, (place, scale, dice) = random_numbers(subkey(key, 0, i), size, 1, dtype)
        columns = jnp.take(terrain.flat, (place * len(terrain.flat)).astype(int), mode="clip")
        angle = jnp.pi / 2 * jnp.exp(jnp.minimum(_NUDGE_RANGE * (0.5 - scale), 0))
        z, every = walkers.particles.z, jnp.arange(size)
        z = z.at[every, columns].set(
            jnp.cos(angle) * z[every, columns] + jnp.sin(angle) * noise[:, 0]
        )
        return _metropolis(walkers, walkers_at(terrain, potential, z), jnp.zeros(size), dice)[0]

    return jax.lax.fori_loop(0, num_moves, move, walkers)
