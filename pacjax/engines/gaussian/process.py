"""A Gaussian process as loadings: the member of its mixture, and the points that induce it.

Rough fits, the scouts, choose both. A member pays its weight in the mixture, and points are free.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pacjax import devices
from pacjax.engines.gaussian.design import Linear, Loadings
from pacjax.engines.gaussian.fit import Fitted
from pacjax.engines.gaussian.picker import Space
from pacjax.engines.gaussian.selection import ranking
from pacjax.families.process.family import ProcessFamily
from pacjax.families.process.induced import Inducing, independent
from pacjax.families.process.induced_family import InducedFamily
from pacjax.families.process.moments import Process
from pacjax.priors.kernels import Kernel
from pacjax.progress.clock import Clock, timed

# Inducing points: a scout's; the usual number at effort 1, and more by the root of the rows; and
# the most, in all and times the rows.
_SCOUT_POINTS, _USUAL_POINTS, _PER_ROOT, _MOST_POINTS, _MOST_VALUES = 256, 1024, 8, 4096, 1 << 28
# Rows times scores: a scout's, and the values that may rank features. Both take that many rows.
_SCOUT_SCORES, _RANKING_VALUES, _FEWEST_ROWS = 1 << 17, 1 << 23, 2048
# A list of members is left once one is this many times the bound of its best.
_WORSE = 1.03
_SUBSET_SIZES = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64)
# Of the mean pull: what every row has, so that the points also cover rows that are easy so far.
_LEAST_PULL = 0.05
# Under a time budget: the shares of it for scouts and for work that grows with the points, and how
# many times the usual points it may buy.
_SCOUTING_SHARE, _POINTS_SHARE, _MOST_GROWTH = 0.25, 0.4, 2
# That work, in passes over all rows and in products of the points' covariance; and the rows timed.
_NUM_PASSES, _CUBES, _TIMED_ROWS = 2.5, 10, 512
_MIXTURE = "The prior is a mixture. Its member with {} was fitted, which adds {:.1f} to KL."

Scout = Callable[[Linear, np.ndarray, float], tuple[Fitted, np.ndarray]]
"""Takes loadings, rows and a member's cost in nats. Gives the fit, and the rows of its pulls."""


class Member(NamedTuple):
    kernel: Kernel
    log_share: float


