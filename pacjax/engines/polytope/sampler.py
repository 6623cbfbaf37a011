"""Twisted sequential Monte Carlo for a Gaussian under constraints on its signs.

Coordinates are drawn in order from the conditionals of q, the prior times Gaussian sites, each with
its own site divided out and the exact step put in. The estimate is unbiased whatever the sites.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.linalg import lapack

from pacjax.data.randomness import resample
from pacjax.devices import spans
from pacjax.families.process.ep import Signs, Sites
from pacjax.families.process.matrices import cholesky, submatrix
from pacjax.progress.bar import Tick

# Coordinates that share one large matrix product, and that share one look at the weights.
_BLOCK, _STRIDE = 256, 16
# Rows of a tile in the large matrix products, which bounds their temporaries.
_TILE = 512
# Deviations past which a normal tail is taken in logs; and ln of a floor that counts as none, which
# can only lower Ẑ.
_DEEP, _NO_FLOOR = 30, -600


class Proposal(NamedTuple):
    """q, in the order of drawing and with each coordinate turned so that positive is right."""

    order: np.ndarray
    signs: np.ndarray
    centre: np.ndarray
    factor: np.ndarray
    """Lower triangular."""
    sites: Sites
    log_floors: np.ndarray
    log_norm: float
    """ln of the prior's mean of the sites."""

    def values(self, noise: np.ndarray) -> np.ndarray:
        """(coordinates, draws), in the problem's own order and signs."""
        values = np.empty_like(noise)
        for part in spans(len(noise), 2 * _TILE):
            turned = self.centre[part, None] + self.factor[part, : part.stop] @ noise[: part.stop]
            values[self.order[part]] = self.signs[part, None] * turned
        return values


class Sample(NamedTuple):
    noise: np.ndarray
    """(coordinates, particles)."""
    log_weights: np.ndarray
    """Their exponentials sum to Ẑ."""
    path: np.ndarray
    variance: float
    """Of ln Ẑ, as far as the weights show it."""


