"""The one compiled program, which pilot and counted runs share: reweight, resample, move."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from pacjax.data.randomness import resample
from pacjax.engines.anneal import jumps, moves
from pacjax.engines.anneal.moves import Frame, Walkers
from pacjax.engines.anneal.potential import Agreement, Potential, Terrain, energy, smooth_energy
from pacjax.tracing.compiled import Shared

MAX_STAGES = 24
"""In one call. Ctrl-C, the clock and the progress bar wait for no more."""
# The share of effective particles under which a stage resamples.
_RESAMPLE_BELOW = 0.8


class Population(NamedTuple):
    walkers: Walkers
    log_weights: Any
    """Normalised; all −inf once the run is dead."""


class Dice(NamedTuple):
    """The random numbers of one call, by stage."""

    normals: Any
    uniforms: Any
    for_jumps: jumps.JumpDice


class Log(NamedTuple):
    """By stage."""

    gains: Any
    """Shares of ln Ẑ."""
    lost: Any
    """ln of the factor by which reweighting cut the effective particles."""
    works: Any
    """Each particle's change of energy by the reweighting, before and after resampling."""
    chances: Any
    forces: Any


class Survey(NamedTuple):
    """By particle, after the last stage."""

    z: Any
    log_weights: Any
    total_loss: Any
    energy: Any
    pressure: Any
    """The derivative of the energy by ln sharpness: positive if smaller scores would pay."""
    log_size: Any
    """ln of the mean absolute gap."""


def _drawn(
    rngs: Sequence[np.random.Generator], shape: tuple[int, ...], dtype: Any, kind: str, count: int
) -> np.ndarray:
    """An array from each stream, stacked if they are several. Past ``count`` it is zero."""
    numbers = np.zeros((len(rngs), *shape), dtype)
    for rng, own in zip(rngs, numbers[:, :count] if numbers.size else (), strict=False):
        getattr(rng, kind)(dtype=dtype, out=own)
    return numbers[0] if len(rngs) == 1 else numbers


def start(
    terrain: Terrain, frame: Frame, size: int, rngs: Sequence[np.random.Generator]
) -> Population:
    """Exact draws from the prior. A first stage, at no potential and no step, finds their fit."""
    dtype, num_flat = terrain.hypotheses.dtype, terrain.hypotheses.num_noise - len(frame.basis)
    position, momentum, flat = (
        _drawn(rngs, (size, width), dtype, "standard_normal", size)
        for width in (len(frame.steps), len(frame.steps), num_flat)
    )
    zeros = np.zeros(flat.shape[:-1], dtype)
    fit = Agreement(np.zeros((*zeros.shape, *terrain.walls.shape), dtype), zeros)
    walkers = Walkers(position, momentum, flat, fit, zeros)
    return Population(walkers, zeros - dtype.type(np.log(size)))


def roll(walkers: Walkers, count: int, rngs: Sequence[np.random.Generator]) -> Dice:
    """For that many stages."""
    (size, width), dtype = walkers.position.shape[-2:], walkers.position.dtype
    shapes = (size, width), (3, size), *jumps.JumpDice.shapes(size, walkers.flat.shape[-1])
    kinds = zip(shapes, [*("standard_normal", "random") * 2, "random"], strict=True)
    drawn = [_drawn(rngs, (MAX_STAGES, *shape), dtype, kind, count) for shape, kind in kinds]
    return Dice(drawn[0], drawn[1], jumps.JumpDice(*drawn[2:]))


def _resample(population: Population, work: Array, offset: Array) -> tuple[Population, Array]:
    walkers, log_weights = population
    size, weights = len(log_weights), jnp.exp(log_weights)
    parents = resample(weights, size, offset)
    # Rounding can pick a parent that has no weight; its copy must stay dead.
    even = jnp.where(weights[parents] > 0, -np.log(size), -jnp.inf).astype(weights.dtype)
    return Population(jax.tree.map(lambda part: part[parents], walkers), even), work[parents]


def _reweight(
    terrain: Terrain, potential: Potential, population: Population, offset: Array
) -> tuple[Population, Array, Array, Array]:
    walkers, before = population
    new = energy(terrain, potential, walkers.fit)
    alive = jnp.isfinite(before) & jnp.isfinite(walkers.energy)
    work = new - walkers.energy
    after = jnp.where(alive, before - work, -jnp.inf)
    gain = logsumexp(after)
    after = jnp.where(jnp.isfinite(gain), after - gain, -jnp.inf)
    lost = jnp.log(jnp.where(alive, jnp.exp(2 * after - before), 0).sum())
    population = Population(walkers._replace(energy=new), after)
    uneven = _RESAMPLE_BELOW * len(after) * jnp.exp(2 * after).sum() > 1
    population, kept = jax.lax.cond(
        uneven, _resample, lambda *same: same[:2], population, work, offset
    )
    return population, gain, lost, jnp.stack([work, kept])


def _survey(terrain: Terrain, potential: Potential, frame: Frame, last: Population) -> Survey:
    walkers, gaps = last.walkers, last.walkers.fit.gaps

    def sharpened(factor: Array) -> Array:
        return smooth_energy(terrain, potential, factor * gaps)

    one = jnp.ones((), gaps.dtype)
    return Survey(
        moves.noise_at(terrain, frame.variables(walkers.position), walkers.flat),
        last.log_weights,
        walkers.fit.total_loss,
        walkers.energy,
        jax.jvp(sharpened, (one,), (one,))[1],
        jnp.log(jnp.abs(gaps).mean(axis=(1, 2))),
    )


def _advance(
    terrain: Terrain, frame: Frame, path: Array, count: Array, population: Population, dice: Dice
) -> tuple[Population, Log, Survey]:
    """``path`` holds each stage's potential, and the one that steers its move."""

    def stage(i: Array, carry: tuple[Population, Log]) -> tuple[Population, Log]:
        potential, steer = (Potential(*values) for values in path[i])
        normals, uniforms, for_jumps = jax.tree.map(lambda part: part[i], dice)
        (walkers, log_weights), gain, lost, works = _reweight(
            terrain, potential, carry[0], uniforms[2, 0]
        )
        chances, forces = jnp.ones_like(log_weights), normals
        if len(frame.steps):
            walkers, chances, forces = moves.hamiltonian_move(
                terrain, potential, steer, frame, walkers, normals, uniforms
            )
        if walkers.flat.shape[1]:
            walkers = jumps.jump(terrain, potential, frame, walkers, for_jumps)
        entries = Log(gain, lost, works, chances, forces)
        log = jax.tree.map(lambda part, entry: part.at[i].set(entry), carry[1], entries)
        return Population(walkers, log_weights), log

    examples = path[:, 0, 0], path[:, 0, 0], dice.uniforms[:, :2], dice.uniforms[:, 0], dice.normals
    log = Log(*map(jnp.zeros_like, examples))
    population, log = jax.lax.fori_loop(0, count, stage, (population, log))
    return population, log, _survey(terrain, Potential(*path[count - 1, 0]), frame, population)


advance = Shared(_advance, one_core=True)
advance_together = Shared(jax.vmap(_advance, (None, None, None, None, 0, 0)))


def packed(potentials: np.ndarray, steer: Sequence[float] | None, dtype: Any) -> tuple[Any, Any]:
    """The ``path`` and ``count`` of a call."""
    path = np.zeros((MAX_STAGES, 2, len(Potential())), dtype)
    path[: len(potentials), 0] = potentials
    path[: len(potentials), 1] = potentials if steer is None else steer
    return path, np.int32(len(potentials))
