"""The Gaussian engine's device code. Each function takes one chunk of rows, of a fixed size.

A row has *readings*, which are linear in the weights: under the error, its true class's lead over
each rival; under a user's loss, its scores. All of this only shapes the Gaussian. No certificate
rests on it, so its approximations can cost tightness alone.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special, stats

from pacjax.families.losses import Loss

# A lead counts as no less and no more than these many deviations, which keeps products normal.
_FARTHEST = 6.0
# Nodes at which a user's loss is read, for one score and for several. They are this much wider
# than the scores' own law, in all, so that they still serve after the scores have moved.
_FEW_NODES, _MANY_NODES, _WIDENING = 64, 256, 1.5


class Chunk(NamedTuple):
    loadings: Any
    """(rows, directions); or (rows × readings, directions) if each reading has its own."""
    offsets: Any
    residuals: Any
    """(rows, readings): the means at zero weights, and the variances that no weight controls."""
    real: Any
    """Each row's weight, which is 0 for padding."""
    y: Any
    own: Any
    flips: Any
    """For a user's loss: its labels, the true class as indicators, and a random sign per score."""


class Nodes(NamedTuple):
    """A user's loss at nodes around the scores, which makes its mean smooth in them."""

    means: Array
    deviations: Array
    losses: Array


class Spread(NamedTuple):
    """What a round holds fixed while the mean moves."""

    variances: Array
    table: Nodes | None


