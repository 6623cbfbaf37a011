"""Ready losses in [0, 1] for regression, to pass as ``loss=``.

Each compares a prior's one score a row with a real-valued label. Its scale is part of the
question, so it must be fixed without the certified rows: take it from the labels' units, and not
from ``y.std()``.
"""

import dataclasses
from typing import Any

from pacjax.bounds.checks import positive

__all__ = ["absolute", "miss", "squared"]


@dataclasses.dataclass(frozen=True, repr=False)
class _ReadyLoss:
    """It takes NumPy's arrays and JAX's alike."""

    name: str
    scale: float

    def __call__(self, scores: Any, y: Any) -> Any:
        if scores.shape == y.shape and y.ndim == 2:  # several numbers a row count alike
            return self(scores.ravel(), y.ravel()).reshape(y.shape).mean(axis=1)
        if scores.shape != y.shape:
            raise ValueError(
                f"{self!r} needs one score for each row, but the scores have shape {scores.shape} "
                f"and y has {y.shape}. Return the prediction alone from the model."
            )
        distances = abs(scores - y)
        if self.name == "miss":
            return 1.0 - (distances <= self.scale)  # so that a score of NaN is a miss
        shares = (distances / self.scale).clip(max=1.0)
        return shares**2 if self.name == "squared" else shares

    def __repr__(self) -> str:
        return f"losses.{self.name}({self.scale:g})"


def absolute(scale: float) -> _ReadyLoss:
    """The absolute error over ``scale``, up to 1: min(|score − y| / scale, 1).

    Args:
        scale: The error, in the units of y, from which on a prediction is worthless.

    >>> import numpy as np
    >>> absolute(2.0)(np.array([0.0, 1.0, 9.0]), np.zeros(3)).tolist()
    [0.0, 0.5, 1.0]
    """
    return _ReadyLoss("absolute", positive("scale", scale))


def squared(scale: float) -> _ReadyLoss:
    """The square of the error over ``scale``, up to 1: min(((score − y) / scale)², 1).

    Args:
        scale: The error, in the units of y, from which on a prediction is worthless.

    >>> import numpy as np
    >>> squared(2.0)(np.array([0.0, 1.0, 9.0]), np.zeros(3)).tolist()
    [0.0, 0.25, 1.0]
    """
    return _ReadyLoss("squared", positive("scale", scale))


def miss(within: float) -> _ReadyLoss:
    """1 if the score is farther than ``within`` from y, and else 0.

    Args:
        within: The largest error, in the units of y, that still counts as a hit.

    >>> import numpy as np
    >>> miss(1.0)(np.array([0.0, 1.0, 9.0]), np.zeros(3)).tolist()
    [0.0, 0.0, 1.0]
    """
    return _ReadyLoss("miss", positive("within", within))


def describe(loss: Any) -> dict[str, Any] | None:
    """A ready loss as JSON data; None for any other."""
    return dataclasses.asdict(loss) if isinstance(loss, _ReadyLoss) else None


def rebuild(description: dict[str, Any]) -> _ReadyLoss:
    """The loss that `describe` described."""
    ready = {"absolute": absolute, "squared": squared, "miss": miss}
    return ready[description["name"]](description["scale"])
