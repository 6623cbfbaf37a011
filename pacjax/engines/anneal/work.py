"""How much work to do, and where along the path to spend it.

Without a time budget, everything here follows from sizes and the pilot's path, so a seed gives the
same plan on a slow machine and a fast one.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pacjax.engines.anneal import frames, jumps
from pacjax.engines.anneal.moves import NUM_LEAPS
from pacjax.engines.anneal.pilot import Pilot
from pacjax.engines.anneal.potential import Terrain
from pacjax.engines.anneal.run import Leg, Schedule

# Work is counted in multiply-adds, with other operations at what they cost beside those: for each
# value of the widest layer, each score, each particle, each variable, and each variable in a loop.
_PER_UNIT, _PER_SCORE, _PER_PARTICLE, _PER_VARIABLE, _PER_LOOP = 28, 40, 2000, 100, 4000
# In gradients: the scores alone, and a jump, whose models mostly index and compare. And the work of
# a stage that no particle adds to.
_FORWARD, _JUMP, _PER_STAGE = 0.45, 1.0, 2e6
# At effort 1, the work that it is worth to take 1% off the bound. Work goes on until more would not
# pay at that rate.
_WORTH = 6.5e11
# A set's mass is wanted for itself too. Up to each amount, work goes on down to that variance.
_FOR_MASS = {2.5e10: 2e-4, 1e11: 1e-2}
# The least and the most work.
_LEAST, _MOST = 5e9, 1.5e12
# Stages of memory that do not show from one stage to the next, and a pilot's stages in a leg. A
# model that is linear in its noise has one basin, and needs fewer of both.
_HIDDEN, _LINEAR_HIDDEN, _PILOT_STAGES, _LINEAR_PILOT_STAGES = 11.0, 0.5, 6, 4
# A model with no gradient finds its best hypotheses by luck, which shows least of all.
_FLAT_HIDDEN, _FLAT_STAGES = 200.0, 18
# Up to each cost of a gradient, the particles of a run, and of a linear model's: enough to keep a
# core busy, and no more, since a long path does more for a run than a crowd.
_SIZES = {
    6e3: (256, 256),
    1.5e4: (128, 128),
    4e4: (64, 64),
    3e5: (32, 32),
    1e6: (16, 16),
    2e6: (8, 4),
}
# A model with no gradient does need the crowd, since jumps cross no ridge. So does a tolerance,
# which few particles meet exactly.
_FEWEST_PARTICLES, _MOST_PARTICLES, _CROWD = 4, 256, 4
# Runs: the fewest and the most. There are more while each keeps its ln Ẑ within this variance.
_FEWEST_RUNS, _MOST_RUNS, _RUN_VARIANCE = 4, 12, 0.2
# The least length that a leg is credited with, and the legs over which its figures are smoothed.
_SHORTEST_LEG, _WINDOW = 0.15, np.array([1, 2, 1]) / 4
# At the end: the draws that a run keeps, the fewest passes, and their least share of the stages.
NUM_DRAWS, _FEWEST_PASSES, _FINAL_SHARE = 128, 4, 0.06


def _gradient_cost(terrain: Terrain) -> float:
    """For one particle."""
    model, size = terrain.hypotheses, terrain.hypotheses.num_noise
    work, num_scores = model.score_row.structure, math.prod(model.score_shape)
    per_row = work.cost + _PER_UNIT * work.width + _PER_SCORE * num_scores
    each = _PER_VARIABLE + 2 * frames.rank(size) + _PER_LOOP * model.site_values.structure.has_loop
    return len(terrain.rows.x) * per_row + _PER_PARTICLE + each * size


def _is_linear(terrain: Terrain) -> bool:
    return terrain.hypotheses.score_row.is_affine(-2)


def num_particles(terrain: Terrain) -> int:
    cost = _gradient_cost(terrain)
    fitting = (sizes[_is_linear(terrain)] for most, sizes in _SIZES.items() if cost < most)
    return next(fitting, _FEWEST_PARTICLES)


class Work(NamedTuple):
    """What the sizes alone say."""

    num_particles: int
    num_pilot_stages: int
    """In a leg."""
    cost: float
    """Of one stage of one run."""
    hidden_memory: float

    @classmethod
    def of(cls, terrain: Terrain, num_smooth: int, has_limit: bool) -> "Work":
        num_flat, size = terrain.hypotheses.num_noise - num_smooth, num_particles(terrain)
        if has_limit or not num_smooth:
            size = min(_CROWD * size, _MOST_PARTICLES)
        gradients = (NUM_LEAPS + _FORWARD) * bool(num_smooth) + _JUMP * jumps.num_jumps(num_flat)
        cost = size * gradients * _gradient_cost(terrain) + _PER_STAGE
        if _is_linear(terrain) and terrain.loss is None:
            return cls(size, _LINEAR_PILOT_STAGES, cost, _LINEAR_HIDDEN)
        slowness = max(num_flat / (2 * jumps.num_jumps(num_flat)), 1) if num_flat else 1
        stages, hidden = (_PILOT_STAGES, _HIDDEN) if num_smooth else (_FLAT_STAGES, _FLAT_HIDDEN)
        return cls(size, round(stages * slowness), cost, hidden)


class Spacing(NamedTuple):
    """Where a path needs its stages."""

    shares: np.ndarray
    """For each leg, and last for the passes at the end."""
    friction: float
    """The variance of a run's ln Ẑ, times its stages."""
    num_passes: int

    @classmethod
    def of(cls, pilot: Pilot, work: Work, last_ess: float) -> "Spacing":
        """``last_ess``: the share of the particles that the last reweighting keeps."""
        lengths, memories = np.array([0.0, *pilot.lengths]), np.array([1.0, *pilot.memories])
        lengths = np.maximum(ndimage.convolve1d(lengths, _WINDOW, mode="nearest"), _SHORTEST_LEG)
        memories = ndimage.median_filter(memories, len(_WINDOW), mode="nearest")
        lengths = np.append(lengths[1:], max(math.sqrt(1 / last_ess - 1), _SHORTEST_LEG))
        memories = np.append(memories[1:], memories[-1])
        shares = lengths * np.sqrt(memories + 1)
        shares[-1] = max(shares[-1], _FINAL_SHARE * shares.sum())
        shares /= shares.sum()
        friction = np.sum(lengths**2 * (memories + work.hidden_memory) / shares)
        num_passes = math.ceil(NUM_DRAWS / work.num_particles / min(2 * last_ess, 1))
        return cls(shares, friction / work.num_particles, max(num_passes, _FEWEST_PASSES))

    def worthwhile(self, work: Work, gain: float, is_set: bool) -> float:
        """The stages of all runs together, at effort 1, if a nat is that share of the bound.

        KL̂ exceeds its limit by about half of the variance of ln Ẑ.
        """
        paying = math.sqrt(100 * gain * self.friction / 2 * _WORTH / work.cost)
        tiers = _FOR_MASS if is_set else {_LEAST: min(_FOR_MASS.values())}
        wanted = [min(most / work.cost, self.friction / goal) for most, goal in tiers.items()]
        return min(max(paying, *wanted), _MOST / work.cost)

    @property
    def ample(self) -> float:
        """Stages past which more would show in no figure."""
        return self.friction / min(_FOR_MASS.values())

    def num_runs(self, num_stages: float) -> int:
        affordable = _RUN_VARIANCE * num_stages / self.friction // _FEWEST_RUNS * _FEWEST_RUNS
        return int(np.clip(affordable, _FEWEST_RUNS, _MOST_RUNS))

    def schedule(self, pilot: Pilot, price: float, work: Work, num_stages: float) -> Schedule:
        """For runs of about that many stages."""
        wanted = num_stages * self.shares
        wanted[-1] /= self.num_passes
        # A leg is as long as one reweighting can bear, so no effort is too low to give it a stage.
        *counts, each = (max(round(count), 1) for count in wanted)
        legs = [leg._replace(num_stages=n) for leg, n in zip(pilot.legs, counts, strict=True)]
        # A basin that the pilot found late is worth proposing while particles can still reach it.
        here, last = pilot.potential, pilot.histograms()
        for number, leg in enumerate(legs):
            guide = np.stack([leg.frame.guide[0], last])
            legs[number] = leg._replace(frame=leg.frame._replace(guide=guide))
        legs += [Leg(here, here, pilot.steer, pilot.frame, each)] * self.num_passes
        sizes = self.num_passes, price, work.num_particles, NUM_DRAWS
        return Schedule(pilot.terrain, (Leg.first(legs[0].frame), *legs), *sizes)
