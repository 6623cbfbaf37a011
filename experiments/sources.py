"""Sources of labelled rows without end, each with a prior, for checking estimates of true loss."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from images import fashion_mnist

from pacjax import losses, priors

Draw = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
"""Gives that many rows, and their labels."""


class Source(NamedTuple):
    draw: Draw
    prior: Any
    num_rows: int
    options: dict[str, Any]
    """For `pacjax.analyze`."""


def teacher(num_inputs: int, flipped: float = 0.0, threshold: float = 0.0) -> Draw:
    """Normal rows, labelled by a hyperplane, with that share of the labels flipped."""

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(size, num_inputs))
        y = x.sum(axis=1) / np.sqrt(num_inputs) > threshold
        return x, y ^ (rng.random(size) < flipped)

    return draw


def moons(noise: float) -> Draw:
    """Two half circles that reach into each other."""

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        y = rng.random(size) < 0.5
        angles = np.pi * rng.random(size)
        upper = np.column_stack([np.cos(angles), np.sin(angles)])
        x = np.where(y[:, None], [1.0, 0.5] - upper, upper)
        return x + noise * rng.normal(size=x.shape), y

    return draw


def corner(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A rule on two of five columns, with a tenth of the labels flipped."""
    x = rng.normal(size=(size, 5))
    return x, ((x[:, 0] > -0.5) & (x[:, 1] > -0.5)) ^ (rng.random(size) < 0.1)


def clusters(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Three classes that overlap."""
    y = rng.integers(3, size=size)
    return 2.5 * np.eye(6)[y] + rng.normal(size=(size, 6)), y


def wave(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A regression on two columns."""
    x = rng.normal(size=(size, 2))
    return x, np.sin(1.5 * x[:, 0]) + 0.3 * x[:, 1] + 0.2 * rng.normal(size=size)


@functools.cache
def small_digits(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """MNIST's training images, averaged down to 14 × 14, and their digits."""
    x, y, *_ = fashion_mnist(folder)  # the two data sets have one layout
    return x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(x), -1), y


def digits(folder: Path, label: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Draw:
    """Images drawn from MNIST's 60,000, labelled by a function of their digits."""

    def draw(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
        x, y = small_digits(folder)
        rows = rng.choice(len(y), size, replace=False)
        return x[rows], label(y[rows])

    return draw


def tanh_network(x: Any) -> Any:
    """Sixteen units, with every weight and bias standard normal."""
    weights = numpyro.sample("w", dist.Normal().expand([x.shape[1], 16]).to_event(2))
    biases = numpyro.sample("b", dist.Normal().expand([16]).to_event(1))
    outputs = numpyro.sample("v", dist.Normal().expand([16]).to_event(1))
    return jnp.tanh(x @ weights + biases) @ outputs + numpyro.sample("c", dist.Normal())


def sources(folder: Path) -> dict[str, Source]:
    """By a name that begins with the engine. ``folder`` holds MNIST's four files."""
    halves = digits(folder, lambda digit: digit >= 5)
    eights = digits(folder, lambda digit: digit == 8)
    exact = {"tolerance": 0}
    fitted = {"method": "variational"}
    annealed = {"method": "smc"}
    absolute = {"loss": losses.absolute(2.0)}
    balanced = {"class_weight": "balanced"}
    return {
        "direct, teacher in 10 dimensions": Source(teacher(10), priors.linear(), 100, exact),
        "direct, teacher in 2 dimensions": Source(teacher(2), priors.linear(), 60, exact),
        "twisted, digits, two classes": Source(halves, priors.rbf(3.0), 300, exact),
        "twisted, noisy labels": Source(teacher(5, 0.1), priors.rbf(2.0), 300, {"method": "gp"}),
        "twisted, noisy moons": Source(moons(0.25), priors.rbf(0.7), 200, {"method": "gp"}),
        "twisted, eights, balanced": Source(
            eights, priors.rbf(3.0), 500, balanced | {"method": "gp", "tolerance": "best"}
        ),
        "Gaussian, digits, ten classes": Source(digits(folder), priors.rbf(3.0), 400, fitted),
        "Gaussian, noisy labels": Source(teacher(20, 0.1), priors.linear(), 1000, fitted),
        "Gaussian, regression": Source(wave, priors.rbf(1.0), 200, fitted | absolute),
        "diagonal, digits, network": Source(halves, priors.mlp((16,)), 1500, fitted),
        "annealed, tanh network on moons": Source(moons(0.1), tanh_network, 100, exact),
        "annealed, network on noisy moons": Source(moons(0.3), priors.mlp((12,)), 200, annealed),
        "annealed, trees": Source(corner, priors.tree(2), 300, annealed),
        "annealed, three classes": Source(clusters, priors.linear(), 150, annealed),
        "annealed, tolerance": Source(teacher(5, 0.1), priors.linear(), 150, {"tolerance": 0.15}),
        "annealed, regression": Source(wave, tanh_network, 100, annealed | absolute),
        "annealed, digits, ten classes": Source(
            digits(folder), priors.mlp((16,)), 150, exact | {"effort": 0.3}
        ),
    }
