"""The same data under several priors, with δ divided among them."""

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from pacjax import devices
from pacjax.analysis import analyze_study, study_for
from pacjax.certificate.baselines import COMMONEST
from pacjax.certificate.record import estimates_mass
from pacjax.data.options import Options, clock_for
from pacjax.data.study import Study
from pacjax.families.table import family_of
from pacjax.progress.bar import keeping, worth_keeping
from pacjax.report import html, plots, text
from pacjax.result import Result, restored
from pacjax.storage import checkpoints, comparisons, saving
from pacjax.storage.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURES = ["bound", "target", "log_mass", "log_mass_se", "kl", "train_loss", "test_loss"]
_COLUMNS = [*_FIGURES, "gap", "diagnostics", "seconds", "tied_with", "error"]
_COLUMNS += ["kl_per_row", COMMONEST]
_WORDS = {"target": "", "diagnostics": "failed", "tied_with": "", "error": ""}
_INTERRUPTED = "Interrupted before it was done."
_Failures = dict[Any, dict[str, Any]]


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

    def save(self, path: PathLike) -> None:
        """Write the table and every result to one file, which `pacjax.load` reads."""
        files = {name: _as_file(result) for name, result in self.results.items()}
        comparisons.save(path, comparisons.SavedComparison(self.table, files, self.delta))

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
    checkpoint: PathLike | None = None,
) -> Comparison:
    """`analyze` under each of ``priors``, a dict by name, on one split and with δ divided.

    The options are those of `analyze`. Bad data raises; a prior that fails only leaves a row that
    says why. Each prior gets an equal share of what is left of ``max_seconds``. Ctrl-C keeps the
    priors that are done.

    ``checkpoint`` names a file that is written after each prior. The same call again takes the
    finished ones from it; one with other data, options or priors is refused.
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
    return compare_study(priors, study_for(x, y, test, classes, options), options, checkpoint)


def analyze_each(
    jobs: Mapping[Any, tuple[Any, Callable[[], Study]]],
    options: Options,
    done: Mapping[Any, Result] | None = None,
    keep: Callable[[dict[Any, Result], _Failures], None] = lambda *_: None,
) -> tuple[dict[Any, Result], _Failures]:
    """The results, with δ divided among all jobs, and a row for each job that has none."""
    results = dict(done or {})
    failed = {n: _WORDS | {"error": _INTERRUPTED, "seconds": 0.0} for n in jobs if n not in results}
    waiting = list(failed)
    with keeping():
        for place, name in enumerate(waiting):
            if results:
                worth_keeping.set()
            began, clock = time.perf_counter(), options.clock.part(1 / (len(waiting) - place))
            own, (prior, study) = (
                dataclasses.replace(options, num_priors=len(jobs), clock=clock),
                jobs[name],
            )
            try:
                results[name] = analyze_study(prior, study(), own)
            except KeyboardInterrupt:
                if not (results and devices.is_alone()):
                    raise
                break
            except Exception as error:  # the user's own model may raise anything
                why = f"{type(error).__name__}: {error}"
                failed[name] |= {"error": why, "seconds": time.perf_counter() - began}
            else:
                del failed[name]
                keep(results, failed)
                if results[name]._interrupted:
                    break
    return results, failed


def compare_study(
    priors: Mapping[Any, Any], study: Study, options: Options, checkpoint: PathLike | None = None
) -> Comparison:
    jobs = {name: (prior, lambda: study) for name, prior in priors.items()}
    if checkpoint is None:
        return _ranked(*analyze_each(jobs, options), options.delta)
    sweep = _Sweep(checkpoint, priors, study, options)
    results, failed = analyze_each(jobs, options, sweep.resume(), sweep.keep)
    return _ranked(
        {name: results[name] for name in priors if name in results}, failed, options.delta
    )


class _Sweep:
    """A comparison's checkpoint, written whole after each prior that is finished."""

    def __init__(
        self, path: PathLike, priors: Mapping[Any, Any], study: Study, options: Options
    ) -> None:
        self.path, self.priors, self.options = path, priors, options
        self.made_from = checkpoints.provenance(priors, study, options)
        saved = checkpoints.finished(path, self.made_from)
        pairs = zip(priors, comparisons.spell(priors), strict=True)
        self.files = {name: saved[spelled] for name, spelled in pairs if spelled in saved}

    def resume(self) -> dict[Any, Result]:
        results = {}
        for name, content in self.files.items():
            saved = saving.decode(content, self.path)
            try:
                family_of(self.priors[name])  # None would pass for any prior
                results[name] = restored(saved, self.priors[name])
            except (TypeError, ValueError) as error:
                why = f"was made with another prior under the name {name!r}"
                raise checkpoints.refusal(self.path, why) from error
        return results

    def keep(self, results: dict[Any, Result], failed: _Failures) -> None:
        # The seed repeats the runs that Ctrl-C cut short, and adds the rest. Under a clock it would
        # make another plan, which is a retry.
        if not self.options.clock.is_set and any(r._interrupted for r in results.values()):
            return
        found = _ranked(results, failed, self.options.delta)
        try:
            self.files = {n: self.files.get(n) or _as_file(r) for n, r in found.results.items()}
            saved = comparisons.SavedComparison(
                found.table, self.files, found.delta, self.made_from
            )
            comparisons.save(self.path, saved)
        except OSError as error:
            warnings.warn(f"{error} The comparison goes on, without a checkpoint.", stacklevel=5)


def _as_file(result: Result) -> bytes:
    return saving.encode(result._as_saved())


def _ranked(results: dict[Any, Result], failed: _Failures, delta: float) -> Comparison:
    results = dict(sorted(results.items(), key=lambda item: item[1].bound))
    return Comparison(tabulate(results, failed), results, delta)


def tabulate(results: dict[Any, Result], failed: _Failures) -> pd.DataFrame:
    rows = {name: _row(name, results) for name in results} | failed
    return pd.DataFrame(list(rows.values()), comparisons.prior_index(rows), _COLUMNS)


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
        "kl_per_row": result.kl / result.num_certified,
        COMMONEST: math.nan if (baseline := result.baselines[COMMONEST]) is None else baseline,
    }
