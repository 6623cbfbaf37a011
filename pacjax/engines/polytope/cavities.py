"""Left-out rows from expectation propagation, whose cavities are the scores without their rows."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from pacjax.engines.contract import LeftOut, Problem
from pacjax.families.process.ep import Propagation

# A score keeps at least this share of its variance once the sampler's noise is taken out.
_LEAST_SHARE = 1e-6


class Cavities(NamedTuple):
    """For each distinct input, its score's law given the rows at all other inputs."""

    means: np.ndarray
    variances: np.ndarray
    noise: np.ndarray | float = 0.0
    """The part of the variances that was added to blur the walls, and that no classifier has."""

    @classmethod
    def of(cls, fit: Propagation) -> "Cavities":
        means = fit.z * fit.problem.signs * np.sqrt(fit.cavity_variances)
        return cls(means, fit.cavity_variances, fit.problem.noise)


def _log_factors(price: float, weights: np.ndarray) -> np.ndarray:
    """−price · weights, where no weight has no price, even an infinite one."""
    is_some = weights > math.sqrt(np.finfo(float).eps)
    return -np.where(is_some, price, 0.0) * np.where(is_some, weights, 0.0)


def left_out(problem: Problem, cavities: Cavities, places: np.ndarray, price: float) -> LeftOut:
    """``places`` gives each row's distinct input, and ``price`` the nats for an error."""
    index = problem.rows.index
    totals = np.zeros((len(cavities.means), 2))
    np.add.at(totals, (places, index), problem.weights)
    # Other rows with the same input stay in, unless they are copies of this one.
    own = problem.group_weights
    log_if_wrong = _log_factors(price, totals[places, index] - own)
    log_if_right = _log_factors(price, totals[places, 1 - index])
    margins = (2 * index - 1) * cavities.means[places]

    def log_chances(variances: np.ndarray) -> np.ndarray:
        """(2, rows): that the row is right, and that it is wrong."""
        z = margins / np.sqrt(variances[places])
        logs = [special.log_ndtr(z) + log_if_right, special.log_ndtr(-z) + log_if_wrong]
        return special.log_softmax(logs, axis=0)

    variances = np.maximum(cavities.variances, np.finfo(float).tiny)
    log_right, log_wrong = log_chances(variances)
    nats = -np.logaddexp(log_right, log_wrong + _log_factors(price, own))
    unblurred = np.maximum(variances - cavities.noise, _LEAST_SHARE * variances)
    return LeftOut(np.exp(log_chances(unblurred)[1]), nats)
