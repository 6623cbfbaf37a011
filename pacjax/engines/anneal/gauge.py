"""A random scale of all scores, such as a hierarchical prior's, and how to undo it.

Such a scale changes no label. Left in the gaps, it would be pinned by the walls; or the particles
would shrink it to nothing, where every wall is as good as met.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# A variable may be a scale if it moves the gaps' ln size by this much, and by so many errors of
# that estimate. At most that many are tried.
_LEAST_SLOPE, _SURELY, _MOST_SCALES = 0.4, 5, 4
# It is none if setting it this far to either side changes that share of the errors.
_SHIFT, _MOST_FLIPPED = 3, 1 / 3
_KNOTS = np.arange(-12.0, 13.0)

Look = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Gives the sizes of some draws' gaps, and their errors, by row."""


class Gauge(NamedTuple):
    variables: Any
    tables: Any
    """(variables, knots): what each adds to the gaps' ln size."""

    def log_size(self, z: Any) -> Array:
        """It takes NumPy arrays too."""
        xp = np if isinstance(z, np.ndarray) else jnp
        places = xp.clip(z[:, self.variables] - float(_KNOTS[0]), 0, len(_KNOTS) - 1.001)
        below, rows = places.astype(int), xp.arange(len(self.variables))
        low, high = (self.tables[rows, below + k] for k in (0, 1))
        return (low + (places - below) * (high - low)).sum(axis=1)


def _candidates(z: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    means = sizes.mean(axis=1, dtype=np.float64)
    if (means > 0).sum() < len(z) / 2:
        return np.zeros(0, int)
    logs, z = np.log(means[means > 0]), z[means > 0] - z[means > 0].mean(axis=0)
    slopes = np.abs((logs - logs.mean()) @ z / np.square(z).sum(axis=0))
    least = max(_LEAST_SLOPE, _SURELY * logs.std() / len(z) ** 0.5)
    return np.argsort(-slopes)[: min((slopes > least).sum(), _MOST_SCALES)]


def find_gauge(
    z: np.ndarray, sizes: np.ndarray, smooth: np.ndarray, look: Look, batch: int
) -> Gauge | None:
    """From prior draws and the sizes of their gaps. ``look`` takes a multiple of ``batch``."""
    variables, tables = [], []
    for variable in filter(smooth.__getitem__, _candidates(z, sizes)):
        moved = np.repeat(z[None, :batch], len(_KNOTS), axis=0)
        moved[:, :, variable] = _KNOTS[:, None]
        found, wrong = (a.reshape(*moved.shape[:2], -1) for a in look(moved.reshape(-1, len(z.T))))
        flipped = (wrong[np.abs(_KNOTS) == _SHIFT] != wrong[_KNOTS == 0]).mean(axis=(1, 2))
        with np.errstate(all="ignore"):  # far out, the scores may overflow or vanish
            logs = np.log(found.mean(axis=2, dtype=np.float64))
            logs = np.median(logs - logs[_KNOTS == 0], axis=1)
        usable = np.abs(logs) < np.log(np.finfo(z.dtype).max) / 2
        if flipped.max() <= _MOST_FLIPPED and usable.any():
            variables.append(variable)
            tables.append(np.interp(_KNOTS, _KNOTS[usable], logs[usable]))
    return Gauge(np.array(variables, np.int32), np.array(tables, z.dtype)) if variables else None
