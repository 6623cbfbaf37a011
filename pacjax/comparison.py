"""The same data under several priors, with δ divided among them."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from pacjax import devices
from pacjax.analysis import analyze_study, study_for
from pacjax.certificate.record import estimates_mass
from pacjax.data.options import Options, clock_for
from pacjax.data.study import Study
from pacjax.progress.bar import keeping, worth_keeping
from pacjax.report import html, plots, text
from pacjax.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURES = ["bound", "target", "log_mass", "log_mass_se", "kl", "train_loss", "test_loss"]
_COLUMNS = [*_FIGURES, "gap", "diagnostics", "seconds", "tied_with", "error"]
_WORDS = {"target": "", "diagnostics": "failed", "tied_with": "", "error": ""}
_INTERRUPTED = "Interrupted before it was done."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Certificates that all hold together with probability 1 − ``delta``, so any may be picked.

    Attributes:
        table: One row per prior, tightest first. One that failed is last, with its ``error``.
        results: The results of the others by name, in the same order.
    """

    table: pd.DataFrame
    results: dict[Any, Result]
    delta: float

    @property
    def best(self) -> Result:
        """The result with the least bound. Its name is ``table.index[0]``."""
        if not self.results:
            reasons = "; ".join(f"{name}: {why}" for name, why in self.table["error"].items())
            raise ValueError(f"Every prior failed. {reasons}")
        return next(iter(self.results.values()))

    @property
    def _interrupted(self) -> bool:
        stopped = (result._interrupted for result in self.results.values())
        return any(stopped) or bool((self.table["error"] == _INTERRUPTED).any())

    def _words(self) -> tuple[str, pd.DataFrame, list[str]]:
        kinds = [result._draws.kind for result in self.results.values()]
        return text.comparison_parts(self.table, self.results, self.delta, kinds)

    def __repr__(self) -> str:
        return text.comparison_report(*self._words())

    def _repr_html_(self) -> str:
        return html.comparison_report(*self._words())

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Each prior's certificate beside its held-out loss, tightest first."""
        return plots.comparison(self.table, self.delta, ax)


def compare(
    priors: Mapping[Any, Any],
    x: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    delta: float = 0.05,
    tolerance: float | str = "auto",
    loss: Callable[..., Any] | None = None,
    classes: Any = None,
    method: str = "auto",
    prior_fraction: float = 0.0,
    optimizer: Any = None,
    effort: float = 1.0,
    seed: int = 0,
    progress: bool = True,
    max_seconds: float | None = None,
) -> Comparison:
    """`analyze` under each of ``priors``, a dict by name, on one split and with δ divided.

    The options are those of `analyze`. Bad data raises; a prior that fails only leaves a row that
    says why. Each prior gets an equal share of what is left of ``max_seconds``. Ctrl-C keeps the
    priors that are done.
    """
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError(
            'priors must be a dict with at least one entry, such as {"linear": priors.linear()}.'
        )
    options = Options(
        delta,
        tolerance,
        loss,
        method,
        prior_fraction,
        optimizer,
        effort,
        seed,
        progress,
        clock=clock_for(max_seconds),
    )
    return compare_study(priors, study_for(x, y, test, classes, options), options)


def _each(
    priors: Mapping[Any, Any], study: Study, options: Options
) -> tuple[dict[Any, Result], dict[Any, dict[str, Any]]]:
    """The results, and a row for each prior that has none."""
    results: dict[Any, Result] = {}
    rows = {name: _WORDS | {"error": _INTERRUPTED, "seconds": 0.0} for name in priors}
    for place, (name, prior) in enumerate(priors.items()):
        began, clock = time.perf_counter(), options.clock.part(1 / (len(priors) - place))
        own = dataclasses.replace(options, num_priors=len(priors), clock=clock)
        try:
            results[name] = analyze_study(prior, study, own)
        except KeyboardInterrupt:
            if not (results and devices.is_alone()):
                raise
            break
        except Exception as error:  # the user's own model may raise anything
            why = f"{type(error).__name__}: {error}"
            rows[name] |= {"error": why, "seconds": time.perf_counter() - began}
        else:
            worth_keeping.set()
            if results[name]._interrupted:
                break
    return results, {name: row for name, row in rows.items() if name not in results}


def compare_study(priors: Mapping[Any, Any], study: Study, options: Options) -> Comparison:
    with keeping():
        results, rows = _each(priors, study, options)
    results = dict(sorted(results.items(), key=lambda item: item[1].bound))
    rows = {name: _row(name, results) for name in results} | rows
    names = pd.Index(list(rows), name="prior", tupleize_cols=False)
    table = pd.DataFrame(list(rows.values()), index=names, columns=_COLUMNS)
    return Comparison(table, results, options.delta)


def _row(name: Any, results: dict[Any, Result]) -> dict[str, Any]:
    result = results[name]
    test_loss = math.nan if result.test_loss is None else result.test_loss
    verdict = "see warnings" if result.warnings else "ok"

    def is_tied(other: Result) -> bool:
        error = math.hypot(result._draws.bound_se, other._draws.bound_se)
        return other is not result and abs(other.bound - result.bound) <= 2 * error

    figures = {figure: getattr(result, figure) for figure in _FIGURES}
    if not estimates_mass(result):
        figures |= {"log_mass": math.nan, "log_mass_se": math.nan}
    return figures | {
        "test_loss": test_loss,
        "gap": result.bound - test_loss,
        "diagnostics": "poor mixing" if result._poor_mixing else verdict,
        "seconds": result.seconds,
        "tied_with": ", ".join(str(key) for key, other in results.items() if is_tied(other)),
        "error": "",
    }
