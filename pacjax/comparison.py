"""The same data under several priors, with δ divided among them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from pacjax.analysis import study_for
from pacjax.data.options import Options, clock_for
from pacjax.data.study import Study
from pacjax.report import html, plots, text
from pacjax.result import Result
from pacjax.storage import comparisons, netcdf
from pacjax.storage.files import PathLike
from pacjax.sweeps.checkpoint import Checkpoint
from pacjax.sweeps.running import INTERRUPTED, analyze_each, ranked, tabulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
        return any(stopped) or bool((self.table["error"] == INTERRUPTED).any())

    def _words(self) -> tuple[str, pd.DataFrame, list[str]]:
        kinds = [result._draws.kind for result in self.results.values()]
        return text.comparison_parts(self.table, self.results, self.delta, kinds)

    def __repr__(self) -> str:
        return text.comparison_report(*self._words())

    def _repr_html_(self) -> str:
        return html.comparison_report(*self._words())

    def save(self, path: PathLike, *, rows: bool = True, force: bool = False) -> None:
        """Write the table and every result to one file, which `pacjax.load` reads.

        ``rows`` and ``force`` are as in `Result.save`.
        """
        files = {name: result._as_file(rows) for name, result in self.results.items()}
        saved = comparisons.SavedComparison(self.table, files, self.delta)
        netcdf.write(path, comparisons.encode(saved), force)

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
    repeats: str = "auto",
    allow_target_in_x: bool = False,
    checkpoint: PathLike | None = None,
) -> Comparison:
    """`analyze` under each of ``priors``, a dict by name, on one split and with δ divided.

    The options are those of `analyze`. Bad data raises; a prior that fails only leaves a row that
    says why. Each prior gets an equal share of what is left of ``max_seconds``. Ctrl-C keeps the
    priors that are done.

    ``checkpoint`` names a file that is written after each prior. The same call again takes the
    finished ones from it; one with other data, options or priors is refused, as is one that swaps a
    prior that failed.
    """
    options = Options(
        delta=delta,
        tolerance=tolerance,
        loss=loss,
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
    return compare_study(priors, study_for(x, y, test, classes, options), options, checkpoint)


def compare_study(
    priors: Mapping[Any, Any], study: Study, options: Options, checkpoint: PathLike | None = None
) -> Comparison:
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError(
            'priors must be a dict with at least one entry, such as {"linear": priors.linear()}.'
        )
    jobs = {name: (prior, lambda: study) for name, prior in priors.items()}
    if checkpoint is None:
        results, failed = analyze_each(jobs, options)
    else:
        kept = Checkpoint(checkpoint, priors, study, options)
        results, failed = analyze_each(jobs, options, kept.resume(), kept.keep)
    results = ranked({name: results[name] for name in priors if name in results})
    return Comparison(tabulate(results, failed), results, options.delta)
