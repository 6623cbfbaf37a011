"""How much work to do, and where along the path to spend it.

Everything here follows from sizes and the pilot's path, never from a clock, so a seed gives the
same plan on a slow machine and a fast one.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pacjax.engines.anneal import frames
from pacjax.engines.anneal.potential import Potential, Terrain
from pacjax.engines.anneal.run import Leg, Schedule

if TYPE_CHECKING:
    from pacjax.engines.anneal.pilot import Pilot

# At effort 1, the multiply-adds that one squared nat of error in ln Ẑ is worth. Work goes on until
# more would not pay at that rate, so a dear terrain gets more time and a larger error.
_WORTH = 6e12
# The most work at effort 1. A soft target's bound gains less from it than a version space's.
_MAX_COST, _MAX_SOFT_COST = 2e12, 6e11
# The stages that a move takes to forget, which turns a path's length into a variance.
_MEMORY = 4.0
# Ctrl-C and the progress bar wait for one compiled call, so a call does at most this much.
_MAX_CALL_COST = 1e10


class Work(NamedTuple):
    num_particles: int
    num_runs: int
    num_pilot_stages: int
    cost: float
    """Of one particle's gradient, in multiply-adds."""


def size_up(terrain: Terrain, effort: float) -> Work:
    hypotheses = terrain.hypotheses
    outputs = math.prod(hypotheses.score_shape)
    cost = len(terrain.rows.x) * (hypotheses.score_row.structure.cost + 40 * outputs)
    per_variable = (
        200 + frames.rank(hypotheses.num_noise) + 4000 * hypotheses.site_values.structure.has_loop
    )
    cost += 1500 + per_variable * hypotheses.num_noise
    size, num_runs = (
        (128, 8) if cost < 5e3 else (64, 8) if cost < 6e4 else (32, 6) if cost < 3e5 else (16, 4)
    )
    num_pilot_stages = max(2, round(2 * math.sqrt(effort)))
    return Work(size, num_runs, num_pilot_stages, cost)


def _gradients(leg: Leg) -> float:
    """Per particle and stage. Scores alone cost about half a gradient."""
    return leg.num_steps + 1 + leg.num_coordinate_moves / 2


def _split(leg: Leg, num_parts: int) -> list[Leg]:
    """The same stages, in calls of about equal length."""
    marks = np.linspace(0, leg.num_stages, min(num_parts, leg.num_stages) + 1).round()
    first, last = np.array(leg.start), np.array(leg.end)
    points = [Potential(*first + (last - first) * k / leg.num_stages) for k in marks[1:-1]]
    ends = zip([leg.start, *points], [*points, leg.end], np.diff(marks), strict=True)
    return [leg._replace(start=a, end=b, num_stages=int(n)) for a, b, n in ends]


def freeze(pilot: "Pilot", end: Potential, work: Work, effort: float) -> tuple[Schedule, float]:
    """The schedule, and the variance of one run's ln Ẑ that its length predicts."""
    lengths = np.maximum(pilot.lengths, 0.15)
    prices = np.array([_gradients(leg) for leg in pilot.legs])
    population = work.num_particles * work.num_runs
    # Stages in proportion to length / √price give the least variance for the work.
    shares = lengths / np.sqrt(prices)
    weighted = float(shares @ prices)
    most = (_MAX_COST if end.excess == math.inf else _MAX_SOFT_COST) / work.cost
    num_gradients = effort * min(weighted * math.sqrt(_MEMORY * _WORTH / work.cost), most)
    stages = shares * num_gradients / (population * max(weighted, 1e-9))

    legs: list[Leg] = []
    variance = 0.0
    for leg, num_stages, length in zip(pilot.legs, stages, lengths, strict=True):
        # A leg is as long as one reweighting can bear, so no effort is too low to give it a stage.
        leg = leg._replace(num_stages=max(round(num_stages), 1))
        cost = leg.num_stages * _gradients(leg) * work.num_particles * work.cost
        legs += _split(leg, math.ceil(cost / _MAX_CALL_COST))
        variance += _MEMORY * length**2 / (leg.num_stages * work.num_particles)

    last = pilot.leg(end, 1)
    jump = last._replace(steer=last.steer or last.start, resample_below=1.001)
    num_passes = max(1, 128 // work.num_particles)
    final_stages = min(math.ceil(0.08 * sum(leg.num_stages for leg in legs) / num_passes), 20)
    final = jump._replace(start=end, num_stages=max(final_stages, 1), resample_below=0.0)
    frozen = tuple(pilot.frames), (*legs, jump), final
    return Schedule(pilot.terrain, *frozen, work.num_particles, num_passes), variance
