"""Fitting a Gaussian to the bound: L-BFGS for its mean, a damped fixed point for its covariance."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from pacjax.bounds.events import Event, best_temperature
from pacjax.engines.gaussian.chunks import Spread, Sums
from pacjax.engines.gaussian.design import Design
from pacjax.engines.gaussian.posterior import Curvature, Posterior
from pacjax.progress.clock import NO_LIMIT, Clock

# The log loss's first sharpness, over a typical score; the factor to the next; and the most tried.
_FIRST_SHARPNESS, _SHARPER, _MOST_RUNGS = 4.0, 3.0, 12
# The ladder ends where the bound is worse and KL has grown this many times, plus that many nats.
_KL_GROWTH, _KL_SLACK = 1.25, 10.0
# At zero weights every row bends the log loss; near the fit, about this share of them do.
_BENDING_SHARE = 0.1
# The share of its way that the curvature goes in a round.
_DAMPING = 0.5
# A fit has settled when this many rounds have gained less than that share of the bound.
_PATIENCE, _SETTLED = 3, 1e-3
# Under a user's loss, the least price of the first round, and its decay. At the bound's own price
# the fit could stay at the prior, which is a local minimum.
_WARM_PRICE, _COOLING = 2.0, 0.7
_NUM_STEPS, _MOST_HALVINGS, _SUFFICIENT, _NEGLIGIBLE = 8, 8, 1e-4, 1e-2
# The leading weights that share a full covariance: one for this many rows, or that many for each
# column, within those limits.
_ROWS_PER_TOP, _TOP_PER_COLUMN, _TOP_SIZES = 4, 96, (512, 1280)
# The multiply-adds that a round may spend on them, and the step in their number for each column.
_TOP_WORK, _TOP_STEP = 2e10, 16
# Vectors are padded to a power of two from this, so that few sizes are ever compiled.
_SHORTEST = 4096
# Of a time budget, the most that the log losses get.
_START_SHARE = 0.55

_LBFGS = optax.scale_by_lbfgs(_NUM_STEPS)
_start, _direction = jax.jit(_LBFGS.init), jax.jit(_LBFGS.update)


class Fitted(NamedTuple):
    posterior: Posterior
    curvature: Curvature
    """That gave the posterior its covariance."""
    seen: Sums
    bound: float
    price: float
    """Nats per unit of total loss, where the bound is stationary."""


def _minimise(
    both: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int, dtype: Any
) -> np.ndarray:
    """A few steps from zero. The line search is on the host, since ``both`` spans the devices."""
    length = max(1 << (size - 1).bit_length(), _SHORTEST)

    def held(vector: np.ndarray) -> np.ndarray:
        return np.pad(vector, (0, length - size)).astype(dtype)

    point = np.zeros(size)
    (value, gradient), state = both(point), _start(held(point))
    for number in range(_NUM_STEPS):
        found, state = _direction(held(gradient), state, held(point))
        step = -np.asarray(found, np.float64)[:size]
        if number == 0 or not step @ gradient < 0:  # the error is not convex
            step = -gradient
        for _ in range(_MOST_HALVINGS):
            trial, slope = both(point + step)
            if trial <= value + _SUFFICIENT * (descent := step @ gradient):
                break
            step *= np.clip(np.nan_to_num(-descent / (2 * (trial - value - descent))), 0.1, 0.5)
        else:
            break
        point, gain, value, gradient = point + step, value - trial, trial, slope
        if gain < _NEGLIGIBLE:
            break
    return point


class Fitter:
    """``cost`` is in nats, beside KL. ``thoroughness`` scales the work on the covariance.

    A round starts only if it is likely to end within ``clock``; but the first always does.
    """

    def __init__(
        self,
        design: Design,
        event: Event,
        cost: float,
        thoroughness: float,
        clock: Clock = NO_LIMIT,
    ) -> None:
        self.cost, self._clock, self._round_seconds = cost, clock, 0.0
        self.design, self.event = design, event._replace(num_rows=design.total_weight)
        num_columns, width = design.shape
        affordable = math.sqrt(thoroughness * _TOP_WORK / design.num_readings)
        wanted = max(design.num_rows / _ROWS_PER_TOP, _TOP_PER_COLUMN * num_columns)
        most = np.clip(wanted, *_TOP_SIZES) * min(thoroughness, 1) ** 0.5
        top = min(most / num_columns, affordable)
        top = min(max(int(top if top < _TOP_STEP else top - top % _TOP_STEP), 1), width)
        flat = Curvature.flat(num_columns, top, width)
        prior = Posterior.of(np.zeros(design.shape), flat)
        self._spreads = design.spreads(prior)
        self.best, self._bends = self._assess(prior, flat, _FIRST_SHARPNESS / design.scale)

    def _assess(
        self, posterior: Posterior, curvature: Curvature, sharpness: float
    ) -> tuple[Fitted, Curvature]:
        seen, bends = self.design.survey(posterior, self._spreads, sharpness)
        if not all(np.isfinite(part).all() for part in (seen.total, *bends)):
            raise FloatingPointError(
                f"The Gaussian fit passed the range of {self.design.dtype}. Rescale the rows or "
                'the labels by a constant, or call jax.config.update("jax_enable_x64", True).'
            )
        m = self.design.total_weight
        loss = min(max(seen.total / m, 0.0), 1.0)
        bound = self.event.certificate(loss, posterior.kl + self.cost)
        # Near 1 the bound flattens, and would let KL grow at no cost.
        price = best_temperature(loss, min(bound, (1 + loss) / 2), m)
        return Fitted(posterior, curvature, seen, bound, price), bends

    def _round(
        self, mean: np.ndarray, curvature: Curvature, price: float, sharpness: float, then: float
    ) -> Fitted:
        """Set the covariance and move the mean. The next curvature is for sharpness ``then``."""
        began, design, posterior = self._clock.used, self.design, Posterior.of(mean, curvature)
        spreads: list[Spread] = design.spreads(posterior)

        # The covariance is about the inverse of the mean's Hessian, and so its preconditioner.
        def both(point: np.ndarray) -> tuple[float, np.ndarray]:
            weights = mean + posterior.stretch(point.reshape(mean.shape))
            total, slope = design.slope(weights, spreads, sharpness)
            gradient = posterior.pull_back(price * slope + weights).ravel()
            return price * total + float(np.square(weights).sum()) / 2, gradient

        moved = _minimise(both, mean.size, design.dtype).reshape(mean.shape)
        posterior = posterior._replace(mean=mean + posterior.stretch(moved))
        self._spreads = design.centred(spreads, posterior.mean)
        fit, self._bends = self._assess(posterior, curvature, then)
        self.best = min(self.best, fit, key=lambda one: one.bound)
        self._round_seconds = self._clock.used - began
        return fit

    def _rounds(self, most: int, clock: Clock) -> Iterator[int]:
        return itertools.takewhile(lambda _: self._round_seconds <= max(clock.left, 0), range(most))

    def _start(self) -> None:
        """Climb through ever sharper log losses, which are convex. It needs classes."""
        sharpness, best = _FIRST_SHARPNESS / self.design.scale, None
        mean, curvature = self.best.posterior.mean, self._bends.times(_BENDING_SHARE)
        for _ in self._rounds(_MOST_RUNGS, self._clock.part(_START_SHARE)):
            fit = self._round(mean, curvature, 1.0, sharpness, sharpness)
            if best is None or fit.bound < best.bound:
                best = fit
            elif fit.posterior.kl > _KL_GROWTH * best.posterior.kl + _KL_SLACK:
                break
            sharpness *= _SHARPER
            mean, curvature = fit.posterior.mean / math.sqrt(_SHARPER), self._bends.times(_SHARPER)

    def fit(self, num_rounds: int, has_classes: bool) -> Fitted:
        """The best after at most that many rounds on the bound itself."""
        if has_classes:
            self._start()
        fit = self.best
        bounds: list[float] = []
        warmth = _WARM_PRICE * (self.design.loss is not None or fit.posterior.kl == 0)
        self._spreads = self.design.spreads(fit.posterior)
        fit, self._bends = self._assess(fit.posterior, fit.curvature, 0.0)
        for _ in self._rounds(num_rounds, self._clock):
            price, warmth = max(fit.price, warmth), warmth * _COOLING
            curvature = fit.curvature.toward(self._bends.times(price), _DAMPING)
            fit = self._round(fit.posterior.mean, curvature, price, 0.0, 0.0)
            bounds += [fit.bound] * (warmth < fit.price)
            earlier = min(bounds[:-_PATIENCE], default=math.inf)
            if min(bounds, default=0) > (1 - _SETTLED) * earlier:
                break
        return self.best
