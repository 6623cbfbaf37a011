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
# Multiply-adds beside the model's own: for each score, particle, variable, and variable in a loop.
_PER_SCORE, _PER_PARTICLE, _PER_VARIABLE, _PER_LOOP = 40, 1500, 200, 4000
# Up to each cost of a gradient: the particles of a run, and the runs.
_SIZES = ((5e3, 128, 8), (6e4, 64, 8), (3e5, 32, 6), (math.inf, 16, 4))
# The least length that a leg is credited with.
_SHORTEST_LEG = 0.15
# At the target: the draws that a run keeps, the share of its stages spent there, and most a pass.
_NUM_KEPT, _FINAL_SHARE, _MAX_FINAL_STAGES = 128, 0.08, 20


class Work(NamedTuple):
    num_particles: int
    num_runs: int
    num_pilot_stages: int
    cost: float
    """Of one particle's gradient, in multiply-adds."""


def size_up(terrain: Terrain, effort: float) -> Work:
    model, size = terrain.hypotheses, terrain.hypotheses.num_noise
    per_row = model.score_row.structure.cost + _PER_SCORE * math.prod(model.score_shape)
    each = _PER_VARIABLE + frames.rank(size) + _PER_LOOP * model.site_values.structure.has_loop
    cost = len(terrain.rows.x) * per_row + _PER_PARTICLE + each * size
    num_particles, num_runs = next(sizes for most, *sizes in _SIZES if cost < most)
    return Work(int(num_particles), int(num_runs), max(2, round(2 * math.sqrt(effort))), cost)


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
    lengths = np.maximum(pilot.lengths, _SHORTEST_LEG)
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
    jump = last._replace(steer=last.steer or last.start, resample_below=1.001)  # always
    num_passes = max(1, _NUM_KEPT // work.num_particles)
    final_stages = math.ceil(_FINAL_SHARE * sum(leg.num_stages for leg in legs) / num_passes)
    final_stages = min(max(final_stages, 1), _MAX_FINAL_STAGES)
    final = jump._replace(start=end, num_stages=final_stages, resample_below=0.0)
    frozen = tuple(pilot.frames), (*legs, jump), final
    return Schedule(pilot.terrain, *frozen, work.num_particles, num_passes), variance
