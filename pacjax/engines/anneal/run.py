"""A frozen schedule of legs, and the counted run that follows it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from pacjax.data.randomness import resample
from pacjax.engines.anneal import moves
from pacjax.engines.anneal.potential import Potential, Terrain, energy, evaluate
from pacjax.engines.contract import Run

_RESAMPLE_BELOW = 0.8


class Leg(NamedTuple):
    """Stages that go in equal steps from one potential to the next, all in one compiled loop."""

    start: Potential
    end: Potential
    steer: Potential | None
    """What the moves take their gradient from, if not from each stage's own potential."""
    frame: int
    step_size: float
    num_steps: int
    """Leapfrog steps in each stage's move."""
    num_stages: int
    num_coordinate_moves: int = 0
    resample_below: float = _RESAMPLE_BELOW
    """The share of effective particles under which a stage resamples."""

    def packed(self, dtype: Any, number: int) -> np.ndarray:
        """One small array, since each argument is a transfer to the device."""
        steers = (self.start, self.end) if self.steer is None else (self.steer, self.steer)
        moves = (self.step_size, self.num_steps, self.num_coordinate_moves)
        stages = (self.num_stages, self.resample_below, number)
        return np.array([self.start, self.end, *steers, moves, stages], dtype)


class Schedule(NamedTuple):
    terrain: Terrain
    frames: tuple[moves.Frame, ...]
    legs: tuple[Leg, ...]
    final: Leg
    """At the target. It is repeated, and the population is kept after each pass."""
    num_particles: int
    num_passes: int


class Population(NamedTuple):
    walkers: moves.Walkers
    log_weights: Array
    """Normalised; all −inf once the run is dead."""


class Trace(NamedTuple):
    """What a counted run leaves on the device."""

    z: list[Array]
    energies: list[Array]
    log_weights: Array
    log_ratios: list[Array]
    """Each leg's share of ln Ẑ."""


@functools.partial(jax.jit, static_argnames="size")
def start(terrain: Terrain, key: Array, size: int) -> Population:
    """Exact draws from the prior."""
    shape, dtype = (size, terrain.hypotheses.num_noise), terrain.hypotheses.dtype
    z = jax.random.normal(moves.as_key(key), shape, dtype)
    walkers = moves.Walkers(evaluate(terrain, z), jnp.zeros(size, dtype))
    return Population(walkers, jnp.full(size, -np.log(size), dtype))


def _resample(population: Population, below: Array, offset: Array) -> Population:
    walkers, log_weights = population
    size, weights = len(log_weights), jnp.exp(log_weights)
    uneven = below * size * jnp.square(weights).sum() > 1
    parents = jnp.where(uneven, resample(weights, size, offset), jnp.arange(size))
    # Rounding can pick a parent that has no weight; its copy must stay dead.
    even = jnp.where(weights[parents] > 0, -np.log(size), -jnp.inf).astype(weights.dtype)
    walkers = jax.tree.map(lambda part: part[parents], walkers)
    return Population(walkers, jnp.where(uneven, even, log_weights))


def _between(first: Array, last: Array, share: Array) -> Potential:
    return Potential(*jnp.where(share >= 1, last, first + share * (last - first)))


@jax.jit
def advance(
    terrain: Terrain, frame: moves.Frame, leg: Array, population: Population, key: Array
) -> tuple[Population, Array, Array]:
    """One packed leg: the new population, the leg's share of ln Ẑ, and the acceptance rate."""
    step_size, (num_steps, num_coordinate_moves) = leg[4, 0], leg[4, 1:].astype(int)
    num_stages, resample_below, number = leg[5, 0].astype(int), leg[5, 1], leg[5, 2].astype(int)
    size, num_smooth = len(population.log_weights), len(frame.mean)

    def stage(i: Array, carry: tuple[Population, Array, Array]) -> tuple[Population, Array, Array]:
        (walkers, log_weights), log_ratio, accepted = carry
        share = jnp.where(i + 1 == num_stages, 1, (i + 1) / num_stages).astype(leg.dtype)
        potential, steer = _between(leg[0], leg[1], share), _between(leg[2], leg[3], share)
        stage_key = moves.subkey(key, number + 1, i)
        momentum, dice = moves.random_numbers(stage_key, size, num_smooth, leg.dtype)

        new = energy(terrain, potential, walkers.particles)
        alive = jnp.isfinite(log_weights) & jnp.isfinite(walkers.energy)
        log_weights = jnp.where(alive, log_weights + (walkers.energy - new), -jnp.inf)
        gain = logsumexp(log_weights)
        log_weights = jnp.where(jnp.isfinite(gain), log_weights - gain, -jnp.inf)
        weighted = Population(moves.Walkers(walkers.particles, new), log_weights)
        walkers, log_weights = _resample(weighted, resample_below, dice[2, 0])

        chance = jnp.ones((), leg.dtype)
        if num_smooth:
            walkers, chance = moves.hamiltonian_move(
                terrain, potential, steer, frame, step_size, num_steps, walkers, momentum, dice
            )
        if terrain.flat is not None:
            walkers = moves.coordinate_moves(
                terrain, potential, num_coordinate_moves, walkers, stage_key
            )
        return Population(walkers, log_weights), log_ratio + gain, accepted + chance.mean()

    zero = jnp.zeros((), leg.dtype)
    population, log_ratio, accepted = jax.lax.fori_loop(
        0, num_stages, stage, (population, zero, zero)
    )
    return population, log_ratio, accepted / leg[5, 0]


def run(schedule: Schedule, key: Array, after_leg: Callable[[Any], None] = lambda _: None) -> Trace:
    """One counted run: a pure function of the schedule and the key, which ``vmap`` can map."""
    dtype = schedule.terrain.hypotheses.dtype
    population = start(schedule.terrain, key, schedule.num_particles)
    z, energies, log_ratios = [], [], []
    for number, leg in enumerate(schedule.legs + (schedule.final,) * schedule.num_passes):
        population, log_ratio, _ = advance(
            schedule.terrain, schedule.frames[leg.frame], leg.packed(dtype, number), population, key
        )
        log_ratios.append(log_ratio)
        after_leg(log_ratio)
        if number >= len(schedule.legs):
            z.append(population.walkers.particles.z)
            energies.append(population.walkers.energy)
    return Trace(z, energies, population.log_weights, log_ratios)


def weigh(trace: Trace) -> list[Run]:
    """ω = Ẑ·W/φ, in float64 on the host, for one run or a batch. The passes share it equally."""
    num_passes, size = len(trace.z), trace.log_weights.shape[-1] * len(trace.z)
    paths = np.cumsum(np.column_stack(trace.log_ratios), axis=1, dtype=np.float64)
    log_shares = np.repeat(np.asarray(trace.log_weights, np.float64), num_passes).reshape(-1, size)
    energies = np.stack(trace.energies, axis=-1).reshape(-1, size).astype(np.float64)
    alive = np.isfinite(log_shares) & np.isfinite(energies)
    log_potential = np.where(alive, -energies, 0)
    log_weights = paths[:, -1:] + log_shares - np.log(num_passes) - log_potential
    particles = np.stack(trace.z, axis=-2).reshape(len(paths), size, -1)
    log_weights = np.where(alive, log_weights, -np.inf)
    return list(map(Run, particles, log_weights, log_potential, paths[:, :-num_passes]))