@functools.cache
def standard_nodes(num_scores: int) -> np.ndarray:
    """(nodes, scores): standard normal points, evenly spread and symmetric."""
    if num_scores == 1:
        return special.ndtri((np.arange(_FEW_NODES)[:, None] + 0.5) / _FEW_NODES)
    half = special.ndtri(stats.qmc.Sobol(num_scores, rng=0).random(_MANY_NODES // 2))
    return np.vstack([half, -half]) / np.sqrt((half**2).mean(axis=0))


def _means(chunk: Chunk, weights: Array) -> Array:
    return chunk.offsets + (chunk.loadings @ weights).reshape(chunk.offsets.shape)


def _errors(means: Array, variances: Array) -> Array:
    """As if the leads were independent, which is exact for a row with one close rival."""
    z = jnp.clip(means * jax.lax.rsqrt(variances), -_FARTHEST, _FARTHEST)
    # Just short of erf, so that the logarithm stays finite.
    right = (1 + (1 - 1e-6) * jax.lax.erf(z / math.sqrt(2))) / 2 + 5e-7
    return -jnp.expm1(jnp.log(right).sum(axis=-1))


def _risks(chunk: Chunk, means: Array, spread: Spread) -> Array:
    if (table := spread.table) is None:
        return _errors(means, spread.variances)
    nodes = standard_nodes(means.shape[1]).astype(means.dtype)
    # Importance weights of the nodes: ln N(node; means, variances) less their own log density.
    linear = table.deviations * (means - table.means) / spread.variances
    square = (1 - table.deviations**2 / spread.variances) / 2
    weights = jax.nn.softmax(linear @ nodes.T + square @ (nodes**2).T, axis=1)
    return (weights * table.losses).sum(axis=1)


def _log_losses(chunk: Chunk, means: Array) -> tuple[Array, Array]:
    """The convex loss that starts a fit, and the diagonal of its curvature."""
    size = means.shape[1]
    if chunk.own is None:
        logs = jax.nn.log_softmax(jnp.pad(-means, ((0, 0), (0, 1))), axis=1)
        losses = -logs[:, -1]
    else:
        logs = jax.nn.log_softmax(jnp.pad(means, ((0, 0), (int(size == 1), 0))), axis=1)
        losses, logs = -(logs * chunk.own).sum(axis=1), logs[:, -size:]
    shares = jnp.exp(jnp.maximum(logs[:, :size], -30))
    return losses, shares * (1 - shares)


@jax.jit
def slope(chunk: Chunk, weights: Array, spread: Spread, sharpness: Array) -> tuple[Array, Array]:
    """The total loss and its gradient: the log loss at this sharpness, or at 0 the true one."""

    def total(means: Array) -> Array:
        return chunk.real @ jax.lax.cond(
            sharpness > 0,
            lambda: _log_losses(chunk, sharpness * means)[0],
            lambda: _risks(chunk, means, spread),
        )

    value, pulls = jax.value_and_grad(total)(_means(chunk, weights))
    return value, (pulls.reshape(len(chunk.loadings), -1).T @ chunk.loadings).T


class Sums(NamedTuple):
    total: Any
    """The expected loss."""
    at_mean: Any
    """The loss of the mean weights."""
    pulls: Any
    """How hard each row pulls on the weights."""
    top: Any
    tail: Any
    """The curvature: (readings, top, top) in the leading directions, and its diagonal beyond."""


@functools.partial(jax.jit, static_argnames="top")
def survey(
    chunk: Chunk, weights: Array, spread: Spread, sharpness: Array, loss: Loss | None, top: int
) -> Sums:
    """The curvature is that of the loss that `slope` takes at this sharpness."""
    means = _means(chunk, weights)

    def total(means: Array, variances: Array) -> Array:
        return chunk.real @ _risks(chunk, means, spread._replace(variances=variances))

    value, (pulls, by_variance) = jax.value_and_grad(total, (0, 1))(means, spread.variances)
    convex = sharpness**2 * _log_losses(chunk, sharpness * means)[1] * chunk.real[:, None]
    bends = jnp.where(sharpness > 0, convex, 2 * by_variance)
    at_mean = ~(means > 0).all(axis=1) if loss is None else _read(chunk, means[None], loss)[0]
    pulls = (jnp.abs(pulls) * jnp.sqrt(spread.variances)).sum(axis=1)
    return Sums(value, chunk.real @ at_mean, pulls, *curvature_of(chunk, bends, bends, top))


@functools.partial(jax.jit, static_argnames="top")
def curvature_of(chunk: Chunk, of_top: Array, of_tail: Array, top: int) -> tuple[Array, Array]:
    """As a `Sums` holds it, from each reading's own in the leading directions and the others."""
    of_top = of_top.reshape(len(chunk.loadings), -1)
    of_tail = of_tail.reshape(len(chunk.loadings), -1)
    head, rest = chunk.loadings[:, :top], chunk.loadings[:, top:]
    block = (of_top[:, :, None] * head[:, None, :]).reshape(len(head), -1).T @ head
    return block.reshape(-1, top, top), of_tail.T @ rest**2


class Moments(NamedTuple):
    """Of each reading under the Gaussian, all (rows, readings)."""

    means: Any
    top_variances: Any
    """The part that can narrow for one row alone: mostly the leading directions'."""
    tail_variances: Any
    """The rest of what the weights control."""
    residuals: Any
    prior_variances: Any
    """What ``top_variances`` are under the prior."""
    slopes: Any
    curvatures: Any
    """Of the row's own expected loss, by the reading's mean."""

    @property
    def variances(self) -> Any:
        return self.top_variances + self.tail_variances + self.residuals


@jax.jit
def moments(
    chunk: Chunk, weights: Array, spread: Spread, tail: Array, num_columns: Array
) -> Moments:
    """``tail`` is as for `spread_of`, and each reading loads on ``num_columns`` columns."""

    def total(means: Array, variances: Array) -> Array:
        return _risks(chunk, means, spread._replace(variances=variances)).sum()

    means = _means(chunk, weights)
    slopes, by_variance = jax.grad(total, (0, 1))(means, spread.variances)
    head, rest = jnp.split(chunk.loadings**2, [chunk.loadings.shape[1] - tail.shape[1]], axis=1)
    # A row that loads on few of the other directions narrows them as it does the leading ones.
    concentrated = jnp.sqrt(rest**2 @ tail.T**2)
    tail_variances = jnp.maximum(rest @ tail.T - concentrated, 0).reshape(means.shape)
    prior_variances = head.sum(axis=1) + jnp.linalg.norm(rest, axis=1)
    prior_variances = num_columns * prior_variances.reshape(len(means), -1)
    return Moments(
        means=means,
        top_variances=jnp.maximum(spread.variances - chunk.residuals - tail_variances, 0),
        tail_variances=tail_variances,
        residuals=chunk.residuals,
        prior_variances=jnp.broadcast_to(prior_variances, means.shape),
        slopes=slopes,
        curvatures=2 * by_variance,
    )


@jax.jit
def spread_of(chunk: Chunk, top: Array, tail: Array) -> Array:
    """The readings' variances, from covariances laid out as the curvature of a `Sums`."""
    size = top.shape[1]
    head, rest = chunk.loadings[:, :size], chunk.loadings[:, size:]
    pulled = (head @ top.reshape(-1, size).T).reshape(len(head), -1, size)
    variances = jnp.maximum((pulled * head[:, None, :]).sum(axis=2), 0) + rest**2 @ tail.T
    return chunk.residuals + variances.reshape(chunk.offsets.shape)


def _read(chunk: Chunk, scores: Array, loss: Loss) -> Array:
    return loss(scores[..., 0] if scores.shape[2] == 1 else scores, chunk.y)


@jax.jit
def tabulate(chunk: Chunk, weights: Array, variances: Array, loss: Loss) -> Nodes:
    means, size = _means(chunk, weights), variances.shape[1]
    deviations = chunk.flips * jnp.sqrt(variances) * _WIDENING ** (1 / size)
    scores = means + deviations * standard_nodes(size).astype(means.dtype)[:, None, :]
    return Nodes(means, deviations, _read(chunk, scores, loss).T)


@jax.jit
def totals_of(chunk: Chunk, draws: Array, loss: Loss | None) -> Array:
    """About the total loss of each of ``draws``, of shape (directions, draws, columns)."""
    products = chunk.loadings @ draws.reshape(len(draws), -1)
    products = products.reshape(len(chunk.real), -1, *draws.shape[1:])
    means = chunk.offsets + jnp.moveaxis(products, 2, 0).reshape(-1, *chunk.offsets.shape)
    if loss is None:
        return _errors(means, chunk.residuals) @ chunk.real
    return _read(chunk, means + chunk.flips * jnp.sqrt(chunk.residuals), loss) @ chunk.real
