"""What every kind of prior offers. Nothing above the engines knows more of one than this."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from pacjax.data.arrays import Arrays, Rows
from pacjax.data.named import Layout
from pacjax.data.options import Options
from pacjax.data.study import Study


class Evaluation(NamedTuple):
    totals: np.ndarray
    """Each particle's loss, summed over the rows in float64."""
    mean_margins: np.ndarray
    """Each particle's mean margin; its mean score if y is real-valued."""
    num_non_finite: int
    in_doubt: float = 0.0
    """How much of the mean loss is there only because rounding could hide it."""
    class_totals: np.ndarray | None = None
    """(particles, classes): ``totals`` by the rows' class. Needed for certified rows' errors."""


class Classifiers(Protocol):
    """What an engine's particles stand for."""

    def evaluate(self, particles: np.ndarray, rows: Rows, *, trained: bool = False) -> Evaluation:
        """Losses on ``rows``; ``trained`` says that these are the certified rows."""

    def vote(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(rows, classes): the share of the ensemble that picks each class."""

    def mean_scores(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The ensemble's mean score for each row."""

    def scores(self, particles: np.ndarray, x: np.ndarray) -> np.ndarray:
        """(particles, rows, ...) for a few particles; the mean, where a score is still random."""

    def moments(self, particle: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """One particle's mean scores, and each row's deviation if they are still normal."""

    def sites(self, particles: np.ndarray) -> Arrays:
        """The particles as the user knows them."""


class Axis(NamedTuple):
    name: str
    labels: Sequence[Any] = ()
    """Text or whole numbers; none if its entries are only counted."""

    @classmethod
    def of_classes(cls, classes: np.ndarray) -> "Axis":
        return cls(
            "class", (classes if classes.dtype.kind == "i" else classes.astype(str)).tolist()
        )


class Annotation(NamedTuple):
    """What ArviZ shows beside the sites."""

    derived: Arrays
    """Of every particle: the deterministic sites."""
    axes: dict[tuple[str, int], Axis]
    """By site, and the axis's place in one draw."""


class State(NamedTuple):
    """What a file holds of a prior."""

    kind: str
    ready: dict[str, Any] | None
    """JSON data that rebuilds a ready prior; None for the user's own."""
    arrays: Arrays
    layout: Layout | None = None
    """Of the dict that the model took, if it took one."""


class Family(Protocol):
    """A prior, frozen for one study. The certified rows may be used to check it, not to fit it."""

    kind: ClassVar[str]
    """Its name in saved files."""
    noun: ClassVar[str]

    @staticmethod
    def takes(prior: Any) -> bool: ...

    @classmethod
    def of(cls, prior: Any, study: Study, options: Options) -> tuple["Family", Study]:
        """Also gives the study, with its labels read to fit the scores."""

    @property
    def classifiers(self) -> Classifiers: ...

    @property
    def dtype(self) -> np.dtype | None:
        """The precision in which equal rows get equal scores; None if they need not."""

    def learn(self, rows: Rows, options: Options) -> "Family":
        """Fitted to these set-aside rows."""

    def for_rows(self, rows: Rows) -> "Family":
        """The same prior, for an analysis of other rows."""

    def prior_bound(self, rows: Rows, delta: float) -> float:
        """The test-set bound of a learned prior by itself."""

    def as_model(self, rows: Rows) -> tuple[Any, Rows]:
        """`ModelClassifiers` with the same particles, and the certified rows as they take them."""

    def check(self, particles: np.ndarray, train_losses: np.ndarray, rows: Rows) -> None:
        """Raise unless the user's own functions give a few certified draws these losses."""

    def warnings(self, particles: np.ndarray, counts: np.ndarray, study: Study) -> list[str]:
        """Where the prior or this ensemble may not be what the user meant."""

    def annotate(self, particles: np.ndarray, sites: Arrays, study: Study) -> Annotation: ...

    def state(self, particles: np.ndarray, counts: np.ndarray, x: np.ndarray) -> State: ...

    @staticmethod
    def restore(state: State, prior: Any, particles: np.ndarray, sites: Arrays) -> Classifiers:
        """``prior`` is None for a ready one. It must give ``particles`` their saved ``sites``."""


def mismatch(how: str) -> ValueError:
    return ValueError(
        f"This is not the prior that was certified: {how}. Pass the same model or kernel, with "
        "the same constants, as prior=. A ready prior needs no prior=."
    )
