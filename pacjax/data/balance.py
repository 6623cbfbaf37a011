"""Weights under which the mean loss of the rows is the mean of the classes' errors."""

import math

import numpy as np

BALANCED = "balanced"


def class_sizes(index: np.ndarray, num_classes: int = 0) -> np.ndarray:
    """The rows of each class. A label that is no class is not counted."""
    return np.bincount(index[index >= 0], minlength=num_classes)


def typical_size(sizes: np.ndarray) -> int:
    """The harmonic mean of the sizes of the classes that have rows, rounded down.

    The mean of the bounds by class is about one bound on that many rows. So engines can tune a
    balanced target as they would a plain one.
    """
    present = sizes[sizes > 0]
    return max(math.floor(len(present) / (1 / present).sum()), 1)


def class_weights(sizes: np.ndarray) -> np.ndarray:
    """What an error on one row of each class counts. All rows add up to `typical_size`.

    No weight is over 1, so a weighted loss still lies in [0, 1].
    """
    is_present = sizes > 0
    weights = typical_size(sizes) / is_present.sum() / np.maximum(sizes, 1)
    return np.where(is_present, np.minimum(weights, 1.0), 0.0)


def row_weights(index: np.ndarray) -> np.ndarray:
    """The weight of each row's class."""
    return class_weights(class_sizes(index))[index]
