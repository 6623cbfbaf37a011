"""A Gaussian vector of scores with the signs that it should have."""

from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from pacjax import devices
from pacjax.data.arrays import Rows, as_working
from pacjax.families.losses import Loss
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.model.hypotheses import compile_model
from pacjax.families.process.ep import Signs
from pacjax.families.process.matrices import Factor, factorise, row_scales

# A normal variable passes this many deviations less than once in 1e15 times.
_SURELY = 8
# The share of a variance by which rounding may misstate what the factor leaves of it.
_ROUNDING = 64 * np.finfo(float).eps


def _linear(x: Array) -> Array:
    size = x.shape[1] - 1
    return x[:, 0] + x[:, 1:] @ numpyro.sample("u", dist.Normal().expand([size]).to_event(1))


class Latent(NamedTuple):
    """Scores mean + F u at the distinct rows, for standard normal u. A particle is a u."""

    cov: np.ndarray
    mean: np.ndarray
    factor: Factor
    places: np.ndarray
    """Each row's place among the distinct ones."""
    num_positive: np.ndarray
    num_negative: np.ndarray
    """At each distinct row, the rows of each class; or their weights, if they have any."""

    @classmethod
    def of(
        cls, cov: np.ndarray, mean: np.ndarray, places: np.ndarray, index: np.ndarray, name: str
    ) -> "Latent":
        factor = factorise(cov, name)
        # Hosts that round differently may pivot differently, but must read a particle alike.
        factor = devices.agree(factor if len(factor.dependents) else None) or factor
        positive, negative = (np.bincount(places, index == k, len(mean)) for k in (1, 0))
        return cls(cov, mean, factor, places, positive, negative)

    def weighted(self, index: np.ndarray, weights: np.ndarray) -> "Latent":
        """With an error on each row counting that much."""
        size = len(self.mean)
        return self._replace(
            num_positive=np.bincount(self.places, weights * (index == 1), size),
            num_negative=np.bincount(self.places, weights * (index == 0), size),
        )

    @property
    def signs(self) -> np.ndarray:
        return np.where(self.num_positive >= self.num_negative, 1.0, -1.0)

    @property
    def costs(self) -> np.ndarray:
        return np.abs(self.num_positive - self.num_negative)

    @property
    def num_unavoidable(self) -> float:
        """Errors that equal rows with different labels force."""
        return float(np.minimum(self.num_positive, self.num_negative).sum())

    def freedom(self) -> float:
        """The median share of a row's variance that the rows before it leave."""
        shares = (np.diag(self.factor.lower) / row_scales(self.cov)[self.factor.pivots]) ** 2
        return float(np.median(np.pad(shares, (0, len(self.factor.dependents)))))

    def doubt(self) -> np.ndarray:
        """For each distinct row, how far its score may lie from the one that a particle gives it.

        The factor leaves out variance at the level of rounding, but only at these rows. So a
        training loss must allow for it, or it would be too low for a classifier of new rows.
        """
        rows, rest = self.factor.dependents, self.factor.rest
        variances, widths = np.abs(np.diag(self.cov)[rows]), np.zeros(len(self.mean))
        left = np.abs(variances - np.einsum("ij,ij->i", rest, rest))
        widths[rows] = _SURELY * np.sqrt(left + _ROUNDING * variances)
        return widths

    def blurred(self, blur: float) -> Signs:
        """With noise of ``blur`` standard deviations on each score."""
        root = self.factor.whole() if 3 * len(self.factor.pivots) < len(self.mean) else None
        noise = (blur * row_scales(self.cov)) ** 2
        return Signs(self.cov, self.mean, self.signs, self.costs, noise, root)

    def as_model(self, rows: Rows, loss: Loss | None = None) -> tuple[ModelClassifiers, Rows]:
        """A linear model on the factor's rows has the same particles."""
        table = np.column_stack([self.mean, self.factor.whole()])
        x = as_working(table, devices.working_dtype())[self.places]
        hypotheses = compile_model(_linear, x, check_key=False).hypotheses
        return ModelClassifiers(hypotheses, loss), rows._replace(x=x)

    def scores(self, noise: np.ndarray) -> np.ndarray:
        """(distinct rows, draws), from noise of shape (rank, draws)."""
        return self.mean[:, None] + self.factor.times(noise)

    def errors(self, scores: np.ndarray) -> np.ndarray:
        return self.num_positive @ ~(scores > 0) + self.num_negative @ ~(scores < 0)
