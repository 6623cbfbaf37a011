"""Between the weights, which have a column for each score, and what the fit reads of a row.

Under the error with more than two classes, a row's readings are its own class's leads over the
others. A chunk's rows share a class, which is its ``label``. Without one, readings are columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax.families.process.gaps import other_classes


class Curvature(NamedTuple):
    """What the rows add to the prior's precision. A covariance is laid out alike."""

    top: Array
    """(columns, top, columns, top): in the leading directions, across all classes."""
    tail: Array
    """(columns, the other directions): its diagonal."""


def as_leads(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """From (rows, scores, ...) to each row's lead over the other classes."""
    if values.shape[1] == 1:
        return (values.T * (2 * index - 1)).T
    rows = np.arange(len(index))[:, None]
    return values[rows, index[:, None]] - values[rows, other_classes(index, values.shape[1])]


def _own_and_others(values: Array, labels: Array) -> tuple[Array, Array]:
    columns = jnp.arange(values.shape[-1])
    own = jnp.where(columns == labels, values, 0).sum(axis=-1, keepdims=True)
    return own, jnp.where(columns[:-1] < labels, values[..., :-1], values[..., 1:])


def readings_of(scores: Array, labels: Array | None) -> Array:
    """From (..., columns), with ``labels`` that broadcast against (..., 1)."""
    if labels is None:
        return scores
    own, others = _own_and_others(scores, labels)
    return own - others


def summed_variances(of_columns: Array, labels: Array | None) -> Array:
    """The variances of `readings_of`, if the columns are independent."""
    if labels is None:
        return of_columns
    own, others = _own_and_others(of_columns, labels)
    return own + others


def _others(label: Array, num_columns: int) -> Array:
    places = jnp.arange(num_columns - 1)
    return places + (places >= label)


def tail_variances(tail: Array, label: Array | None) -> Array:
    """Each reading's own, from the columns'."""
    return tail if label is None else tail[_others(label, len(tail))] + tail[label]


def covariances(of_weights: Curvature, label: Array | None) -> tuple[Array, Array]:
    """Each reading's own: (readings, top, top), and the diagonal beyond."""
    top, tail = of_weights
    if label is None:
        columns = jnp.arange(len(tail))
        return top[columns, :, columns], tail
    others = _others(label, len(tail))
    across = top[others, :, label]
    blocks = top[others, :, others] + top[label, :, label] - across - across.swapaxes(1, 2)
    return blocks, tail_variances(tail, label)


class Tally(NamedTuple):
    """The readings' curvatures, added up chunk by chunk: the transpose of `covariances`."""

    top: Array
    """(labels, columns, top, top), with one label if there are none."""
    tail: Array

    @classmethod
    def empty(cls, shape: tuple[int, int], top: int, has_labels: bool, dtype: np.dtype) -> "Tally":
        num_columns, width = shape
        blocks = jnp.zeros((num_columns if has_labels else 1, num_columns, top, top), dtype)
        return cls(blocks, jnp.zeros((num_columns, width - top), dtype))

    def plus(self, top: Array, tail: Array, label: Array | None) -> "Tally":
        top = top.astype(self.top.dtype)
        tail = tail.astype(self.tail.dtype)
        if label is None:
            return Tally(self.top + top, self.tail + tail)
        others = _others(label, len(self.tail))
        tails = self.tail.at[others].add(tail).at[label].add(tail.sum(axis=0))
        return Tally(self.top.at[label, others].add(top), tails)

    def curvature(self, has_labels: bool) -> Curvature:
        """A lead is a difference of two columns, so their blocks are those of a graph Laplacian."""
        unit = jnp.eye(len(self.tail), dtype=self.top.dtype)[:, :, None, None]
        if has_labels:
            links = self.top + self.top.swapaxes(0, 1)
            blocks = unit * links.sum(axis=0) - links
        else:
            blocks = unit * self.top
        return Curvature(blocks.swapaxes(1, 2), self.tail)
