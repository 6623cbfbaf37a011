"""The loss of rows whose readings are normal, as the Gaussian engine's fit sees it.

A row's *readings* are linear in the weights: under the error, its true class's lead over each
other class; under a user's loss, its scores. All of this only shapes the Gaussian. No certificate
rests on it, so its approximations can cost tightness alone.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from pacjax.engines.gaussian.readings import readings_of, summed_variances
from pacjax.families.losses import Loss

# A lead counts as no less and no more than these many deviations, which keeps products normal.
_FARTHEST = 6.0
# ln of the least chance that bends the log loss, for the same reason.
_LEAST_LOG = -30.0
# The nodes at which a user's loss is read, for one score and for several.
_FEW_NODES = 64
_MANY_NODES = 256
# They are this much wider than the scores' own law, so that they still serve after a move.
_WIDENING = 1.5


class Chunk(NamedTuple):
    """Some rows. A design stacks its chunks along one more leading axis."""

    loadings: Any
    """(rows, directions); or (rows × readings, directions) if each reading has its own."""
    offsets: Any
    """(rows, readings): the means at zero weights."""
    residuals: Any
    """The variances that no weight controls."""
    real: Any
    """Each row's weight, which is 0 for padding."""
    label: Any = None
    """The class of all of its rows, if their readings are differences of columns."""
    y: Any = None
    """For a user's loss: its labels."""
    own: Any = None
    """For a user's loss: the true class as indicators."""
    flips: Any = None
    """For a user's loss: a random sign for each score."""
    classes: Any = None
    """(rows, 1), in place of ``label`` if the classes are too many to get chunks of their own."""

    @property
    def row_labels(self) -> Any:
        """Either of those, to broadcast against (rows, 1); None if readings are columns."""
        return self.classes if self.label is None else self.label[..., None, None]


class Nodes(NamedTuple):
    """A user's loss at nodes around the scores, which makes its mean smooth in them."""

    means: Array
    deviations: Array
    losses: Array


class Spread(NamedTuple):
    """What a round holds fixed while the mean moves."""

    variances: Array
    table: Nodes | None = None


