"""The main job: from a prior and labelled rows to a certificate."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pacjax import devices
from pacjax.bounds.checks import mean_bound
from pacjax.certificate.baselines import Baselines, error_bound, simple_baselines
from pacjax.certificate.certify import Origin, as_tuned, spend
from pacjax.certificate.held_out import vote_errors
from pacjax.certificate.making import Making, check_alone
from pacjax.certificate.record import Draws
from pacjax.data.arrays import Rows, as_working, contradiction, fingerprint, first_equal_row
from pacjax.data.options import Options, clock_for
from pacjax.data.randomness import BASELINE, generator, resample
from pacjax.data.study import Study, make_study, no_class_for
from pacjax.engines import choice, driver
from pacjax.engines.contract import Problem
from pacjax.errors import RETRY, NoAgreementError
from pacjax.families.base import Family
from pacjax.families.guard import NUM_CHECKED
from pacjax.families.probing import probes_agree
from pacjax.families.table import freeze
from pacjax.progress.clock import Clock, OutOfTimeError
from pacjax.result import Result, result_of
from pacjax.tracing import compiled, disk

# When every run dies, more of the same plan are tried, up to this many times as many.
_MAX_BATCHES = 3
# Of the certified rows, in the baseline that holds some out.
_HELD_SHARE = 0.3
# A time budget keeps this long for the diagnostics and the guard, which import and compile,
_REPORT_SECONDS = 1.0
# but no more than this share of itself.
_REPORT_SHARE = 0.08


def analyze(
    prior: Any,
    x: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    delta: float = 0.05,
    tolerance: float | str = "auto",
    loss: Callable[..., Any] | None = None,
    class_weight: str | None = None,
    classes: Any = None,
    method: str = "auto",
    prior_fraction: float = 0.0,
    optimizer: Any = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = True,
    max_seconds: float | None = None,
    repeats: str = "auto",
    allow_target_in_x: bool = False,
) -> Result:
    """Sample the hypotheses that fit the data, and certify their average true loss.

    Args:
        prior: A NumPyro model that returns scores or ends in a site for the labels, or one from
            `pacjax.priors`. It must have been fixed without looking at these rows.
        x: An array or a sparse matrix with one row per example, used as it is; a DataFrame, which
            is encoded; or a dict of arrays, which are matched to the model's arguments by name.
        y: Labels: numbers, booleans or strings. With ``loss``, real values too, or several a row.
        test: Held-out ``(x, y)``. They are reported on, and never affect the certificate. The
            training rows are refused.
        delta: The chance, over the sample and the seed, that the certificate is wrong.
        tolerance: The training loss to allow: 0 for the version space, a share, ``"best"`` for
            the tightest target, or ``"auto"`` for the version space if it is within reach.
        loss: ``loss(scores, y)``, with one value in [0, 1] per row. By default, errors.
            `pacjax.losses` has some for regression.
        class_weight: ``"balanced"`` fits and certifies the mean of the classes' errors, in which
            a rare class counts as much as a common one. Every loss in the result is then that.
        classes: The labels in the order of the scores. By default they are sorted, or for an
            ordered Categorical in its own order.
        method: ``"smc"``, ``"gp"``, ``"variational"``, or ``"auto"`` to go by forecasts of
            bound and time.
        prior_fraction: The share of the rows to learn the prior on. The rest are certified.
        optimizer: An optax optimiser for learning the prior and for ``"variational"``.
        effort: Scales the work. The error of ``log_mass`` falls as it grows.
        seed: Fixes the result. Keeping the best of several seeds needs ``delta`` divided.
        progress: Whether long work shows a progress bar on standard error.
        max_seconds: A time budget, compilation included. The work is sized to fit it, so a seed
            no longer fixes the result.
        repeats: With ``"auto"``, equal rows that far outnumber chance may be copies, and each
            bound holds even if they are. ``"independent"`` states that they are separate draws.
        allow_target_in_x: Accept a column of ``x`` that gives every label, as when the concept
            to learn is one of the inputs.

    Raises:
        NoAgreementError: A numeric ``tolerance`` was not reached.
        TimeoutError: ``max_seconds`` allows no certificate. It is a ValueError too.

    >>> from pacjax import priors
    >>> result = analyze(priors.linear(intercept=False), np.eye(30), np.ones(30), tolerance=0)
    >>> round(result.log_mass / np.log(2))
    -30
    """
    options = Options(
        delta=delta,
        tolerance=tolerance,
        loss=loss,
        class_weight=class_weight,
        method=method,
        prior_fraction=prior_fraction,
        optimizer=optimizer,
        effort=effort,
        seed=seed,
        progress=progress,
        repeats=repeats,
        allow_target_in_x=allow_target_in_x,
        clock=clock_for(max_seconds),
    )
    return analyze_study(prior, study_for(x, y, test, classes, options), options)


def study_for(
    x: Any, y: Any, test: Any, classes: Any, options: Options, *, test_is_split: bool = False
) -> Study:
    choice.check_method(options)
    check_alone(options.clock)
    disk.enable()
    study = make_study(x, y, test, classes, options, test_is_split=test_is_split)
    if not devices.is_alone():
        parts = [fingerprint(rows) for rows, _ in study.named_parts()]
        devices.check_same("rows", repr([parts, study.classes]))
        settings = options.describe(options.method) | {"progress": None, "delta": options.delta}
        devices.check_same("options", repr(settings))
    return study


def analyze_study(prior: Any, study: Study, options: Options) -> Result:
    with devices.turn(), devices.precision(dtype := devices.working_dtype()):
        compiled.tidy()
        began = time.perf_counter()
        family, study = _frozen(prior, study, options)
        lineup = choice.line_up(Problem(family, study.rows, options))
        prior_bound = None
        if options.prior_fraction > 0:
            assert study.aside is not None
            with devices.deadline(options.clock.check):
                family = family.learn(study.aside, options)
                prior_bound = _prior_bound(family, study, options)
        # A copy, which holds nothing that an engine fits to the rows or caches on them.
        unfitted = family.for_rows(study.rows)
        baselines = Baselines(
            simple_baselines(study.rows, family.loss, options.is_balanced),
            functools.partial(_holdout_bound, unfitted, study, options, dtype),
        )
        result = _analyzed(family, lineup, study, options, prior_bound, baselines)
        return dataclasses.replace(result, seconds=time.perf_counter() - began, _prior=prior)


def _frozen(prior: Any, given: Study, options: Options) -> tuple[Family, Study]:
    """The prior as a family, and the rows as it reads them."""
    family, study = freeze(prior, given, options)
    study.check_inputs_by_name(options)
    if options.is_balanced and study.unknown_label is not None:
        raise no_class_for(study.unknown_label)
    if study.rows is not given.rows or study.features is not given.features:
        study = study.screened(options)
    if not devices.is_alone():
        own = family.probe()
        devices.check_same("prior", repr(probes_agree(own, devices.agree(own))))
    return family, study


def _prior_bound(family: Family, study: Study, options: Options) -> float:
    distinct = study.distinct.certified
    samples = [study.rows] if distinct is None else [study.rows, study.rows.take(distinct)]

    def on(rows: Rows) -> float:
        strata = _strata(rows, study, options)
        delta = options.own_delta / len(strata)
        return mean_bound(
            [family.prior_bound(rows.take(own), delta) if own.any() else 1.0 for own in strata]
        )

    return max(map(on, samples))


def _strata(rows: Rows, study: Study, options: Options) -> list[np.ndarray]:
    """Masks of the rows that are bounded by themselves: all at once, or if balanced by class."""
    if not options.is_balanced:
        return [np.ones(len(rows.index), bool)]
    assert study.classes is not None
    return [rows.index == place for place in range(len(study.classes))]


def _holdout_bound(family: Family, study: Study, options: Options, dtype: Any) -> float | None:
    """The same analysis of part of the certified rows, and its vote's bound from the rest."""
    if (m := len(study.rows.x)) < 2:
        return None
    order = generator(options.seed, BASELINE).permutation(m)
    held, kept = map(np.sort, np.split(order, [round(_HELD_SHARE * m)]))
    test = study.rows.take(held)
    parts: Any = {"rows": study.rows.take(kept), "row_numbers": study.row_numbers[kept]}
    study = dataclasses.replace(study, **parts, test=test, test_is_split=True).screened(options)
    budget = options.clock.seconds if options.clock.is_set else None
    options = dataclasses.replace(options, clock=clock_for(budget))
    family = family.for_rows(study.rows)
    with devices.turn(), devices.precision(dtype):
        lineup = choice.line_up(Problem(family, study.rows, options))
        found = _analyzed(family, lineup, study, options, None, Baselines({}))
    if options.loss is not None:
        return found.test_bound or 1.0
    wrong = vote_errors(found._predictor, found._draws.particles, found._draws.counts, test)
    is_distinct = np.ones(len(wrong), bool)
    if study.distinct.test is not None:
        is_distinct = np.isin(np.arange(len(wrong)), study.distinct.test)
    strata = _strata(test, study, options)
    delta = options.own_delta / len(strata)
    return mean_bound([error_bound(wrong[own], is_distinct[own], delta) for own in strata])


