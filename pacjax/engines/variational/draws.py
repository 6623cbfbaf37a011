"""Independent draws from a diagonal Gaussian q, properly weighted for the prior N(0, I)."""

import math
from typing import NamedTuple

import numpy as np

from pacjax.engines.contract import Run

# Weights are densities at rounded draws. They stand for the masses of the cells that round there
# only while q spans many cells; at this many, a coordinate's weight is right to about 1e-8.
_FEWEST_CELLS = 2048


class Gaussian(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray
    """Both float64."""
    dtype: np.dtype
    """Of the draws."""

    @classmethod
    def of(cls, mean: np.ndarray, log_sd: np.ndarray) -> "Gaussian":
        dtype, mean = mean.dtype, mean.astype(np.float64)
        least = _FEWEST_CELLS * np.finfo(dtype).eps * np.maximum(np.abs(mean), 1e-6)
        return cls(mean, np.maximum(np.exp(log_sd.astype(np.float64)), least), dtype)

    def draw(self, num_draws: int, rng: np.random.Generator) -> Run:
        particles = np.empty((num_draws, len(self.mean)), self.dtype)
        log_ratios = np.full(num_draws, -np.log(self.sd).sum())
        for k in range(num_draws):
            particles[k] = self.mean + self.sd * rng.standard_normal(len(self.mean))
            z = particles[k].astype(np.float64)  # as rounded, since that is what gets evaluated
            log_ratios[k] += np.sum(z**2 - ((z - self.mean) / self.sd) ** 2) / 2
        return Run(particles, -log_ratios - math.log(num_draws), log_ratios, np.empty(0))
