"""A frozen schedule of legs, and the counted runs that follow it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pacjax import devices
from pacjax.data.randomness import Key, resample
from pacjax.engines.anneal import stages
from pacjax.engines.anneal.moves import Frame
from pacjax.engines.anneal.potential import Potential, Terrain
from pacjax.engines.anneal.stages import MAX_STAGES, Population
from pacjax.engines.contract import Run
from pacjax.progress.bar import Tick


class Leg(NamedTuple):
    """Stages that go in equal steps from one potential to the next."""

    start: Potential
    end: Potential
    steer: Potential | None
    """What the moves take their gradient from, if not from each stage's own potential."""
    frame: Frame
    num_stages: int

    @classmethod
    def first(cls, frame: Frame) -> "Leg":
        return cls(Potential(), Potential(), None, frame._replace(steps=0 * frame.steps), 1)

    def calls(self) -> Iterator[tuple[Any, Any]]:
        potentials = np.linspace(self.start, self.end, self.num_stages + 1)[1:]
        for part in np.array_split(potentials, math.ceil(self.num_stages / MAX_STAGES)):
            yield stages.packed(part, self.steer, self.frame.steps.dtype)


class Schedule(NamedTuple):
    terrain: Terrain
    legs: tuple[Leg, ...]
    """The last `num_passes` stay at one potential, and the population is kept after each."""
    num_passes: int
    price: float
    """The target's, for a unit of loss over the limit; infinite for a set."""
    num_particles: int
    num_draws: int

    @property
    def num_calls(self) -> int:
        return sum(math.ceil(leg.num_stages / MAX_STAGES) for leg in self.legs)


def turned(population: Population, old: np.ndarray, new: np.ndarray) -> Population:
    """In the coordinates of another basis. Only a complete one is ever replaced."""
    if old is new:
        return population
    turn, walkers = old.T.astype(np.float64) @ new, population.walkers
    position, momentum = ((np.asarray(part) @ turn).astype(new.dtype) for part in walkers[:2])
    return population._replace(walkers=walkers._replace(position=position, momentum=momentum))


def run(schedule: Schedule, keys: Sequence[Key], tick: Tick) -> list[Run]:
    """Counted runs, side by side. Each is a pure function of the schedule and its key."""
    rngs, frame = [np.random.default_rng(key) for key in keys], schedule.legs[0].frame
    advance = stages.advance if len(keys) == 1 else stages.advance_together
    size, gains, surveys = schedule.num_particles, [], []
    population = stages.start(schedule.terrain, frame, size, rngs)
    with devices.precision(schedule.terrain.hypotheses.dtype):
        terrain, bases = jax.device_put((schedule.terrain, frame[:2]))
        for number, leg in enumerate(schedule.legs):
            if leg.frame.basis is not frame.basis:
                population = turned(population, frame.basis, leg.frame.basis)
                bases = jax.device_put(leg.frame[:2])
            frame, gain = leg.frame, np.zeros(len(keys))
            for path, count in leg.calls():
                dice = stages.roll(population.walkers, count, rngs)
                population, log, survey = advance(
                    terrain, Frame._make([*bases, *frame[2:]]), path, count, population, dice
                )
                gain += np.asarray(log.gains, np.float64).sum(axis=-1)
                tick()
            gains.append(gain)
            if number >= len(schedule.legs) - schedule.num_passes:
                surveys.append(jax.device_get(survey[:4]))
    # Passes come last, so that relatives are neighbours.
    z, *rest = zip(*surveys, strict=True)
    particles = np.stack(z, axis=-2).reshape(len(keys), size * schedule.num_passes, -1)
    figures = (np.stack(part, axis=-1).reshape(len(keys), -1).astype(np.float64) for part in rest)
    paths = np.cumsum(gains, axis=0).T[:, 1 : -schedule.num_passes or None]
    return [_finish(schedule, *one) for one in zip(rngs, paths, particles, *figures, strict=True)]


def _finish(
    schedule: Schedule,
    rng: np.random.Generator,
    path: np.ndarray,
    z: np.ndarray,
    log_shares: np.ndarray,
    total_loss: np.ndarray,
    energy: np.ndarray,
) -> Run:
    """Reweight the passes, which share Ẑ equally, to the target, and resample without bias."""
    over = total_loss - float(schedule.terrain.limit)
    log_potential = -np.where(over > 0, schedule.price, 0.0) * np.where(over > 0, over, 0.0)
    alive = np.isfinite(log_shares) & np.isfinite(energy) & np.isfinite(log_potential)
    size, log_masses = schedule.num_draws, np.full(len(z), -np.inf)
    log_masses[alive] = log_shares[alive] + energy[alive] + log_potential[alive]
    if not alive.any():
        dead = np.resize(z, (size, z.shape[1])), np.full(size, -np.inf), np.zeros(size)
        return Run(*dead, np.append(path, -np.inf))
    total = np.logaddexp.reduce(log_masses)
    log_mass = path[-1:].sum() + total - math.log(schedule.num_passes)
    picks = resample(np.exp(log_masses - total), size, rng.random())
    log_weights = log_mass - math.log(size) - log_potential[picks]
    return Run(z[picks], log_weights, log_potential[picks], np.append(path, log_mass))