def _reverse(matrix: np.ndarray) -> np.ndarray:
    """Reverse both axes in place."""
    flat = matrix.reshape(-1, order="F")
    for part in spans(len(flat) // 2, _TILE**2):
        mirror = flat[::-1][part]
        flat[part], mirror[:] = mirror.copy(), flat[part].copy()
    return matrix


def propose(problem: Signs, sites: Sites, price: float, order: np.ndarray) -> Proposal:
    """Factorise q. All in float64: an error here would bias ln Ẑ, and upward as soon as not.

    With Σ = L Lᵀ and I + Lᵀ T L = Mᵀ M for lower triangular L and M, q's factor is L M⁻¹.
    """
    size, signs, pull = len(order), problem.signs[order], problem.times(sites.slopes)
    factor = submatrix(problem.cov, order)
    factor[np.diag_indices(size)] += np.broadcast_to(problem.noise, size)[order]
    factor = cholesky(factor)
    factor *= signs[:, None]
    factor *= signs  # keeps the diagonal positive
    inner = np.multiply(factor, np.sqrt(sites.precisions[order])[:, None], order="F")
    inner = lapack.dlauum(inner, lower=1, overwrite_c=1)[0]
    inner[np.diag_indices(size)] += 1
    inner = _reverse(linalg.cholesky(_reverse(inner), overwrite_a=True, check_finite=False))
    for rows in spans(size, _TILE):
        for columns in reversed(list(spans(rows.stop, _TILE))):
            done = slice(columns.stop, rows.stop)
            left = factor[rows, columns] - factor[rows, done] @ inner[done, columns]
            factor[rows, columns] = linalg.blas.dtrsm(
                1.0, inner[columns, columns], left, side=1, lower=1
            )
    if not (sites.precisions[order] * np.diag(factor) ** 2 < 1 - 1e-9).all():
        raise np.linalg.LinAlgError("A site is too sharp to be divided out in float64.")
    turned = Sites(signs * sites.slopes[order], sites.precisions[order])
    centre, log_floors = signs * (problem.mean + pull)[order], -price * problem.costs[order]
    log_norm = float(-sites.slopes @ pull / 2 - np.log(np.diag(inner)).sum())
    return Proposal(order, signs, centre, factor, turned, log_floors, log_norm)


def _step(z: np.ndarray, log_floor: float, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A standard normal reweighted by the floor below −z: a draw of it, and ln of its mass."""
    if log_floor == -math.inf:
        if z.min() > -_DEEP:
            mass = special.ndtr(z)
            return -special.ndtri(uniform * mass), np.log(mass)
        log_mass = special.log_ndtr(z)
        return -special.ndtri_exp(np.log(uniform) + log_mass), log_mass
    # A floor is above `_NO_FLOOR`, so no mass here underflows.
    floor, tail = math.exp(log_floor), special.ndtr(-np.abs(z))
    above, below = np.where(z > 0, 1 - tail, tail), np.where(z > 0, tail, 1 - tail)
    mass = above + floor * below
    right = uniform * mass < above
    quantile = special.ndtri(np.where(right, uniform * mass, (1 - uniform) * mass / floor))
    return np.where(right, -quantile, quantile), np.log(mass)


def pick(log_weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    return resample(np.exp(log_weights - log_weights.max()), size, 1 - rng.random())


def summarise(log_weights: np.ndarray) -> tuple[float, float]:
    """ln of the weights' sum, and their effective number as a share of all."""
    top = log_weights.max()
    if top == -math.inf:
        return -math.inf, 1 / len(log_weights)
    weights = np.exp(log_weights - top)
    return top + math.log(weights.sum()), weights.sum() ** 2 / (weights @ weights * len(weights))


def draw(
    proposal: Proposal, num_particles: int, rng: np.random.Generator, tick: Tick, below: float
) -> Sample:
    """It resamples when the share of effective particles falls ``below`` that."""
    size, (slopes, precisions) = len(proposal.order), proposal.sites
    log_floors = np.where(proposal.log_floors < _NO_FLOOR, -math.inf, proposal.log_floors)
    # q's conditional N(a, c²) over the site is N((a − slope·c²)/keep, c²/keep), times a constant.
    widths = np.diag(proposal.factor)
    keeps = 1 - precisions * widths**2
    roots = np.sqrt(keeps)
    z_slopes = 1 / (widths * roots)
    z_starts = (proposal.centre * keeps - slopes * widths**2) * z_slopes
    bends, pulls = precisions / keeps, slopes / keeps
    gains, shifts = widths * bends, widths * pulls
    constants = ((slopes * widths) ** 2 / keeps - np.log(keeps)) / 2

    noise = np.empty((size, num_particles))
    log_weights = np.full(num_particles, proposal.log_norm - math.log(num_particles))
    path, variance = [], 0.0
    for block in spans(size, _BLOCK):
        ahead = proposal.factor[block, : block.start] @ noise[: block.start]
        for part in spans(block.stop - block.start, _STRIDE):
            start, stop = block.start + part.start, block.start + part.stop
            log_mass, share = summarise(log_weights)
            if share < below:
                parents = pick(log_weights, num_particles, rng)
                noise[:start], ahead = noise[:start].take(parents, 1), ahead.take(parents, 1)
                log_weights = np.full(num_particles, log_mass - math.log(num_particles))
                variance += (1 / share - 1) / num_particles
            recent = slice(block.start, start)
            means = ahead[part] + proposal.factor[start:stop, recent] @ noise[recent]
            corner = np.ascontiguousarray(proposal.factor[start:stop, start:stop])
            uniforms = np.maximum(rng.random(means.shape), 2.0**-54)
            for j, i in enumerate(range(start, stop)):
                a, drawn = means[j], noise[start:i]
                a += corner[j, :j] @ drawn
                normal, log_step = _step(z_starts[i] + z_slopes[i] * a, log_floors[i], uniforms[j])
                noise[i] = normal / roots[i] + (gains[i] * a - shifts[i])
                log_weights += log_step
            here = slice(start, stop)
            log_weights += bends[here] @ means**2 / 2 - pulls[here] @ means + constants[here].sum()
            path.append(summarise(log_weights)[0])
        tick()
    if not np.isfinite(log_weights).all():
        raise FloatingPointError("The sampler made a non-finite weight: a fault in pacjax.")
    variance += (1 / summarise(log_weights)[1] - 1) / num_particles
    return Sample(noise, log_weights, np.array(path), variance)


def num_ticks(proposal: Proposal) -> int:
    return math.ceil(len(proposal.order) / _BLOCK)
