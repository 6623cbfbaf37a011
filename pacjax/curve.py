"""One prior on more and more of the rows, with δ divided among the sizes."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pacjax.analysis import analyze, study_for
from pacjax.bounds.checks import count
from pacjax.data.labels import check_labels
from pacjax.data.options import Options, clock_for
from pacjax.data.randomness import CURVE, generator
from pacjax.data.study import make_study
from pacjax.families.table import family_of
from pacjax.report import html, plots, text
from pacjax.result import Result
from pacjax.sweeps.running import analyze_each, tabulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# By default the rows are halved up to this many times, for as long as that many are left.
_NUM_HALVINGS, _FEWEST_ROWS = 4, 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LearningCurve:
    """Certificates that all hold together with probability 1 − ``delta``.

    Attributes:
        table: One row per size, smallest first. One that failed has its ``error``.
        results: The results of the others, by size.
    """

    table: pd.DataFrame
    results: dict[int, Result]
    delta: float

    def _words(self) -> tuple[str, pd.DataFrame, list[str]]:
        kinds = [result._draws.kind for result in self.results.values()]
        return text.comparison_parts(self.table, self.results, self.delta, kinds, "numbers of rows")

    def __repr__(self) -> str:
        return text.comparison_report(*self._words())

    def _repr_html_(self) -> str:
        return html.comparison_report(*self._words())

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The certificate against the rows, with the losses and the commonest class's error."""
        return plots.curve(self.table, self.delta, ax)


def _checked_sizes(sizes: Iterable[int] | None, num_rows: int) -> list[int]:
    if sizes is None:
        halves = (num_rows >> k for k in range(_NUM_HALVINGS, 0, -1))
        return [*(size for size in halves if size >= _FEWEST_ROWS), num_rows]
    if not isinstance(sizes, Iterable) or isinstance(sizes, str):
        raise TypeError(f"sizes must list numbers of rows, such as [100, 200], but is {sizes!r}.")
    found = sorted({count("each of sizes", size) for size in sizes})
    if not found or found[-1] > num_rows:
        raise ValueError(f"sizes must list numbers of rows up to {num_rows}, but is {found}.")
    return found


def learning_curve(
    prior: Any, x: Any, y: Any, sizes: Iterable[int] | None = None, **options: Any
) -> LearningCurve:
    """`analyze` on random subsets of the rows, each inside the next, with δ divided among them.

    ``sizes`` count all of a subset's rows, any that get set aside included. By default they halve
    from the whole, up to four times. The other options are those of `analyze`.
    """
    known = list(inspect.signature(analyze).parameters)[3:]
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"learning_curve has no option {unknown[0]!r}. It takes {', '.join(known)}."
        )
    family_of(prior)
    test, classes = options.pop("test", None), options.pop("classes", None)
    checked = Options(clock=clock_for(options.pop("max_seconds", None)), **options)
    study_for(x, y, test, classes, checked)  # so that bad data raises before any work
    order = generator(checked.seed, CURVE).permutation(len(check_labels(y)))
    subsets = {size: np.sort(order[:size]) for size in _checked_sizes(sizes, len(order))}
    given = x, y, test, classes, checked
    jobs = {n: (prior, functools.partial(make_study, *given, rows)) for n, rows in subsets.items()}
    results, failed = analyze_each(jobs, checked)
    table = tabulate(results, failed).loc[list(jobs)].drop(columns="tied_with")
    certified = pd.Series({size: result.num_certified for size, result in results.items()})
    table.insert(0, "num_certified", certified.astype("Int64"))
    return LearningCurve(table.rename_axis("rows"), results, checked.delta)
