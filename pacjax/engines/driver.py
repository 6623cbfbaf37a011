"""The one driver: it picks the engines, applies ``tolerance``, and makes the runs of a plan."""

import contextlib
import dataclasses
import itertools
import math
import pkgutil
from collections.abc import Iterator
from typing import NamedTuple

from pacjax import devices
from pacjax.bounds.events import Events
from pacjax.data.options import Options
from pacjax.data.randomness import RUNS, key
from pacjax.engines import table
from pacjax.engines.contract import Candidate, Engine, Goal, Plan, Problem, Run
from pacjax.errors import NoAgreementError
from pacjax.progress.bar import in_time, track, worth_keeping
from pacjax.progress.clock import NO_LIMIT, Clock, OutOfTimeError

# The version space is kept until its bound is this many times that of a soft target.
_PATIENCE = {"auto": 1.2, "best": 1.0}
# A soft target's bound can be as little as this share of its glimpse.
_ROUGHNESS = 0.85
# Under a named method, "auto" keeps a version space that is always in reach, up to a coin's error.
_USELESS = 0.5
# Under a time budget: a rival's share of it, and the share by which a run may expect to be late.
_RIVALS_SHARE, _OVERTIME = 0.8, 0.05
_TRY_BEST = (
    'For data like these, tolerance="best" is likely to give a tighter bound. To keep the better '
    "of two attempts, give each half of delta."
)

Aim = float | str | None
"""A total training loss, "auto", "best", or None for a soft target."""


class Lineup(NamedTuple):
    method: str
    engines: list[type[Engine]]
    """The one that ``method`` names, then those to which it may leave the work."""
    rival: "Lineup | None" = None
    """An engine of another method, whose soft target is taken if it is forecast to be tighter."""


class Pick(NamedTuple):
    place: int
    """Of the engine."""
    found: Candidate
    patience: float = 1.0
    """How many times a rival's bound it may have, and still be kept."""
    notes: tuple[str, ...] = ()


def _lineups(method: str) -> list[Lineup]:
    engines = [pkgutil.resolve_name(engine) for _, engine in table.ENGINES]
    lineups = [Lineup(name, engines[place:]) for place, (name, _) in enumerate(table.ENGINES)]
    return [lineup for lineup in lineups if method in ("auto", lineup.method)]


def check_method(options: Options) -> None:
    if options.method not in table.methods():
        raise ValueError(f"method must be one of {table.methods()}, but is {options.method!r}.")
    soft_only = all(lineup.engines[0].soft_only for lineup in _lineups(options.method))
    if soft_only and not isinstance(options.tolerance, str):
        raise ValueError(
            f'method="{options.method}" cannot hold its draws inside a set. Leave tolerance out, '
            'or use method="smc".'
        )


def line_up(problem: Problem) -> Lineup:
    auto, rival = problem.options.method == "auto", None
    for lineup in _lineups(problem.options.method):
        if not (first := lineup.engines[0]).supports(problem):
            continue
        if not auto or first.suits(problem):
            return lineup._replace(rival=rival)
        if isinstance(problem.options.tolerance, str) and first.rivals(problem):
            rival = Lineup(lineup.method, [first])
    raise ValueError(first.refusal)


def plans(lineup: Lineup, problem: Problem, events: Events, limit: Aim) -> Iterator[Plan]:
    """The plan, and then any to fall back on if all of its runs die."""
    yield (plan := _make_plan(lineup, problem, events, limit))
    # This is no retry: a soft target rests on Maurer's event, which has its own δ.
    if isinstance(limit, str) and plan.target.is_set:
        yield _make_plan(lineup, problem, events, None)


def _share_of(problem: Problem, rival: Lineup | None) -> Problem:
    """Each of two rivals plans for a share of the time left, so that the winner still has some."""
    if rival is None or not (options := problem.options).clock.is_set:
        return problem
    options = dataclasses.replace(options, clock=options.clock.part(_RIVALS_SHARE))
    return dataclasses.replace(problem, options=options)


