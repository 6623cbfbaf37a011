"""The independent streams of one seed, and systematic resampling."""

import numpy as np

Key = np.random.SeedSequence

# Sharing a stream would tie the counted runs to their own tuning.
PILOT, RUNS, SPLIT, LEARNING, CENTRE, RESIDUALS = range(6)
HOLDOUT, BASELINE, CURVE, FOLDS, SCORES = range(1000, 1005)
# The 32-bit words of a stream with which NumPy seeds a generator.
_NUMPY_WORDS = 8


def key(seed: int, *stream: int) -> Key:
    return np.random.SeedSequence(seed, spawn_key=stream)


def generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(key(seed, *stream))


def key_data(key: Key) -> np.ndarray:
    """The two words of a JAX key. A NumPy generator on the same stream reads only earlier ones."""
    return key.generate_state(_NUMPY_WORDS + 2)[_NUMPY_WORDS:]


def resample(weights: np.ndarray, size: int, offset: float = 0.5) -> np.ndarray:
    """Indices at even steps through the weights, so that relatives stay side by side.

    It is unbiased if ``offset`` is uniform on [0, 1].
    """
    edges = np.cumsum(weights)
    points = (np.arange(size) + offset) * (edges[-1] / size)
    return np.minimum(np.searchsorted(edges, points, side="right"), edges.argmax())
