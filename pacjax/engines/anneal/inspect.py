"""A first look at draws from the prior: their scale, their gradients, and what is wrong."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax.data.randomness import PILOT, generator
from pacjax.engines.anneal.potential import Terrain
from pacjax.families.losses import check_loss_range, margins, row_losses
from pacjax.families.model.hypotheses import check_finite

_NUM_DRAWS = 32


class Inspection(NamedTuple):
    terrain: Terrain
    """With its smooth and flat coordinates filled in."""
    sharpness: float
    """Where the path starts: typical prior margins lie on the hinge's rounded corner."""
    costs: np.ndarray | None
    """Per row, the loss that an error adds; None if the margins are no guide to the loss."""


@jax.jit
def _look(terrain: Terrain, z: Array, mix: Array) -> tuple[Array, ...]:
    def values(z: Array) -> tuple[Any, Any]:
        scores = terrain.hypotheses.scores(z, jnp.asarray(terrain.rows.x))
        gaps = margins(scores, jnp.asarray(terrain.rows.index))
        non_finite = ~jnp.isfinite(scores).reshape((*gaps.shape, -1)).all(axis=2)
        return (gaps, row_losses(scores, terrain.rows, terrain.loss)), non_finite.sum()

    (gaps, losses), back, num_non_finite = jax.vjp(values, z, has_aux=True)
    mix = jnp.broadcast_to(mix, gaps.shape)
    by_loss = jnp.zeros_like(z) if terrain.loss is None else back((0 * mix, mix))[0]
    moves = [(jnp.abs(gradient) > 0).any(axis=0) for gradient in (back((mix, 0 * mix))[0], by_loss)]
    return gaps, losses, num_non_finite, *moves


def inspect(terrain: Terrain, seed: int) -> Inspection:
    dtype, rng = terrain.hypotheses.dtype, generator(seed, PILOT)
    shape = (_NUM_DRAWS, terrain.hypotheses.num_noise)
    z, mix = (rng.normal(size=size).astype(dtype) for size in (shape, len(terrain.rows.x)))
    gaps, losses, num_non_finite, by_margin, by_loss = jax.device_get(_look(terrain, z, mix))
    check_finite(num_non_finite, gaps.size, _NUM_DRAWS)
    check_loss_range(float(losses.min()), float(losses.max()))

    guided = not by_loss.any() and bool((terrain.rows.index >= 0).all())
    costs = _costs(gaps, losses) if guided else None
    smooth = by_loss if costs is None else by_margin
    if not smooth.all():
        # A weight on a blank column has no gradient either, but needs no moves of its own.
        redrawn = np.where(smooth, z, rng.normal(size=shape)).astype(dtype)
        new_gaps, new_losses, *_ = jax.device_get(_look(terrain, redrawn, mix))
        if not (np.array_equal(new_gaps, gaps) and np.array_equal(new_losses, losses)):
            places = np.arange(shape[1], dtype=np.int32)
            terrain = dataclasses.replace(terrain, smooth=places[smooth], flat=places[~smooth])
    sizes = np.abs(gaps[gaps != 0])
    return Inspection(terrain, 1 / float(np.median(sizes)) if sizes.size else 1.0, costs)


def _costs(gaps: np.ndarray, losses: np.ndarray) -> np.ndarray | None:
    wrong = gaps <= 0
    if (losses[~wrong] > 0).any():
        return None
    typical = losses[wrong].mean() if wrong.any() else 1.0
    costs = np.where(wrong.any(axis=0), (losses * wrong).sum(axis=0), typical)
    return costs / np.maximum(wrong.sum(axis=0), 1)
