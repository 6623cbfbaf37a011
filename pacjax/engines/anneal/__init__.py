"""Annealed sequential Monte Carlo for any prior. docs/engines.md describes the method."""

import dataclasses
import functools
import math
from typing import Any

from pacjax import devices
from pacjax.engines.anneal import pacing, work
from pacjax.engines.anneal.potential import Terrain
from pacjax.engines.anneal.route import Route
from pacjax.engines.anneal.run import run
from pacjax.engines.anneal.search import Search
from pacjax.engines.contract import Candidate, Engine, Forecast, Goal, Plan

# Past this variance of one run's ln Ẑ, the runs' spread no longer shows how far they are off.
_MOST_VARIANCE = 4.0


class Anneal(Engine):
    @functools.cached_property
    def _search(self) -> Search:
        terrain = Terrain.of(*self.problem.model)
        return Search(terrain, self.events, self.problem.options, self.tick)

    def pilot(self, goal: Goal) -> Candidate:
        with devices.one_blas_thread():
            search = self._search
            route, bound = search.find(goal)
        forecast = Forecast(bound, search.glimpse, route.pilot.least_loss)
        return Candidate(forecast, lambda: self._freeze(route), "A richer prior may also fit.")

    def _size_up(self, route: Route, spacing: work.Spacing) -> tuple[float, int]:
        """The stages of all runs together, and the runs."""
        options, search = self.problem.options, self._search
        total = options.effort * spacing.worthwhile(
            search.work, search.gain(route), route.target.is_set
        )
        num_runs = spacing.num_runs(total)
        if options.clock.is_set:
            # A run on every core, for a whole number of rounds.
            width = devices.num_threads()
            hoped = options.clock.left / route.pilot.stage_seconds * width
            num_runs = math.ceil(spacing.num_runs(hoped) / width) * width
            total = min(
                pacing.affordable_stages(self.problem, route.pilot, num_runs), spacing.ample
            )
        return total, num_runs

    def _freeze(self, route: Route) -> Plan:
        sizes = self._search.work
        with devices.one_blas_thread():
            route.arrive()
        spacing = work.Spacing.of(route.pilot, sizes, route.last_ess)
        total, num_runs = self._size_up(route, spacing)
        schedule = spacing.schedule(route.pilot, route.price, sizes, total / num_runs)
        variance = spacing.friction / sum(leg.num_stages for leg in schedule.legs)
        # A program holds a traced function, so only the pilot's own findings cross processes.
        own = schedule.terrain
        hollow: Any = None
        bare = schedule._replace(terrain=dataclasses.replace(own, hypotheses=hollow, loss=hollow))
        target, variance, num_runs, bare = devices.agree((route.target, variance, num_runs, bare))
        terrain = dataclasses.replace(bare.terrain, hypotheses=own.hypotheses, loss=own.loss)
        schedule = bare._replace(terrain=terrain)
        return Plan(
            target,
            lambda key, tick: run(schedule, [key], tick)[0],
            num_runs,
            schedule.num_calls,
            functools.partial(run, schedule),
            lacks="stages for the length of the path" if variance > _MOST_VARIANCE else "",
        )