@functools.cache
def standard_nodes(num_scores: int) -> np.ndarray:
    """(nodes, scores): standard normal points, evenly spread and symmetric."""
    if num_scores == 1:
        return special.ndtri((np.arange(_FEW_NODES)[:, None] + 0.5) / _FEW_NODES)
    from scipy.stats import qmc  # it is slow to import

    half = special.ndtri(qmc.Sobol(num_scores, rng=0).random(_MANY_NODES // 2))
    return np.vstack([half, -half]) / np.sqrt((half**2).mean(axis=0))


def means_of(chunks: Chunk, weights: Array) -> Array:
    """The readings of a chunk, or of a stack of them, at weights (columns, directions)."""
    loadings = chunks.loadings
    # As one product, since a stack of small ones would be several times slower.
    scores = loadings.reshape(-1, loadings.shape[-1]) @ weights.astype(loadings.dtype).T
    readings = readings_of(scores.reshape(*loadings.shape[:-1], -1), chunks.row_labels)
    return chunks.offsets + readings.reshape(chunks.offsets.shape)


def _errors(means: Array, variances: Array) -> Array:
    """As if the leads were independent, which is exact for a row with one close rival."""
    z = jnp.clip(means * jax.lax.rsqrt(variances), -_FARTHEST, _FARTHEST)
    # Just short of erf, so that the logarithm stays finite.
    right = (1 + (1 - 1e-6) * jax.lax.erf(z / math.sqrt(2))) / 2 + 5e-7
    return 1 - right[..., 0] if right.shape[-1] == 1 else -jnp.expm1(jnp.log(right).sum(axis=-1))


def risks(means: Array, spread: Spread) -> Array:
    """Each row's expected loss."""
    table = spread.table
    if table is None:
        return _errors(means, spread.variances)
    nodes = standard_nodes(means.shape[-1]).astype(means.dtype)
    # Importance weights of the nodes: ln N(node; means, variances) less their own log density.
    linear = table.deviations * (means - table.means) / spread.variances
    square = (1 - table.deviations**2 / spread.variances) / 2
    weights = jax.nn.softmax(linear @ nodes.T + square @ (nodes**2).T, axis=-1)
    return (weights * table.losses).sum(axis=-1)


def log_losses(chunks: Chunk, means: Array) -> tuple[Array, Array]:
    """The convex loss that starts a fit, and the diagonal of its curvature."""
    size = means.shape[-1]
    if chunks.own is None and size == 1:
        shares = jax.nn.sigmoid(-jnp.minimum(jnp.abs(means), -_LEAST_LOG))
        return jax.nn.softplus(-means[..., 0]), shares * (1 - shares)
    zeros = jnp.zeros_like(means[..., :1])
    if chunks.own is None:
        logs = jax.nn.log_softmax(jnp.concatenate([-means, zeros], axis=-1))
        losses = -logs[..., -1]
    else:
        logs = jax.nn.log_softmax(jnp.concatenate([zeros, means], axis=-1) if size == 1 else means)
        losses = -(logs * chunks.own).sum(axis=-1)
        logs = logs[..., -size:]
    shares = jnp.exp(jnp.maximum(logs[..., :size], _LEAST_LOG))
    return losses, shares * (1 - shares)


def curvature_of(chunk: Chunk, of_top: Array, of_tail: Array, top: int) -> tuple[Array, Array]:
    """(readings, top, top) in the leading directions, and the diagonal in the others.

    ``of_top`` and ``of_tail`` are each reading's own curvature, as it counts in either.
    """
    of_top = of_top.reshape(len(chunk.loadings), -1)
    of_tail = of_tail.reshape(len(chunk.loadings), -1)
    head, rest = jnp.split(chunk.loadings, [top], axis=1)
    block = (of_top[:, :, None] * head[:, None, :]).reshape(len(head), -1).T @ head
    return block.reshape(-1, top, top), of_tail.T @ rest**2


def variances_of(chunk: Chunk, top: Array, tail: Array) -> Array:
    """Of the readings, from covariances that are laid out as `curvature_of` gives."""
    size = top.shape[1]
    head, rest = jnp.split(chunk.loadings, [size], axis=1)
    pulled = (head @ top.reshape(-1, size).T).reshape(len(head), -1, size)
    variances = jnp.maximum((pulled * head[:, None, :]).sum(axis=2), 0) + rest**2 @ tail.T
    return chunk.residuals + variances.reshape(chunk.offsets.shape)


def diagonal_variances(chunk: Chunk, variances: Array, power: int = 2) -> Array:
    """What weights with these ``variances``, (columns, directions), add to the readings'."""
    by_column = chunk.loadings**power @ variances.astype(chunk.loadings.dtype).T
    return summed_variances(by_column, chunk.row_labels).reshape(chunk.offsets.shape)


def _read(chunk: Chunk, scores: Array, loss: Loss) -> Array:
    return loss(scores[..., 0] if scores.shape[2] == 1 else scores, chunk.y)


def tabulate(chunk: Chunk, weights: Array, variances: Array, loss: Loss) -> Nodes:
    means = means_of(chunk, weights)
    size = variances.shape[1]
    deviations = chunk.flips * jnp.sqrt(variances) * _WIDENING ** (1 / size)
    scores = means + deviations * standard_nodes(size).astype(means.dtype)[:, None, :]
    return Nodes(means, deviations, _read(chunk, scores, loss).T)


def totals_of(chunk: Chunk, draws: Array, loss: Loss | None) -> Array:
    """About the total loss of each of ``draws``, of shape (draws, columns, directions)."""
    scores = draws.reshape(-1, draws.shape[2]) @ chunk.loadings.T
    scores = scores.reshape(*draws.shape[:2], -1).swapaxes(1, 2)
    means = chunk.offsets + readings_of(scores, chunk.row_labels).reshape(-1, *chunk.offsets.shape)
    if loss is None:
        return _errors(means, chunk.residuals) @ chunk.real
    return _read(chunk, means + chunk.flips * jnp.sqrt(chunk.residuals), loss) @ chunk.real
