"""The least loss of a prediction that ignores its row."""

import contextlib
import math

import numpy as np

from pacjax.data.arrays import Rows, evenly_spaced
from pacjax.families.losses import Loss

# The search uses this many rows, and its best constant is then scored on all.
_NUM_ROWS = 1024
# Scores in a line that is searched, and how often a line is drawn in around its best score.
_NUM_SCORES = 64
_NUM_ZOOMS = 2
# A loss may read scores in other units than the labels', so these sizes are tried too.
_SIZES = np.geomspace(1e-3, 1e4, _NUM_SCORES // 2)
# How far a class's score may lead the others'.
_LEADS = (1.0, 30.0)
# Only this many of the commonest classes are tried as the leader.
_MOST_LEADERS = 32


def _mean_losses(constants: np.ndarray, rows: Rows, loss: Loss) -> np.ndarray:
    """Infinite for them all if one takes the loss out of [0, 1], which no draw need ever do."""
    shape = len(constants), len(rows.y), *constants.shape[1:]
    with contextlib.suppress(ValueError):
        scores = np.broadcast_to(constants[:, None], shape)
        return loss.on_host(scores, rows, loss.dtype_for(rows)).mean(axis=1)
    return np.full(len(constants), math.inf)


def _best_on_line(line: np.ndarray, rows: Rows, loss: Loss, shape: tuple[int, ...]) -> np.ndarray:
    """Among constants whose scores are all alike."""
    best = []
    for _ in range(1 + _NUM_ZOOMS):
        constants = np.multiply.outer(line, np.ones(shape))
        place = int(_mean_losses(constants, rows, loss).argmin())
        best.append(constants[place])
        line = np.linspace(line[max(place - 1, 0)], line[min(place + 1, len(line) - 1)], len(line))
    return np.array(best)


def _by_class(rows: Rows, num_scores: int) -> list[np.ndarray]:
    """Scores that favour one class, and the classes' frequencies as chances and as logits."""
    sizes = np.bincount(rows.index, minlength=num_scores)
    leaders = np.argsort(-sizes)[:_MOST_LEADERS, None] == np.arange(num_scores)
    shares = (sizes[None] + 0.5) / (sizes + 0.5).sum()
    return [*(lead * leaders for lead in _LEADS), shares, np.log(shares)]


def constant_loss(rows: Rows, loss: Loss) -> float | None:
    """The mean loss of the best constant scores that a search finds; None if it has none."""
    shape = loss.working.inputs[0].shape
    few = rows.take(evenly_spaced(len(rows.y), min(len(rows.y), _NUM_ROWS)))
    quantiles = np.quantile(few.y.astype(np.float64), np.linspace(0, 1, _NUM_SCORES))
    lines = quantiles, np.concatenate([-_SIZES[::-1], _SIZES])
    groups = [_best_on_line(line, few, loss, shape) for line in lines]
    if shape and (rows.index >= 0).all():
        groups += _by_class(rows, shape[0])
    if shape and rows.y.shape[1:] == shape:  # a score for each of several labels
        centres = np.array([np.median(rows.y, axis=0), rows.y.mean(axis=0)])
        groups += [centres, 2 * centres - 1]
    found = np.concatenate([_mean_losses(group, few, loss) for group in groups])
    best = np.concatenate(groups)[[found.argmin()]]
    least = float(_mean_losses(best, rows, loss)[0])
    return least if least < math.inf else None
