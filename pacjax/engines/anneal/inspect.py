"""A first look at draws from the prior: their scale, their gradients, and what is wrong."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax import devices
from pacjax.data.arrays import padded
from pacjax.data.randomness import PILOT, generator
from pacjax.engines.anneal import frames
from pacjax.engines.anneal.potential import Terrain, gaps_and_losses
from pacjax.families.losses import check_loss_range
from pacjax.families.model.hypotheses import check_finite
from pacjax.progress.clock import NO_LIMIT, Clock, timed
from pacjax.tracing.compiled import Shared

# Draws: the fewest, for each direction of the basis, and for a second look.
_FEWEST_DRAWS, _DRAWS_EACH, _FEW_DRAWS = 256, 6, 64
# All the work that follows, in batches of this look: at the least, and for advice.
_FEWEST_LOOKS, _AMPLE_LOOKS = 350, 3000
# The deviation of ln spread past which gaps may be divided by their size, given that many rows.
_UNEVEN, _FEWEST_ROWS = 0.4, 6
# That must also cut the deviation of a typical gap's ln size to this share.
_STEADIER = 0.7
# A row's scale is at most this many times the usual one.
_MOST_SCALE = 1e3


class Inspection(NamedTuple):
    terrain: Terrain
    """With its scales and order filled in. A typical gap is then 1 in size."""
    basis: np.ndarray
    """Of the variables that have a gradient."""
    costs: np.ndarray | None
    """Per row, the loss that an error adds; None if the gaps are no guide to the loss."""


class _Seen(NamedTuple):
    """By draw; the first three by row too."""

    sizes: Any
    wrong: Any
    losses: Any
    num_non_finite: Any
    by_gaps: Any
    """The gradient of a random sum of the gaps."""
    by_loss: Any


@Shared
def _look(terrain: Terrain, z: Array, mix: Array) -> _Seen:
    (gaps, losses), back = jax.vjp(lambda z: gaps_and_losses(terrain, z), z)
    by_gaps = back((jnp.where(terrain.walls, mix, 0), 0 * losses))[0]
    by_loss = z[:, :0] if terrain.loss is None else back((0 * gaps, mix[:, 0]))[0]
    wrong = (terrain.walls & ~(gaps > 0)).any(axis=1)
    broken = (terrain.walls & ~jnp.isfinite(gaps)).any(axis=1).sum(axis=1)
    return _Seen(jnp.abs(gaps).mean(axis=1), wrong, losses, broken, by_gaps, by_loss)


def inspect(terrain: Terrain, batch: int, seed: int, clock: Clock = NO_LIMIT) -> Inspection:
    """``batch`` draws are looked at together."""
    dtype, size = terrain.hypotheses.dtype, terrain.hypotheses.num_noise
    rng, m = generator(seed, PILOT), int(terrain.walls.any(axis=0).sum())
    mix = rng.standard_normal((2 * batch, *terrain.walls.shape), dtype)
    count = math.ceil(max(_FEWEST_DRAWS, _DRAWS_EACH * frames.rank(size)) / batch)
    z, on_device = rng.standard_normal((count * batch, size), dtype), jax.device_put(terrain)

    def look(z: np.ndarray) -> _Seen:
        def some(start: int) -> _Seen:
            # Any signs do, so one table serves, with its rows in another order each time.
            signs = np.roll(mix[start // batch % batch :][:batch], start, axis=-1)
            return jax.device_get(_look(on_device, z[start : start + batch], signs))

        seen = _Seen(
            *map(np.concatenate, zip(*devices.map_here(some, range(0, len(z), batch)), strict=True))
        )
        return _Seen._make([*(part[:, :m] for part in seen[:3]), *seen[3:]])

    if clock.is_set:
        seconds = timed(lambda: look(z[:batch]))
        clock.need(
            seconds * (count / devices.num_threads() + _FEWEST_LOOKS), seconds * _AMPLE_LOOKS
        )
    seen = look(z)
    check_finite(int(seen.num_non_finite.sum()), seen.sizes.size, len(z))
    check_loss_range(float(seen.losses.min()), float(seen.losses.max()))
    guided = not np.nan_to_num(seen.by_loss).any() and bool((terrain.rows.index >= 0).all())
    costs = _costs(seen.wrong, seen.losses) if guided else None
    gradients = seen.by_loss if costs is None else seen.by_gaps
    gradients = np.nan_to_num(gradients, posinf=0, neginf=0) if gradients.size else 0 * z
    smooth, few = gradients.any(axis=0), slice(math.ceil(_FEW_DRAWS / batch) * batch)
    if not smooth.all():
        # A weight on a blank column has no gradient either, but needs no moves of its own.
        again = look(np.where(smooth, z[few], z[::-1][few]))
        same = map(np.array_equal, again[:3], (part[few] for part in seen[:3]))
        smooth |= all(same)

    scales = _scales(seen.sizes)
    uneven = costs is not None and smooth.any() and _is_uneven(seen, terrain)
    uneven = uneven and _share_a_scale(seen.sizes * scales)
    order = np.argsort(np.argsort(~smooth, kind="stable")).astype(np.int32)
    terrain = dataclasses.replace(
        terrain,
        scales=padded(scales, len(terrain.scales)).astype(dtype),
        scale_free=dtype.type(0) if uneven else None,
        order=None if (np.diff(order) > 0).all() else order,
    )
    probes = gradients[:, smooth]
    probes = probes / np.maximum(np.abs(probes).max(axis=1, keepdims=True, initial=0), 1e-30)
    probes /= np.maximum(np.linalg.norm(probes, axis=1, keepdims=True), 1)
    return Inspection(terrain, frames.stiffest(probes), costs)


def _costs(wrong: np.ndarray, losses: np.ndarray) -> np.ndarray | None:
    if (losses[~wrong] > 0).any():
        return None
    typical = losses[wrong].mean() if wrong.any() else 1.0
    costs = np.where(wrong.any(axis=0), (losses * wrong).sum(axis=0), typical)
    return costs / np.maximum(wrong.sum(axis=0), 1)


def _is_uneven(seen: _Seen, terrain: Terrain) -> bool:
    """Whether the scores' spread over the rows differs much from draw to draw.

    A linear model is spared the question, since a plain potential is convex for it.
    """
    m = seen.sizes.shape[1]
    if m < _FEWEST_ROWS or terrain.hypotheses.score_row.is_affine(-2):
        return False
    scores = seen.sizes.astype(np.float64)
    if not terrain.hypotheses.score_shape:
        scores *= np.where(seen.wrong, -1, 1) * (2 * terrain.rows.index[:m] - 1)
    spreads = scores.std(axis=1)
    return bool((spreads > 0).sum() > 1 and np.log(spreads[spreads > 0]).std() > _UNEVEN)


def _share_a_scale(sizes: np.ndarray) -> bool:
    """Not if a few rows, other ones in each draw, decide its size: the rest would be dwarfed."""
    norms = np.linalg.norm(sizes, axis=1)
    shares = np.maximum(sizes[norms > 0] / norms[norms > 0, None], _MOST_SCALE**-2)
    typical = np.log(shares).mean(axis=1)
    return bool(typical.std() < _STEADIER * (typical + np.log(norms[norms > 0])).std())


def _scales(sizes: np.ndarray) -> np.ndarray:
    """What makes each row's gaps about 1 in size. Means would follow a prior's heavy tail."""
    means = sizes.mean(axis=1, dtype=np.float64)
    if not means.any():
        return np.ones(sizes.shape[1])
    shares = (sizes[means > 0] / means[means > 0, None]).mean(axis=0)
    return 1 / (np.median(means[means > 0]) * np.maximum(shares, 1 / _MOST_SCALE))
