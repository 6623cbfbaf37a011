"""Which target to condition on, and a path that reaches it."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from pacjax.bounds.events import Events, best_temperature
from pacjax.data.options import Options
from pacjax.engines.anneal.inspect import inspect
from pacjax.engines.anneal.pilot import Pilot
from pacjax.engines.anneal.potential import FULL_STRENGTH, Potential, Terrain
from pacjax.engines.anneal.work import size_up
from pacjax.engines.contract import Glimpse, Goal, Target
from pacjax.progress import Tick

# Past this price for a unit of loss, a set that is still not reached is given up.
_MAX_EXCESS = 1e7
_MAX_ATTEMPTS = 4
# The version space is out of reach if this much more pressure has left this share of the loss,
# and that is more than a stray row or two.
_STALLED_PRESSURE, _STALLED_SHARE, _STRAY_LOSS = 100, 0.9, 2.5
# In ln price. The bound is flat near its best price.
_NEAR_PRICE = 0.25
# Toward a set: the least price, the largest factor between two tries, and the deviations of the
# loss within which its mean must come to the limit.
_LEAST_PRICE, _PRICE_FACTOR, _NEAR_LIMIT = 0.05, 3, 1.5


class Route(NamedTuple):
    target: Target
    pilot: Pilot
    """Stopped where one reweighting reaches the target."""

    @property
    def end(self) -> Potential:
        excess = math.inf if self.target.is_set else self.target.value
        return Potential(0.0, self.pilot.potential.sharpness, excess)


class Search:
    def __init__(self, terrain: Terrain, events: Events, options: Options, tick: Tick) -> None:
        self.terrain, self._sharpness, self.costs = inspect(terrain, options.seed)
        self.events, self._seed, self._tick = events, options.seed, tick
        self.work, self.num_rows = size_up(terrain, options.effort), len(terrain.rows.x)
        self.glimpse, self._attempts = Glimpse(), itertools.count()

    def find(self, goal: Goal) -> tuple[Route, float]:
        """A route, and about the bound that it gives; infinite if it falls short of the goal."""
        if goal.limit is None:
            if goal.soft is None:
                self._toward_zero(1.0)
            route = self._toward_gibbs(goal.soft or self.glimpse)
            return route, self._soft_bound(route.pilot)
        pilot = self._toward_set(goal.limit) if goal.limit else self._toward_zero(goal.patience)
        bound = self._soft_bound(pilot) if goal.limit else self.events.hard_bound(-pilot.log_mass)
        reached = pilot.can_jump(math.inf, goal.limit)
        return Route(Target.within(goal.limit), pilot), bound if reached else math.inf

    def _loss(self, pilot: Pilot) -> float:
        return min(pilot.mean(pilot.seen.total_loss) / self.num_rows, 1.0)

    def _soft_bound(self, pilot: Pilot) -> float:
        return self.events.soft_bound(pilot.mean(pilot.seen.total_loss), pilot.kl)

    def _pilot(self, limit: float = 0.0, price: float | None = None) -> Pilot:
        dtype = self.terrain.hypotheses.dtype
        caps = None
        if price is not None and self.costs is not None:
            caps = (price * self.costs / FULL_STRENGTH).astype(dtype)
        terrain = dataclasses.replace(self.terrain, limit=dtype.type(limit), caps=caps)
        attempt = next(self._attempts)
        return Pilot(terrain, self.work, self._sharpness, self._seed, attempt, self._tick)

    def _tighten(self, pilot: Pilot, stop: Callable[[], bool]) -> None:
        """Raise the price of loss over the limit, doubling it, until ``stop``."""
        if pilot.potential.strength > 0:
            pilot.steer = pilot.steer or pilot.potential
        while not (stop() or pilot.exhausted or pilot.potential.excess >= _MAX_EXCESS):
            goal = pilot.potential._replace(excess=max(2 * pilot.potential.excess, 1.0))
            any(stop() for _ in pilot.blend(goal))

    def _toward_zero(self, patience: float) -> Pilot:
        """Head for the version space until its bound is ``patience`` times a soft one's."""
        pilot = self._pilot()
        history: list[tuple[float, float]] = []

        def hopeless() -> bool:
            if patience == math.inf:
                return False
            self.glimpse = min(self.glimpse, Glimpse(self._soft_bound(pilot), self._loss(pilot)))
            # The mass so far exceeds the version space's, so its bound can only get worse.
            if self.events.hard_bound(-pilot.log_mass) > patience * self.glimpse.bound:
                return True
            strength, sharpness, excess = pilot.potential
            if excess < 1 and (strength < FULL_STRENGTH or self.terrain.flat is not None):
                return False
            pressure, total = sharpness * max(excess, 1), pilot.mean(pilot.seen.total_loss)
            history.append((pressure, total))
            earlier = [old for before, old in history if pressure > _STALLED_PRESSURE * before]
            stalled = total > _STALLED_SHARE * min(earlier, default=math.inf)
            return stalled and (total > _STRAY_LOSS or self.costs is None)

        def stop() -> bool:
            return pilot.exhausted or hopeless() or pilot.can_jump(math.inf, 0)

        if not stop() and self.costs is not None:
            any(stop() for _ in pilot.sharpen())
        self._tighten(pilot, stop)
        return pilot

    def _toward_price(self, price: float, limit: float) -> Pilot:
        """Reach the point where reweighting gives each unit of loss this price."""
        pilot = self._pilot(limit, price)
        if self.costs is not None and not pilot.can_jump(price, 0):
            any(pilot.can_jump(price, 0) for _ in pilot.sharpen())
            pilot.steer = pilot.potential
        return pilot

    def _toward_gibbs(self, glimpse: Glimpse) -> Route:
        price, routes = best_temperature(glimpse.train_loss, glimpse.bound, self.num_rows), []
        for _ in range(_MAX_ATTEMPTS - 1):
            pilot = self._toward_price(price, 0.0)
            if not pilot.can_jump(price, 0):
                goal = pilot.potential._replace(strength=0.0, excess=price)
                any(pilot.can_jump(price, 0) for _ in pilot.blend(goal))
            routes.append(Route(Target("gibbs", price), pilot))
            better = best_temperature(self._loss(pilot), self._soft_bound(pilot), self.num_rows)
            if abs(math.log(better / price)) < _NEAR_PRICE:
                break
            price = better
        return min(routes, key=lambda route: self._soft_bound(route.pilot))

    def _toward_set(self, limit: float) -> Pilot:
        """Find the price at which the mean loss is near the limit, then charge only above it."""
        pilot = self._pilot(limit)
        if pilot.can_jump(math.inf, limit):
            return pilot
        if self.costs is not None:
            share, start = limit / self.num_rows, self._loss(pilot)
            price = max(best_temperature(share, start, self.num_rows) / 2, _LEAST_PRICE)
            for _ in range(_MAX_ATTEMPTS):
                pilot, used = self._toward_price(price, limit), price
                gap = pilot.mean(pilot.seen.total_loss) - limit
                variance = max(pilot.mean((pilot.seen.total_loss - limit - gap) ** 2), 1.0)
                if abs(gap) <= _NEAR_LIMIT * math.sqrt(variance):
                    break
                price = min(
                    max(price + gap / variance, price / _PRICE_FACTOR), _PRICE_FACTOR * price
                )
            # Stopping early here would miss the part of the set just under the limit.
            for _ in pilot.blend(pilot.potential._replace(strength=0.0, excess=used)):
                pass
        self._tighten(pilot, lambda: pilot.can_jump(math.inf, limit))
        return pilot
