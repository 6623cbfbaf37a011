"""The one driver: it asks a lineup's engines, applies ``tolerance``, and makes a plan's runs."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from pacjax import devices
from pacjax.bounds.events import Events
from pacjax.data.randomness import RUNS, key
from pacjax.engines.choice import Lineup, forgone_warning
from pacjax.engines.contract import Candidate, Engine, Goal, Plan, Problem, Run
from pacjax.errors import NoAgreementError
from pacjax.progress.bar import Tick, in_time, track, worth_keeping
from pacjax.progress.clock import NO_LIMIT, Clock, OutOfTimeError

# The version space is kept until its bound is this many times that of a soft target.
_PATIENCE = {"auto": 1.2, "best": 1.0}
# A soft target's bound can be as little as this share of its glimpse.
_ROUGHNESS = 0.85
# Under a time budget: the share of what is left that each of two rivals plans for.
_RIVALS_SHARE = 0.8
# A rough engine would fill that share to little purpose, and gets this one.
_ROUGH_SHARE = 0.25
# An exact engine's pilot may have to compile for this long.
_COMPILING_SECONDS = 3.0
# The share of the budget by which a run may expect to be late.
_OVERTIME = 0.05
_HALVED = "Two engines with priors of their own were weighed, so Maurer's delta was halved."
_TRY_BEST = (
    'For data like these, tolerance="best" is likely to give a tighter bound. To keep the better '
    "of two attempts, give each half of delta."
)

Aim = float | str | None
"""A total training loss, "auto", "best", or None for a soft target."""


class Pick(NamedTuple):
    place: int
    """Of the engine."""
    found: Candidate
    patience: float = 1.0
    """How many times a rival's bound it may have, and still be kept."""
    notes: tuple[str, ...] = ()


def plans(lineup: Lineup, problem: Problem, events: Events, limit: Aim) -> Iterator[Plan]:
    """The plan, and then any to fall back on if all of its runs die."""
    yield (plan := _make_plan(lineup, problem, events, limit))
    # This is no retry: a soft target rests on Maurer's event, which has its own δ.
    if isinstance(limit, str) and plan.target.is_set:
        yield _make_plan(lineup, problem, events, None)


def _engine(kind: type[Engine], problem: Problem, events: Events, tick: Tick) -> Engine:
    return kind(problem, events, in_time(tick, problem.options.clock))


def _with_clock(problem: Problem, clock: Clock) -> Problem:
    """Each of two rivals plans for a share of the time left, so that the winner still has some."""
    options = problem.options
    if not options.clock.is_set:
        return problem
    options = dataclasses.replace(options, clock=clock)
    return dataclasses.replace(problem, options=options)


def _piloting(label: str, lineup: Lineup, problem: Problem) -> AbstractContextManager[Tick]:
    options = problem.options
    seconds = lineup.seconds(problem) / devices.num_batches()
    return track(label, None, options.progress, options.clock, seconds if seconds < math.inf else 0)


def _make_plan(lineup: Lineup, problem: Problem, events: Events, limit: Aim) -> Plan:
    if lineup.rival is not None:
        kind = lineup.rival.engines[0]
        share = _ROUGH_SHARE if kind.is_rough() else _RIVALS_SHARE
        own = _with_clock(problem, problem.options.clock.aim(share))
        with _piloting("fit", lineup.rival, problem) as tick:
            rival = _answer(_engine(kind, own, events, tick), Goal(None))
        if rival is not None:
            return _better_plan(lineup, rival, problem, events, limit)
    with _piloting("pilot", lineup, problem) as tick:
        pick = _pick(lineup, problem, events, tick, limit, math.inf)
        plan = _frozen(pick, lineup, problem, limit)
    if lineup.forgone is None or pick.found.forecast.conclusive:
        return plan
    return plan._replace(forgone=forgone_warning(lineup.forgone, problem))


def _better_plan(
    lineup: Lineup, rival: Candidate, problem: Problem, events: Events, limit: Aim
) -> Plan:
    """That of the exact engines, or of the rival that has been fitted."""
    assert lineup.rival is not None
    least = rival.forecast.bound
    plan = fitted = rival.freeze()._replace(method=lineup.rival.method)
    if not rival.forecast.conclusive:
        flagged = fitted._replace(forgone=forgone_warning(lineup, problem))
        with _piloting("pilot", lineup, problem) as tick:
            try:
                own = _with_clock(problem, problem.options.clock.part(_RIVALS_SHARE))
                # A compilation cannot be cut short, so none is begun without the time for it.
                seconds = min(lineup.seconds(problem), _COMPILING_SECONDS)
                own.options.clock.need(seconds, seconds)
                pick = _pick(lineup, own, events, tick, limit, least)
            except OutOfTimeError:
                plan = flagged
            else:
                if pick.found.forecast.bound <= pick.patience * least:
                    plan = _frozen(pick, lineup, problem, limit)
                elif lineup.rival.engines[0].is_rough():
                    plan = flagged
    if fitted.num_choices == 1 or plan.target.kind == "version space":
        return plan
    # The rival has priors of its own, so Maurer's event is claimed for two: each gets half of δ.
    return plan._replace(num_choices=2 * plan.num_choices, notes=(*plan.notes, _HALVED))


def _pick(
    lineup: Lineup, problem: Problem, events: Events, tick: Tick, limit: Aim, rival: float
) -> Pick:
    engines = [_engine(kind, problem, events, tick) for kind in lineup.engines]
    pick = _choose(engines, limit, rival)
    while pick.found.forecast.doubtful and (engines := engines[pick.place + 1 :]):
        pick = _choose(engines, limit, rival)
    return pick


