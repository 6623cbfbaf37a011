"""Smooth stand-ins for a loss. They steer training and never enter a certificate."""

import jax
import jax.numpy as jnp
from jax import Array

from pacjax.data.arrays import Rows
from pacjax.families.losses import Loss, row_losses

NUM_JITTERS = 4


def score_size(scores: Array, rows: Rows) -> Array:
    """A typical score, in the units of which every width here is given.

    It is differentiated along with the rest. Were it held fixed, training would spend KL on
    inflating the scores, which sharpens the surrogate and mends no error.
    """
    if scores.ndim == 3:
        spread = scores - scores.mean(axis=2, keepdims=True)
    else:
        spread = scores - jnp.where(rows.index < 0, rows.y, 0)
    return jnp.abs(spread).mean() + 1e-12


def soft_errors(logits: Array, index: Array, boundedness: Array) -> Array:
    """(1 − p^a)/a for the true class's probability p: log loss near a = 0, and 1 − p at a = 1."""
    if logits.ndim == 2:
        log_right = jax.nn.log_sigmoid(logits * (2 * index - 1))
    else:
        own = index[:, None] == jnp.arange(logits.shape[2])
        log_right = jnp.where(own, jax.nn.log_softmax(logits), 0).sum(axis=2)
    return -jnp.expm1(boundedness * log_right) / boundedness


def blurred_losses(scores: Array, rows: Rows, loss: Loss, width: Array, jitter: Array) -> Array:
    """A user's loss, averaged over Gaussian jitter of the scores.

    The gradient comes from the jitter's density, so the loss may be a step or be clipped flat.
    """
    jitter = jnp.concatenate([jitter, -jitter])
    points = jax.lax.stop_gradient(scores + width * jitter)
    values = jax.vmap(lambda one: row_losses(one, rows, loss))(points)
    baseline = row_losses(jax.lax.stop_gradient(scores), rows, loss)
    log_density = -(((points - scores) / width) ** 2) / 2 - jnp.log(width)
    log_density = log_density.reshape((*values.shape, -1)).sum(axis=3)
    return (values + (values - baseline) * only_gradient(log_density)).mean(axis=0)


def only_gradient(value: Array) -> Array:
    """Zero, with the gradient of ``value``."""
    return value - jax.lax.stop_gradient(value)