def _until_the_report(clock: Clock) -> Clock:
    return clock.less(min(_REPORT_SECONDS, _REPORT_SHARE * clock.seconds))


def _analyzed(
    family: Family,
    lineup: choice.Lineup,
    study: Study,
    options: Options,
    prior_bound: float | None,
    baselines: Baselines,
) -> Result:
    options = dataclasses.replace(options, clock=_until_the_report(options.clock))
    problem = Problem(family, study.rows, options, study.copies)
    soft_only = lineup.engines[0].soft_only
    events = spend(options, len(study.rows.x), soft_only)
    tuned = as_tuned(events, study, options)
    facts = {"device": devices.describe(), "fingerprint": fingerprint(study.rows)}
    # Even a pilot that fails has told the user something about the sample.
    with _stating_the_cost_of_a_retry(NoAgreementError), contextlib.ExitStack() as counted:
        limit: driver.Aim = None
        warnings: tuple[str, ...] = ()
        if not soft_only:
            asked = options.limit(tuned.maurer.num_rows)
            limit, warnings = _first_limit(family, study, options, asked)
        warnings += tuple(study.warnings())
        for plan in driver.plans(lineup, problem, tuned, limit):
            # Running out of time is free of cost only until some run has counted.
            counted.enter_context(_stating_the_cost_of_a_retry(OutOfTimeError))
            origin = Origin(plan, plan.family or family, study, options, events, prior_bound)
            settings = options.describe(plan.method) | facts
            with _stating_the_cost_of_a_retry(ValueError):
                if result := _certified(Making(origin, [], settings, warnings), baselines):
                    return result
        if options.clock.is_set:
            raise options.clock.fell_short()
        raise NoAgreementError(
            f"The pilot reached the target, but none of {_MAX_BATCHES * plan.num_runs} counted "
            "runs did, or only by margins that rounding could reverse. Raise effort, or pass "
            'tolerance="best".'
        )