def _frozen(pick: Pick, lineup: Lineup, problem: Problem, limit: Aim) -> Plan:
    if pick.found.forecast.bound == math.inf:
        raise NoAgreementError(_missed(problem, limit, pick.found))
    plan = pick.found.freeze()
    return plan._replace(method=lineup.method, notes=plan.notes + pick.notes)


def _answer(engine: Engine, goal: Goal) -> Candidate | None:
    with devices.deadline(engine.problem.options.clock.check):
        found = engine.pilot(goal)
    forecast = devices.agree(found and found.forecast)
    return found._replace(forecast=forecast) if forecast and found else None


def _ask(engines: list[Engine], goal: Goal) -> tuple[int, Candidate]:
    for place, engine in enumerate(engines):
        if found := _answer(engine, goal):
            return place, found
    raise AssertionError("The last engine of the table must take every goal.")


def _choose(engines: list[Engine], limit: Aim, rival: float) -> Pick:
    """The policy for targets, given a rival's bound."""
    if not isinstance(limit, str):
        return Pick(*_ask(engines, Goal(limit, rival=rival)))
    options = engines[0].problem.options
    # Any favour for the version space would put a step into a sweep, where it is given up.
    patience = 1.0 if options.is_compared else _PATIENCE[limit]
    place, hard = _ask(engines, Goal(0.0, patience, rival=rival))
    bound, glimpse, _, assured, *_ = hard.forecast
    is_favoured = assured and not options.is_compared
    # A version space that is always in reach is kept up to the error of a random guess.
    guessing = 1 - 1 / max(len(np.unique(engines[0].problem.rows.index)), 2)
    enough = guessing if is_favoured else patience * _ROUGHNESS * glimpse.bound
    if options.method == "auto":
        enough = min(enough, patience * glimpse.bound, patience * rival)
    if limit == "auto" and bound < enough:
        return Pick(place, hard, patience, (_TRY_BEST,) * (bound > patience * glimpse.bound))
    other, soft = _ask(engines, Goal(None, soft=glimpse, rival=rival))
    keep = bound < math.inf and bound <= patience * min(soft.forecast.bound, rival)
    return Pick(place, hard, patience) if keep else Pick(other, soft)


def _missed(problem: Problem, limit: Aim, found: Candidate) -> str:
    least, m = found.forecast.least_loss, round(problem.weights.sum())
    if not isinstance(limit, float) or least == math.inf:
        return found.advice
    remedy = (
        f"Pass tolerance={min(math.ceil(1000 * least / m + 1) / 1000, 1):g} or more, or "
        f'tolerance="auto" to let pacjax choose. {found.advice}'
    )
    if problem.options.is_balanced:
        seen = f"the least balanced error seen was {least / m:.4g}"
        return f"The tolerance was not reached: {seen}. {remedy}"
    what = "fewest errors" if problem.options.loss is None else "least total loss"
    return (
        f"The tolerance was not reached: it allows {limit:g}, and the {what} seen was {least:g} in "
        f"{m} rows. {remedy}"
    )


def _batch_size(plan: Plan) -> int:
    return devices.runs_per_batch() if plan.run_together else 1


def runs_at_once(plan: Plan) -> int:
    return devices.runs_at_once() if plan.run_together else devices.num_threads()


def make_runs(
    plan: Plan,
    seed: int,
    numbers: range,
    progress: bool,
    clock: Clock = NO_LIMIT,
    earlier: list[Run] | None = None,
) -> list[Run]:
    """A number fixes its run, on any number of devices.

    The runs are added to ``earlier``, in order and up to the first that the clock or Ctrl-C left
    unfinished. The clock never stops the only runs there are: late is better than never.
    """
    size, runs = _batch_size(plan), [] if earlier is None else earlier
    firsts, wanted = numbers[::size], len(runs) + len(numbers)
    finished: dict[int, list[Run]] = {}
    longest = 0.0

    def make(first: int) -> list[Run] | None:
        nonlocal longest
        began, keys = clock.used, [key(seed, RUNS, number) for number in range(first, first + size)]
        if (runs or finished) and longest > clock.left + _OVERTIME * clock.seconds:
            return None

        def step(steps: int = 1, seconds_left: float | None = None) -> None:
            if runs or firsts[0] in finished:
                clock.check()
            tick(steps)

        with contextlib.suppress(OutOfTimeError):
            together = plan.run_together
            finished[first] = together(keys, step) if together else [plan.run(keys[0], step)]
            longest = max(longest, clock.used - began)
            if first == firsts[0]:
                worth_keeping.set()
        return finished.get(first)

    num_own = len(firsts) if plan.run_together else devices.own_share(len(firsts))
    num_ticks = num_own * plan.num_steps
    try:
        # Each run has a core to itself, and then also rounds the same on any number of them.
        with track("runs", num_ticks, progress, clock) as tick, devices.one_blas_thread():
            if plan.run_together:
                batches = devices.map_here(make, firsts, devices.num_batches())
            else:
                batches = devices.map_everywhere(make, firsts)
        finished |= {first: own for first, own in zip(firsts, batches, strict=True) if own}
    finally:
        for first in itertools.takewhile(finished.__contains__, firsts):
            runs += finished[first][: wanted - len(runs)]
    return runs
