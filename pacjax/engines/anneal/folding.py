"""Left-out rows by short runs along the counted runs' own path, each with a fold masked."""

import math

import numpy as np

from pacjax.data.randomness import Key
from pacjax.engines.anneal.path import Path
from pacjax.engines.anneal.pilot import NUM_ISLANDS
from pacjax.engines.anneal.run import Schedule, uncounted_run
from pacjax.engines.anneal.search import Search
from pacjax.engines.contract import Problem
from pacjax.engines.folds import Folds, share_of_work

# Forecasts, in seconds: of starting a segment on the device,
_SEGMENT_SECONDS = 1.5e-3
# and of what every analysis does beside its pilots and runs.
_FIXED_SECONDS = 1.0
# Numbers of folds, and of partitions into them, the best first.
_LAYOUTS = ((10, 2), (6, 2), (4, 2), (4, 1))
# A run with fewer stages than this for each leg falls behind its path.
_FEWEST_STAGES = 2
# A fold's draws, and the passes that it may take to get them.
_NUM_DRAWS = 64
_MOST_PASSES = 4


def _seconds(path: Path, num_runs: int, search: Search) -> float:
    """A forecast of the whole analysis, for one core or accelerator."""
    stage_seconds = search.work.run_seconds
    run_seconds = path.bounds[-1] * stage_seconds + path.num_segments * _SEGMENT_SECONDS
    leg_seconds = search.work.num_pilot_stages * stage_seconds + 2 * _SEGMENT_SECONDS
    return _FIXED_SECONDS + NUM_ISLANDS * search.num_legs * leg_seconds + num_runs * run_seconds


def folds(problem: Problem, schedule: Schedule, num_runs: int, search: Search) -> Folds:
    """As many as can be afforded beside ``num_runs`` runs of that schedule."""
    num_passes = min(math.ceil(_NUM_DRAWS / schedule.num_particles), _MOST_PASSES)
    path = schedule.path.without_last(schedule.num_passes - num_passes)
    seconds = share_of_work(problem.options) * _seconds(schedule.path, num_runs, search)
    overhead = (path.num_segments + num_passes + 2) * _SEGMENT_SECONDS
    for layout in _LAYOUTS:
        num_stages = (seconds / math.prod(layout) - overhead) / search.work.run_seconds
        if num_stages >= _FEWEST_STAGES * len(path.num_stages):
            break
    terrain = schedule.terrain
    short = schedule._replace(
        path=path.hastened(num_stages / path.bounds[-1]),
        num_passes=num_passes,
        num_draws=min(_NUM_DRAWS, num_passes * schedule.num_particles),
    )

    def refit(is_left_out: np.ndarray, key: Key) -> np.ndarray:
        return uncounted_run(short._replace(terrain=terrain.without(is_left_out)), key)

    return Folds(problem, refit, *layout)
