"""What `pacjax.luckiness.analyze` returns."""

import dataclasses
import math
import textwrap

import numpy as np
from numpy.typing import ArrayLike

from pacjax.data.arrays import check_inputs
from pacjax.data.training import Training, announce
from pacjax.luckiness._space import Hyperplane

_NOTES = {"span": "same event as support_vectors", "fat_shattering": "for comparison only"}


def _upward(bound: float) -> str:
    return f"{math.ceil(bound * 1e4) / 1e4:.4f}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Luckiness:
    """A fitted hyperplane, how lucky its sample was, and the bounds that follow.

    Attributes:
        bound: With probability 1 − ``delta``, at least the true loss of `predict`.
        bounds: Each bound that applies, by name, at its share of ``delta``.
        delta_budget: Those shares. They do not depend on the sample.
        separable: Whether the rows were separated; if so, this is the maximum-margin hyperplane.
        margin: The least y⟨w,x⟩/|w| over the rows; negative when one is misclassified.
        normalized_margin: The least y⟨w,x⟩/(|w||x|).
        num_support_vectors: The rows that w is a sum of; None unless ``separable``.
        compression_size: What the support-vector bound counts: those rows, any that tie with
            them, and the longest row. None when that bound does not apply.
        span_dimension: The numerical rank of the rows, with the intercept and kernel applied.
        warnings: Sentences that say what is wrong and what to change.
    """

    bound: float
    bounds: dict[str, float]
    delta: float
    delta_budget: dict[str, float]
    separable: bool
    margin: float
    normalized_margin: float
    num_support_vectors: int | None
    compression_size: int | None
    span_dimension: int
    train_loss: float
    num_certified: int
    classes: np.ndarray
    warnings: tuple[str, ...]
    _hyperplane: Hyperplane
    _row_shape: tuple[int, ...]
    _rows_digest: str

    @property
    def weights(self) -> np.ndarray | None:
        """w in the score ⟨w,x⟩ + `offset`, scaled so that (w, offset) has length 1.

        None with a kernel.
        """
        return self._hyperplane.weights.copy() if self._hyperplane.kernel is None else None

    @property
    def offset(self) -> float:
        """The constant in the score: zero without ``intercept``."""
        return self._hyperplane.offset

    def scores(self, x: ArrayLike) -> np.ndarray:
        """Each row's signed distance from the hyperplane; positive means ``classes[1]``."""
        rows = np.asarray(check_inputs(x), dtype=np.float64)
        if rows.shape[1:] != self._row_shape:
            raise ValueError(
                f"Each row of x must have shape {self._row_shape}, as in training, "
                f"but has {rows.shape[1:]}."
            )
        announce(lambda: Training(self._rows_digest), rows)
        return self._hyperplane.scores(rows)

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Each row's label. A score of zero gives ``classes[0]``, and the bounds count it wrong."""
        return self.classes[(self.scores(x) > 0).astype(int)]

    def __repr__(self) -> str:
        kind = "Maximum-margin" if self.separable else "Soft-margin"
        lines = [
            f"{kind} hyperplane on {self.num_certified} rows",
            f"True loss at most {_upward(self.bound)}, with probability {1 - self.delta:.12g}",
            f"  training loss     {self.train_loss:.4f}",
            f"  margin            {self.margin:.4g} (normalised {self.normalized_margin:.4g})",
        ]
        if self.num_support_vectors is not None:
            lines.append(f"  support vectors   {self.num_support_vectors}")
        lines += [f"  span dimension    {self.span_dimension}", "Bounds"]
        for name, value in self.bounds.items():
            note = _NOTES.get(name) or f"delta {self.delta_budget[name]:.3g}"
            lines.append(f"  {name:<18}{_upward(value)}  {note}")
        lines += [textwrap.fill(f"Warning: {warning}", 88) for warning in self.warnings]
        return "\n".join(lines)
