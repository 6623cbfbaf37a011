"""Annealed sequential Monte Carlo for any prior. docs/engines.md describes the method."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pacjax import devices
from pacjax.data.randomness import Key
from pacjax.engines.anneal.potential import Terrain
from pacjax.engines.anneal.run import Schedule, run, weigh
from pacjax.engines.anneal.search import Route, Search
from pacjax.engines.anneal.work import freeze
from pacjax.engines.contract import Candidate, Engine, Forecast, Goal, Plan, Run
from pacjax.progress import Tick
from pacjax.tracing import internals

# Past this variance of one run's ln Ẑ, the runs' spread no longer shows how far they are off.
_MOST_VARIANCE = 1.0


class Anneal(Engine):
    @functools.cached_property
    def _search(self) -> Search:
        return Search(Terrain.of(*self.problem.model), self.events, self.problem.options, self.tick)

    def pilot(self, goal: Goal) -> Candidate:
        search = self._search
        with devices.one_blas_thread():
            route, bound = search.find(goal)
        forecast = Forecast(bound, search.glimpse, route.pilot.least_loss)
        return Candidate(forecast, lambda: self._freeze(route), "A richer prior may also fit.")

    def _freeze(self, route: Route) -> Plan:
        work = self._search.work
        with devices.one_blas_thread():
            route.pilot.arrive(route.end.excess, route.target.value * route.target.is_set)
        effort = self.problem.options.effort
        schedule, variance = freeze(route.pilot, route.end, work, effort)
        # A program holds a traced function, so only the pilot's own findings cross processes.
        own = schedule.terrain
        found = (own.limit, own.caps, own.smooth, own.flat)
        target, variance, found, rest = devices.agree((route.target, variance, found, schedule[1:]))
        schedule = Schedule(Terrain(own.hypotheses, own.rows, own.loss, *found), *rest)
        return Plan(
            target,
            lambda key, tick: _runs(schedule, [key], tick)[0],
            work.num_runs,
            len(schedule.legs) + schedule.num_passes,
            functools.partial(_runs, schedule),
            lacks="stages for the length of the path" if variance > _MOST_VARIANCE else "",
        )


def _runs(schedule: Schedule, keys: Sequence[Key], tick: Tick) -> list[Run]:
    waiting: list[Any] = []

    def after_leg(log_ratio: Any) -> None:
        # Wait one leg behind: the device stays busy, and Ctrl-C finds little queued.
        waiting.append(internals.unbatched(log_ratio))
        if len(waiting) > 1:
            jax.block_until_ready(waiting.pop(0))
        tick()

    with devices.precision(schedule.terrain.hypotheses.dtype):
        terrain, frames = jax.device_put((schedule.terrain, schedule.frames))
        here = schedule._replace(terrain=terrain, frames=frames)
        one = functools.partial(run, here, after_leg=after_leg)
        data: Any = np.stack([key.generate_state(2) for key in keys])
        return weigh(jax.device_get(one(data[0]) if len(keys) == 1 else jax.vmap(one)(data)))