@dataclasses.dataclass
class Induction:
    family: ProcessFamily
    order: np.ndarray
    """The certified rows, shuffled."""
    rng: np.random.Generator
    clock: Clock

    def _process(self, kernel: Kernel) -> Process:
        return Process(dataclasses.replace(self.family.prior, kernel=kernel), self.family.rows.x)

    def _subsets(self, kernel: Kernel) -> Iterator[Member]:
        """A subset's weight is shared among those of its size k, which have 1/(k + 1)(k + 2)."""
        rows, num_scores = self.family.rows, self.family.num_scores
        size = kernel.features(rows.x[:1]).shape[1] - 1
        most = max(_RANKING_VALUES // (num_scores * max(size, _SUBSET_SIZES[-1])), _FEWEST_ROWS)
        few = rows.take(self.order[:most])
        targets = few.index == np.arange(num_scores)[:, None] + (num_scores == 1)
        if (few.index < 0).all():
            targets = few.y[None] > np.median(few.y)
        order = devices.agree(ranking(kernel.features(few.x), 1.0 * targets))
        for k in sorted({min(k, len(order)) for k in _SUBSET_SIZES}, reverse=True):
            log_count = math.log(math.comb(size, k))
            yield Member(
                kernel.keeping(sorted(order[:k])), -math.log((k + 1) * (k + 2)) - log_count
            )

    def _ladders(self) -> list[list[Member]]:
        kernel = self.family.prior.kernel
        if self.family.prior.anchors is not None:  # it was learned with this very kernel
            return [[Member(kernel, 0.0)]]
        if kernel.selective:
            return [list(self._subsets(kernel))]
        log_share = -math.log(sum(map(len, ladders := kernel.members())))
        return [[Member(member, log_share) for member in ladder] for ladder in ladders]

    def _points(self, process: Process, numbers: np.ndarray, most: int) -> np.ndarray:
        """The features of these rows; or the axes, where at most ``most`` of them span all."""
        x = self.family.rows.x
        if process.prior.kernel.explicit and (size := process.features(x[:1]).shape[1]) <= most:
            features = np.eye(size)
        else:
            features = process.features(x[np.sort(numbers)])
        return features[independent(process, features)]

    def _linear(self, inducing: Inducing) -> Linear:
        def at(numbers: np.ndarray) -> Loadings:
            cross, mean, variances = inducing.moments(self.family.rows.x[numbers])
            return Loadings(cross[:, None], mean, variances)

        rest = inducing.whitener, inducing.process.map
        return Linear(at, inducing.size, inducing.num_scores, *rest)

    def _scouted(
        self, ladders: list[list[Member]], scout: Scout, size: int
    ) -> tuple[int, np.ndarray]:
        """The best member's place, and the rows that pull hardest on its fit."""
        num_scores, most = self.family.num_scores, min(size, _SCOUT_POINTS)
        few = self.order[: max(_SCOUT_SCORES // num_scores, _FEWEST_ROWS, 2 * size)]
        found: list[tuple[float, int, np.ndarray, np.ndarray]] = []
        start, clock = 0, self.clock.part(_SCOUTING_SHARE)
        for ladder in ladders:
            least = math.inf
            for place, (kernel, log_share) in enumerate(ladder, start):
                if found and clock.left < 0:
                    break
                process = self._process(kernel)
                inducing = Inducing(process, self._points(process, few[:most], size), num_scores)
                fit, numbers = scout(self._linear(inducing), few, -log_share)
                found.append((fit.bound, place, fit.seen.pulls.astype(np.float64), numbers))
                if fit.bound > _WORSE * (least := min(least, fit.bound)):
                    break
            start += len(ladder)
        _, place, pulls, numbers = min(found, key=lambda one: one[:2])
        keys = self.rng.exponential(size=len(pulls)) / (pulls + (_LEAST_PULL * pulls.mean() or 1))
        return place, numbers[np.argsort(keys)[:size]]

    def _affordable(self, kernel: Kernel, most: float) -> int:
        """The most points that leave time for the fit, judged by the work on a few rows."""
        process, m, few = self._process(kernel), len(self.order), self.order[:_TIMED_ROWS]
        x, square = self.family.rows.x[few], np.ones((_TIMED_ROWS, _TIMED_ROWS))
        points = process.features(x[:_SCOUT_POINTS])

        inducing = Inducing(process, points[independent(process, points)], self.family.num_scores)
        per_row = timed(lambda: process.features(x)) / len(few)
        per_pair = max(timed(lambda: inducing.moments(x)) / len(few) - per_row, 0) / inducing.size
        per_product = timed(lambda: square @ square.copy()) / _TIMED_ROWS**3

        def seconds(size: int) -> float:
            """For the design and the certificate, each of which passes over all rows."""
            passes = m * (per_row + size * per_pair + size**2 * per_product)
            return _NUM_PASSES * passes / devices.num_threads() + _CUBES * size**3 * per_product

        self.clock.need(seconds(_SCOUT_POINTS), seconds(_SCOUT_POINTS) / _POINTS_SHARE)
        sizes = range(_SCOUT_POINTS, math.ceil(most) + _SCOUT_POINTS, _SCOUT_POINTS)
        allowed = _POINTS_SHARE * self.clock.left
        return max((size for size in sizes if seconds(size) <= allowed), default=_SCOUT_POINTS)

    def linearise(self, scout: Scout, delta: float) -> tuple[Space, Linear]:
        """``delta`` is for a training loss that has to be sampled."""
        family, m, ladders = self.family, len(self.order), self._ladders()
        members = [member for ladder in ladders for member in ladder]
        size = max(_USUAL_POINTS, _PER_ROOT * math.sqrt(m)) * math.sqrt(family.options.effort)
        most = min(_MOST_POINTS, _MOST_VALUES / m)
        size = max(round(min(size, most) / _SCOUT_POINTS), 1) * _SCOUT_POINTS
        if self.clock.is_set:
            size = self._affordable(members[0].kernel, min(most, _MOST_GROWTH * size, m))
        place, numbers = 0, self.order[:size]
        if len(members) > 1 or m > size:
            place, numbers = devices.agree(self._scouted(ladders, scout, size))
        kernel, log_share = members[place]
        process = self._process(kernel)
        points = devices.agree(self._points(process, numbers, size))
        inducing = Inducing(process, points, family.num_scores)
        places = np.arange(family.num_scores * inducing.size).reshape(family.num_scores, -1)
        notes = (_MIXTURE.format(kernel.describe(), -log_share),) if log_share < 0 else ()
        induced = InducedFamily.on(family, inducing, delta)
        space = Space(induced, places, places.size, np.dtype(np.float64), log_share, notes)
        return space, self._linear(inducing)