def _make_plan(lineup: Lineup, problem: Problem, events: Events, limit: Aim) -> Plan:
    with track("pilot", None, problem.options.progress, problem.options.clock) as tick:
        rival, least = lineup.rival, math.inf
        own, checked = _share_of(problem, rival), in_time(tick, problem.options.clock)
        if rival and (other := _answer(rival.engines[0](own, events, checked), Goal(None))):
            least, rivals_plan = other.forecast.bound, other.freeze()._replace(method=rival.method)
            if other.forecast.conclusive:
                return rivals_plan
        own = _share_of(problem, rival)
        engines = [kind(own, events, in_time(tick, own.options.clock)) for kind in lineup.engines]
        try:
            pick = _choose(engines, limit, least)
            while pick.found.forecast.doubtful and (engines := engines[pick.place + 1 :]):
                pick = _choose(engines, limit, least)
        except OutOfTimeError:
            if least == math.inf:
                raise
            return rivals_plan
        if pick.found.forecast.bound > pick.patience * least:
            return rivals_plan
        if pick.found.forecast.bound == math.inf:
            raise NoAgreementError(_missed(problem, limit, pick.found))
        plan = pick.found.freeze()
    return plan._replace(method=lineup.method, notes=plan.notes + pick.notes)


def _answer(engine: Engine, goal: Goal) -> Candidate | None:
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
        return Pick(*_ask(engines, Goal(limit)))
    patience = _PATIENCE[limit]
    place, hard = _ask(engines, Goal(0.0, patience))
    bound, glimpse, _, assured, *_ = hard.forecast
    enough = _USELESS if assured else patience * _ROUGHNESS * glimpse.bound
    if engines[0].problem.options.method == "auto":
        enough = min(enough, patience * glimpse.bound, patience * rival)
    if limit == "auto" and bound < enough:
        return Pick(place, hard, patience, (_TRY_BEST,) * (bound > patience * glimpse.bound))
    other, soft = _ask(engines, Goal(None, soft=glimpse))
    keep = bound < math.inf and bound <= patience * min(soft.forecast.bound, rival)
    return Pick(place, hard, patience) if keep else Pick(other, soft)


def _missed(problem: Problem, limit: Aim, found: Candidate) -> str:
    least, m = found.forecast.least_loss, len(problem.rows.x)
    if not isinstance(limit, float) or least == math.inf:
        return found.advice
    what = "fewest errors" if problem.options.loss is None else "least total loss"
    return (
        f"The tolerance was not reached: it allows {limit:g}, and the {what} seen was {least:g} in "
        f"{m} rows. Pass tolerance={min(math.ceil(1000 * least / m + 1) / 1000, 1):g} or more, or "
        f'tolerance="auto" to let pacjax choose. {found.advice}'
    )


def _batch_size(plan: Plan) -> int:
    return devices.runs_per_batch() if plan.run_together else 1


def runs_at_once(plan: Plan) -> int:
    return _batch_size(plan) * devices.num_threads()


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

        def step() -> None:
            if runs or firsts[0] in finished:
                clock.check()
            tick()

        with contextlib.suppress(OutOfTimeError):
            together = plan.run_together
            finished[first] = together(keys, step) if together else [plan.run(keys[0], step)]
            longest = max(longest, clock.used - began)
            if first == firsts[0]:
                worth_keeping.set()
        return finished.get(first)

    num_ticks = devices.own_share(len(firsts)) * plan.num_steps
    try:
        # Each run has a core to itself, and then also rounds the same on any number of them.
        with track("runs", num_ticks, progress, clock) as tick, devices.one_blas_thread():
            batches = devices.map_everywhere(make, firsts)
        finished |= {first: own for first, own in zip(firsts, batches, strict=True) if own}
    finally:
        for first in itertools.takewhile(finished.__contains__, firsts):
            runs += finished[first][: wanted - len(runs)]
    return runs
