"""A look at a model before training: which coordinates have no gradient, and how much to work."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax.data.arrays import Rows
from pacjax.families.model.hypotheses import Hypotheses, check_finite

_NUM_DRAWS = 8
_MOST_REDRAWS = 8
_BATCH_SIZE = 256
_NUM_EPOCHS = 100
_FEWEST_STEPS, _MOST_STEPS = 2000, 30_000
# Multiply-adds. A step of a small model takes more draws, up to this much work.
_STEP_COST = 1 << 20
_CHUNK_COST = 1 << 32


class Gradients(NamedTuple):
    flat: np.ndarray | None
    """Marks the coordinates that move the scores without a usable gradient; None if none does."""
    differentiable: bool


class Workload(NamedTuple):
    batch_size: int
    num_draws: int
    """Per step."""
    chunk_size: int
    """Steps between visits to the host."""
    num_chunks: int


@functools.partial(jax.jit, static_argnames="differentiable")
def _look(hypotheses: Hypotheses, z: Array, x: Array, differentiable: bool) -> tuple[Array, Array]:
    if not differentiable:
        return hypotheses.scores(z, x), jnp.zeros_like(z)
    scores, back = jax.vjp(lambda z: hypotheses.scores(z, x), z)
    # Uneven weights, so that the rows' gradients do not cancel.
    mix = jnp.cos(jnp.arange(scores.size, dtype=scores.dtype)).reshape(scores.shape)
    return scores, back(mix)[0]


def survey(hypotheses: Hypotheses, rows: Rows, rng: np.random.Generator) -> Gradients:
    x = rows.x[rng.permutation(len(rows.x))[:_BATCH_SIZE]]
    z, other = rng.normal(size=(2, _NUM_DRAWS, hypotheses.num_noise)).astype(hypotheses.dtype)
    differentiable = True
    try:
        scores, gradient = jax.device_get(_look(hypotheses, z, x, True))
    except (ValueError, NotImplementedError):  # a while_loop or callback; other faults recur below
        differentiable = False
        scores, gradient = jax.device_get(_look(hypotheses, z, x, False))
    check_finite(np.sum(~np.isfinite(scores)), scores.size, _NUM_DRAWS)
    broken = ~np.isfinite(gradient).all(axis=0)
    flat, redrawn = broken | (gradient == 0).all(axis=0), scores
    # Weights on a blank column or a silent ReLU have no gradient either. When they are redrawn
    # they either move nothing or gain a gradient.
    for _ in range(_MOST_REDRAWS if flat.any() else 0):
        moved = np.where(flat, other, z)
        redrawn, gradient = jax.device_get(_look(hypotheses, moved, x, differentiable))
        woken = flat & ~broken & (np.abs(gradient) > 0).any(axis=0)
        if not woken.any():
            break
        flat &= ~woken
    idle = not broken.any() and np.array_equal(redrawn, scores)
    return Gradients(None if idle else flat, differentiable)


def size_up(hypotheses: Hypotheses, num_rows: int, found: Gradients, effort: float) -> Workload:
    batch_size = min(num_rows, _BATCH_SIZE)
    cost = batch_size * hypotheses.score_row.structure.cost + 16 * hypotheses.num_noise
    # Draws are each other's baseline where there is no gradient.
    num_draws = min(max(_STEP_COST // cost, 1 if found.flat is None else 4), 16)
    steps = min(max(_NUM_EPOCHS * num_rows / batch_size, _FEWEST_STEPS), _MOST_STEPS)
    chunk_size = min(max(_CHUNK_COST // (num_draws * cost), 1), 25)
    return Workload(
        batch_size, num_draws, chunk_size, max(math.ceil(effort * steps / chunk_size), 4)
    )