@contextlib.contextmanager
def _stating_the_cost_of_a_retry(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if type(error) is kind:
            error.args = (f"{error} {RETRY}",)
        raise


def _certified(making: Making, baselines: Baselines) -> Result | None:
    plan, options = making.origin.plan, making.origin.options
    for _ in range(_MAX_BATCHES):
        making, found = making.extended(plan.num_runs, options.progress, options.clock)
        if found:
            result = result_of(making, found, baselines)
            draws = result._draws
            picks = np.resize(np.unique(resample(draws.counts, NUM_CHECKED)), NUM_CHECKED)
            _guard(making.origin, draws, picks)
            return result
        options.clock.check()
    return None


def _guard(origin: Origin, draws: Draws, picks: np.ndarray) -> None:
    """Those draws' training losses, as the certificate used them, against the user's own code."""
    rows = origin.study.rows
    losses = draws.stats["train_loss"][picks]
    if draws.class_sizes is not None and draws.class_losses is not None:
        losses = draws.class_losses[0][picks] @ draws.class_sizes[0] / len(rows.x)
    origin.family.check(draws.particles[picks], losses, rows)


def _first_limit(
    family: Family, study: Study, options: Options, limit: float | str
) -> tuple[driver.Aim, tuple[str, ...]]:
    """What to ask for, and what to say, given rows that no hypothesis can tell apart."""
    rows = study.rows
    if limit not in (0, "auto", "best") or options.loss or family.dtype is None:
        return limit, ()
    if (pair := contradiction(as_working(rows.x, family.dtype), rows.index)) is None:
        return limit, ()
    how, remedy = "are equal", 'Pass a tolerance above 0, or tolerance="auto".'
    if rounded := bool(first_equal_row(rows.x[list(pair)])[1] == 1):
        how = f"became equal in {family.dtype}"
        remedy = 'Call jax.config.update("jax_enable_x64", True) to keep them apart.'
    names = study.row_names.format(*study.row_numbers[list(pair)])
    message = f"{names} {how} but have different labels, so U is empty. {remedy}"
    if limit == 0:
        raise NoAgreementError(message)
    return None, (message,) * rounded
