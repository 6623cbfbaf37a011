"""A Gaussian over weights whose prior is standard normal."""

from typing import Any, NamedTuple

import numpy as np


class Root(NamedTuple):
    """A square root of the covariance, in NumPy's arrays or JAX's."""

    top: Any
    """Times its transpose, the covariance of all columns' leading directions."""
    tail: Any
    """(columns, the other directions): their deviations."""

    def stretch(self, noise: Any) -> Any:
        """The root times noise of shape (..., columns, directions)."""
        num_top = len(self.top) // len(self.tail)
        if num_top == 0:
            return noise * self.tail
        head = noise[..., :num_top]
        head = (head.reshape(-1, len(self.top)) @ self.top.T).reshape(head.shape)
        parts = [head, noise[..., num_top:] * self.tail]
        return noise.__array_namespace__().concatenate(parts, axis=-1)


class Posterior(NamedTuple):
    """Weights are ``mean + root.stretch(e)`` for standard normal e. All is in float64."""

    mean: np.ndarray
    """(columns, directions)."""
    root: Root
    log_volume: float
    """ln |det| of the root."""

    @classmethod
    def of(cls, mean: Any, root: Root) -> "Posterior":
        """The determinant is that of the very root that draws, however the device rounded it."""
        root = Root(*(np.array(part, np.float64) for part in root))
        log_volume = np.linalg.slogdet(root.top)[1] + np.log(root.tail).sum()
        return cls(np.array(mean, np.float64), root, float(log_volume))

    def draw(self, num_draws: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Independent weights, and ln q/p at each."""
        noise = rng.standard_normal((num_draws, *self.mean.shape))
        weights = self.mean + self.root.stretch(noise)
        return weights, (weights**2 - noise**2).sum(axis=(1, 2)) / 2 - self.log_volume
