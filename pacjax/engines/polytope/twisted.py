"""Twisted sequential Monte Carlo for Gaussian processes; see docs/gaussian-processes.md."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from pacjax import devices
from pacjax.engines.contract import Candidate, Engine, Forecast, Goal, LeftOut, Plan, Problem
from pacjax.engines.polytope import sampler
from pacjax.engines.polytope.cavities import Cavities, left_out
from pacjax.engines.polytope.reweighting import Recipe, run
from pacjax.engines.polytope.search import NUM_KEPT, Trial, Trials
from pacjax.families.process.ep import Propagation, Signs
from pacjax.families.process.family import ProcessFamily
from pacjax.families.process.latent import Latent
from pacjax.families.process.matrices import submatrix
from pacjax.progress.clock import timed

# Up to that many rows runs cost next to nothing, and more of them steady the standard error.
_NUM_RUNS, _NUM_CHEAP_RUNS, _FEW_ROWS = 8, 24, 100
# At effort 1: the standard error to aim for, and a run's most particles times coordinates.
_WANTED_ERROR, _MAX_DRAWS = 0.02, 8e5
# A run's particles: the fewest at any effort; and at effort 1 the fewest, as many as are always
# taken if `_MAX_DRAWS` allows, and the most.
_LEAST, _FEW, _USUAL, _MOST = 4, 128, 512, 2**15
# A run holds all its draws; more effort than that goes into more runs.
_MAX_HELD = 2e7
# Variances of a run's ln Ẑ: past the first another engine may do better; the second gets a warning.
_DOUBTFUL, _POOR = 1, 4
# Up to this many rows times rank, another pilot costs little. Up to this rank, it is sure to win.
_MAX_DOUBTED, _MAX_THIN_RANK = 1e5, 5
# Past this many rows, BLAS's own threads pay.
_MAX_ONE_THREAD = 1500
# The work in products of two covariances, at least and at most; and the size of one that is timed.
_FEWEST_PRODUCTS, _AMPLE_PRODUCTS, _TIMED_SIZE = 5, 20, 768
# For the forecast: the runs' seconds for each row.
_SECONDS_BY_ROW = 4e-3
# And the factorisations', for the cube of the rows.
_SECONDS_BY_CUBE = 8e-11
# A fit for left-out copies: its most sweeps,
_MOST_SWEEPS = 30
# the change of its sites at which it has settled,
_SETTLED = 0.03
# and the share of a score's variance that is added, since two groups may have one input.
_LEAST_NOISE = 1e-6
_TOO_SINGULAR = (
    "The covariance is too near singular for float64 on these labels. Give the prior some noise=, "
    "or a shorter length scale."
)


def _size_up(size: int, variance: float, effort: float) -> tuple[int, int]:
    """Particles and runs. They follow from sizes and the pilot, never from a clock."""
    wanted = min(variance / (_NUM_RUNS * _WANTED_ERROR**2), _MAX_DRAWS / size, _MOST)
    total = effort * max(wanted, min(_USUAL, _MAX_DRAWS / size), _FEW)
    num_particles = max(min(total, _MAX_HELD / size), _LEAST)
    num_runs = _NUM_CHEAP_RUNS if size <= _FEW_ROWS else _NUM_RUNS
    return math.ceil(num_particles), max(num_runs, round(_NUM_RUNS * total / num_particles))


def _left_out(problem: Problem, latent: Latent, recipe: Recipe, _: float) -> LeftOut:
    assert recipe.cavities is not None
    groups = problem.groups
    firsts = np.unique(groups, return_index=True)[1]
    kept = latent.places[firsts]
    if np.array_equal(kept[groups], latent.places):
        return left_out(problem, recipe.cavities, latent.places, recipe.price)
    # Copies with scores of their own would vouch for each other, so one stands for each group.
    whole = latent.blurred(recipe.blur)
    signs = Signs(
        cov=submatrix(whole.cov, kept),
        mean=whole.mean[kept],
        signs=2.0 * problem.rows.index[firsts] - 1,
        costs=problem.group_weights[firsts],
        noise=np.asarray(whole.noise)[kept] + _LEAST_NOISE * np.diag(whole.cov)[kept],
    )
    fit = Propagation(signs, latent.freedom() + recipe.blur**2 + _LEAST_NOISE)
    for _ in range(_MOST_SWEEPS):
        fit.sweep(recipe.price)
        if fit.change < _SETTLED:
            break
    return left_out(problem, Cavities.of(fit), groups, recipe.price)


class Twisted(Engine):
    refusal = 'method="gp" needs a Gaussian-process prior, such as priors.rbf().'

    @staticmethod
    def supports(problem: Problem) -> bool:
        return isinstance(problem.family, ProcessFamily | Latent)

    @staticmethod
    def seconds(problem: Problem) -> float | None:
        """It runs on the host, whatever the device."""
        if isinstance(problem.family, ProcessFamily) and problem.family.num_scores > 1:
            return math.inf
        if problem.options.loss is not None:
            return None
        size = len(problem.rows.x)
        return _SECONDS_BY_ROW * size + _SECONDS_BY_CUBE * size**3

    @functools.cached_property
    def _trials(self) -> Trials:
        family: Any = self.problem.family
        latent = family if isinstance(family, Latent) else family.latent
        latent = latent.weighted(self.problem.rows.index, self.problem.weights)
        return Trials(latent, self.events, self.problem.options.seed, self.tick)

    def _threads(self) -> contextlib.AbstractContextManager[None]:
        small = len(self._trials.latent.mean) <= _MAX_ONE_THREAD
        return devices.one_blas_thread() if small else contextlib.nullcontext()

    def _check_time(self) -> None:
        """Before the first factorisation, which nothing can interrupt."""
        clock, size = self.problem.options.clock, len(self.problem.rows.x)
        if clock.is_set and size > _MAX_ONE_THREAD and "_trials" not in vars(self):
            square = np.ones((_TIMED_SIZE, _TIMED_SIZE))
            seconds = timed(lambda: square @ square.copy())
            products = seconds * (size / _TIMED_SIZE) ** 3
            clock.need(_FEWEST_PRODUCTS * products, _AMPLE_PRODUCTS * products)

    def pilot(self, goal: Goal) -> Candidate | None:
        if self.problem.options.loss is not None or not self.supports(self.problem):
            return None
        self._check_time()
        trials, latent = self._trials, self._trials.latent
        size, rank = len(latent.mean), len(latent.factor.pivots)
        with self._threads():
            trial = devices.agree(trials.find(goal))
        if trial is None:
            doubtful = goal.limit is None or goal.limit >= latent.num_unavoidable
        else:
            thin = goal.limit == 0 and 0 < rank <= min(size / 3, _MAX_THIN_RANK)
            doubtful = (
                thin or not trial.variance / _size_up(size, trial.variance, 1)[0] <= _DOUBTFUL
            )
        doubtful = doubtful and len(latent.places) * rank <= _MAX_DOUBTED
        bound, fewest = trial.bound if trial else math.inf, trials.fewest_errors
        forecast = Forecast(bound, trials.glimpse, fewest, trials.regular, doubtful)
        lost = goal.limit is None or fewest == math.inf
        advice = _TOO_SINGULAR if lost else "A prior with noise= may also fit."
        return Candidate(forecast, lambda: self._freeze(trial), advice)

    def _freeze(self, trial: Trial | None) -> Plan:
        assert trial is not None, "a goal that was missed is never frozen"
        with self._threads():
            prepared = self._trials.prepared(trial.recipe)
        effort = self.problem.options.effort
        size, num_runs = _size_up(len(trial.recipe.order), trial.variance, effort)
        return Plan(
            trial.recipe.target,
            lambda key, tick: run(prepared, size, NUM_KEPT, np.random.default_rng(key), tick).run,
            num_runs,
            sampler.num_ticks(prepared.proposal),
            lacks="particles for this covariance" if trial.variance / size > _POOR else "",
            left_out=functools.partial(_left_out, self.problem, prepared.latent, trial.recipe),
        )
