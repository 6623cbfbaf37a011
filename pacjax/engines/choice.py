"""Which engines are asked. ``method="auto"`` weighs the time of each against its likely bound.

The lineup decides how δ is spent, so nothing here may read a row's content or a clock's time.
"""

import math
import pkgutil
from typing import NamedTuple

from pacjax import devices
from pacjax.data.options import Options
from pacjax.engines import table
from pacjax.engines.contract import Engine, Problem
from pacjax.errors import CHEAPER, RETRY

# The seconds of one core or accelerator that it is worth to wait for 1% off the bound.
_WORTH = 18.0
# A fitted engine goes first, as a rival, if it takes under this share of the exact one's time.
_RIVALS_TIME = 0.3
# One that is rough seldom wins, so it gets only this share.
_ROUGH_RIVALS_TIME = 0.05
# An exact engine can be hurried into a time budget that is this share of its usual time.
_HURRIED = 0.25
# It may run out of a budget of up to this many times its usual time, and then needs a rival.
_SAFE = 2.0


class Lineup(NamedTuple):
    method: str
    engines: list[type[Engine]]
    """The one that ``method`` names, then those to which it may leave the work."""
    rival: "Lineup | None" = None
    """A fitted engine, whose target is taken if it is forecast to be tighter."""
    forgone: "Lineup | None" = None
    """The exact engines, if ``"auto"`` found them too slow to ask."""

    def seconds(self, problem: Problem) -> float:
        """The forecast of the first engine that gives one."""
        forecasts = (engine.seconds(problem) for engine in self.engines if engine.supports(problem))
        return next((seconds for seconds in forecasts if seconds is not None), 0.0)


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
    options = problem.options
    named = _lineups(options.method)
    able = [lineup for lineup in named if lineup.engines[0].supports(problem)]
    if not able:
        raise ValueError(named[-1].engines[0].refusal)
    if options.method != "auto":
        return able[0]
    suited = [lineup for lineup in able if lineup.engines[0].suits(problem)]
    exact = next(lineup for lineup in suited if not lineup.engines[0].soft_only)
    fitted = next((lineup for lineup in suited if lineup.engines[0].soft_only), None)
    if fitted is None or not isinstance(options.tolerance, str):
        return exact
    return _weigh(exact, fitted, problem)


def _weigh(exact: Lineup, fitted: Lineup, problem: Problem) -> Lineup:
    """Wait for an exact engine for as long as what it is likely to gain is worth."""
    engine = fitted.engines[0]
    if engine.is_needed(problem):
        return fitted
    options = problem.options
    budget = options.clock.whole.seconds / options.num_timed * devices.num_batches()
    seconds = exact.seconds(problem)
    if seconds > min(100 * engine.looseness * _WORTH, budget / _HURRIED):
        return fitted._replace(forgone=exact)
    share = _ROUGH_RIVALS_TIME if engine.is_rough() else _RIVALS_TIME
    is_cheap = fitted.seconds(problem) < share * seconds
    is_wanted = is_cheap or budget < _SAFE * seconds or exact.engines[0].needs_rival(problem)
    if engine.rivals(problem) and is_wanted:
        return exact._replace(rival=Lineup(fitted.method, [engine]))
    return exact


def forgone_warning(exact: Lineup, problem: Problem) -> str:
    """For a result that a fitted engine made, where ``exact`` might have done better."""
    opening = f"{CHEAPER}: this bound comes from a fitted Gaussian, and may reflect it more than "
    opening += "the prior. It holds all the same."
    seconds = exact.seconds(problem) / devices.num_batches()
    if seconds == math.inf:
        return f"{opening} No exact engine takes a problem of this size or kind here."
    unhurried = ", with no time budget," if problem.options.clock.is_set else ","
    return (
        f'{opening} For an exact engine, pass method="{exact.method}"{unhurried} which should '
        f"take about {_in_words(seconds)} here. {RETRY}"
    )


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
