"""The independent streams of one seed, and systematic resampling."""

from typing import Any

import numpy as np

Key = np.random.SeedSequence

# Sharing a stream would tie the counted runs to their own tuning.
PILOT, RUNS, SPLIT, LEARNING, CENTRE, RESIDUALS = range(6)
HOLDOUT, BASELINE, CURVE = range(1000, 1003)


def key(seed: int, *stream: int) -> Key:
    return np.random.SeedSequence(seed, spawn_key=stream)


def generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(key(seed, *stream))


def resample(weights: Any, size: int, offset: Any = 0.5) -> Any:
    """Indices at even steps through NumPy or JAX weights, so that relatives stay side by side.

    It is unbiased if ``offset`` is uniform on [0, 1].
    """
    xp = weights.__array_namespace__()
    edges = xp.cumsum(weights)
    points = (xp.arange(size) + offset) * (edges[-1] / size)
    options = {} if xp is np else {"method": "compare_all"}  # bisection compiles slowly
    return xp.minimum(xp.searchsorted(edges, points, side="right", **options), edges.argmax())
