"""Losses, votes and margins of scores that are normal, with one score or one for each class.

Arrays of means are (particles, rows, scores), and each row's scores share a deviation.
"""

import functools

import numpy as np
from scipy import special

from pacjax.data.arrays import Rows
from pacjax.families.losses import Loss
from pacjax.families.process.shares import top_shares

# The random scores over which a user's loss is averaged; for a single score, on either side of 0.
_NUM_STRATA = 16


def as_given(scores: np.ndarray) -> np.ndarray:
    """A single score has no axis of its own."""
    return scores[..., 0] if scores.shape[-1] == 1 else scores


def _positive_share(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Pr[N(mean, sd²) > 0], where sd may be zero."""
    if not sd.any():
        return 1.0 * (mean > 0)
    return np.where(sd > 0, special.ndtr(mean / np.where(sd > 0, sd, 1)), mean > 0)


def class_shares(means: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """(particles, rows, classes): the chance that each class wins."""
    if means.shape[-1] > 1:
        return top_shares(means, sd)
    return np.stack([_positive_share(side * means[..., 0], sd) for side in (-1, 1)], axis=-1)


def errors(shares: np.ndarray, index: np.ndarray) -> np.ndarray:
    """(particles, rows), from `class_shares`. A row with no class always errs."""
    return 1 - shares[:, np.arange(len(index)), index] * (index >= 0)


def toward_own_class(index: np.ndarray, num_scores: int) -> np.ndarray:
    """(rows, scores): 1 where a higher score favours the row's class, and else −1."""
    return np.where(index[:, None] == np.arange(num_scores) + (num_scores == 1), 1.0, -1.0)


def margin_sums(means: np.ndarray, index: np.ndarray, of_loss: bool) -> np.ndarray:
    """For each particle. A row with a real label counts its score."""
    if means.shape[2] == 1:
        return means[..., 0] @ np.where(index < 0, of_loss, 2 * index - 1)
    own = index[:, None] == np.arange(means.shape[2])
    return ((means * own).sum(axis=2) - np.where(own, -np.inf, means).max(axis=2)) @ (index >= 0)


def mean_losses(
    means: np.ndarray, sd: np.ndarray, rows: Rows, loss: Loss | None, rng: np.random.Generator
) -> np.ndarray:
    """(particles, rows): the mean loss, or an unbiased estimate of it.

    Fixed nodes could fall short of a step. Random ones, independent from row to row, leave a
    test-set bound valid. Each side of zero has its own, which is exact for a loss of the sign.
    """
    if loss is None:
        return errors(class_shares(means, sd), rows.index)
    losses = functools.partial(loss.on_host, rows=rows, dtype=loss.dtype_for(rows))
    if not sd.any():
        return losses(as_given(means))
    total = np.zeros(means.shape[:2])
    if means.shape[2] > 1:
        for _ in range(_NUM_STRATA):
            total += losses(means + sd[:, None] * rng.standard_normal(means.shape)) / _NUM_STRATA
        return np.minimum(total, 1)
    mean = means[..., 0]
    for side in (1, -1):
        share = np.where(sd > 0, _positive_share(side * mean, sd), 0.5)
        offset = rng.random(mean.shape)
        for stratum in range(_NUM_STRATA):
            mass = np.clip(share * (stratum + offset) / _NUM_STRATA, 1e-300, 1 - 1e-16)
            total += share / _NUM_STRATA * losses(mean - side * sd * special.ndtri(mass))
    return np.minimum(total, 1)
