"""Particles that are a process's values at a few inducing points, for any number of classes.

Each stands for the process conditioned on those values. So at a row its score is still normal,
with the variance that the points leave unexplained. docs/guarantee.md has the proof.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from pacjax import bounds, devices
from pacjax.data.arrays import Arrays, RowName, Rows
from pacjax.data.randomness import RESIDUALS, generator
from pacjax.families.base import ALL, Evaluation
from pacjax.families.losses import Loss
from pacjax.families.process.matrices import check_symmetric, row_scales
from pacjax.families.process.moments import Process
from pacjax.families.process.residuals import JOINT_ROWS, draw_residuals
from pacjax.families.process.shares import top_shares
from pacjax.tracing.watch import Watch

# The values are seen through noise with this share of their variance. That is no jitter: the prior
# is untouched, and whatever the noise hides stays in each row's residual variance.
_NOISE = 1e-8
# A point is dropped if the others leave it less than this share of its variance; and a kernel is
# no covariance if they explain more than all of a row's by that share.
_REDUNDANT, _MAX_DEFECT = 1e-7, 1e-6
# A chunk's most rows, rows times scores, and particles; sampled scores at once.
_CHUNK_ROWS, _CHUNK_CELLS, _CHUNK_PARTICLES, _CHUNK_SCORES = 1024, 1 << 14, 96, 1 << 20
# Columns in one product.
_BLOCK = 256
# The scores that are drawn for each particle, to bound a user's training loss.
_NUM_SAMPLED = 1 << 19
# For float64's own rounding, a training error is raised by this much.
_UPWARD = 1e-9
# The most rows whose scores are among the sites.
_MOST_SITE_ROWS = 100_000
_NO_COVARIANCE = (
    "The kernel is not positive semidefinite, so it is no covariance. Check its formula, and "
    "compute it in float64."
)


def _gram(process: Process, features: np.ndarray) -> np.ndarray:
    """Without the prior's noise, which belongs to the rows."""
    points = process.of_features(features)
    gram = process.cross(points, points)
    check_symmetric(gram, "The kernel")
    return gram


def independent(process: Process, features: np.ndarray) -> np.ndarray:
    """The places of those points that add something to the others."""
    gram = _gram(process, features)
    scales = row_scales(gram)
    _, order, rank, _ = lapack.dpstrf(gram / np.outer(scales, scales), tol=_REDUNDANT)
    return np.sort(order[: max(rank, 1)] - 1)


class Marginals(NamedTuple):
    mean: np.ndarray
    """(rows, scores): the prior's."""
    loadings: np.ndarray
    """(rows, points): on the whitened values."""
    sd: np.ndarray


class Inducing:
    """Points among a kernel's features. They need not be any row's."""

    def __init__(self, process: Process, features: np.ndarray, num_scores: int) -> None:
        self.process, self.num_scores = process, num_scores
        self.points, gram = process.of_features(features), _gram(process, features)
        gram[np.diag_indices_from(gram)] += _NOISE * row_scales(gram) ** 2
        try:
            lower = linalg.cholesky(gram, lower=True, overwrite_a=True)
        except np.linalg.LinAlgError:
            raise ValueError(_NO_COVARIANCE) from None
        self.lower, self.whitener = lower, lapack.dtrtri(lower, lower=1)[0].T

    @property
    def size(self) -> int:
        return len(self.lower)

    def _by_score(self, mean: np.ndarray) -> np.ndarray:
        return np.broadcast_to(mean.reshape(len(mean), -1), (len(mean), self.num_scores))

    def moments(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under the prior: the rows' covariances with the points, their means, and variances."""
        rows = self.process.at(x)
        cross = self.process.cross(self.points, rows).T
        return cross, self._by_score(rows.mean), self.process.variances(rows)

    def marginals(self, x: np.ndarray) -> Marginals:
        cross, mean, variances = self.moments(x)
        blocks = devices.spans(self.size, _BLOCK)  # the whitener is triangular
        loadings = np.hstack([cross[:, : b.stop] @ self.whitener[: b.stop, b] for b in blocks])
        left = variances - np.einsum("ij,ij->i", loadings, loadings)
        if (left < -_MAX_DEFECT * np.maximum(variances, self.lower[0, 0] ** 2)).any():
            raise ValueError(_NO_COVARIANCE)
        return Marginals(mean, loadings, np.sqrt(np.maximum(left, 0)))

    def scores(self, particles: np.ndarray, at: Marginals) -> np.ndarray:
        """(particles, rows, scores): the conditional means."""
        products = particles.reshape(-1, self.size) @ at.loadings.T
        return at.mean + products.reshape(len(particles), self.num_scores, -1).swapaxes(1, 2)

    def values(self, particles: np.ndarray) -> np.ndarray:
        """(particles, points, scores)."""
        at = Marginals(self._by_score(self.points.mean), self.lower, np.zeros(self.size))
        return self.scores(particles, at)


def as_given(scores: np.ndarray) -> np.ndarray:
    """A single score has no axis of its own."""
    return scores[..., 0] if scores.shape[-1] == 1 else scores


def _shares(scores: np.ndarray, sd: np.ndarray) -> np.ndarray:
    one = scores.shape[-1] == 1
    return top_shares(scores * [0, 1], sd / math.sqrt(2)) if one else top_shares(scores, sd)


def _margin_sums(scores: np.ndarray, index: np.ndarray, of_loss: bool) -> np.ndarray:
    if scores.shape[2] == 1:
        return scores[..., 0] @ np.where(index < 0, of_loss, 2 * index - 1)
    own = index[:, None] == np.arange(scores.shape[2])
    return ((scores * own).sum(axis=2) - np.where(own, -np.inf, scores).max(axis=2)) @ (index >= 0)


def _sampled_losses(
    losses: Callable[[np.ndarray], np.ndarray],
    scores: np.ndarray,
    sd: np.ndarray,
    repeats: int,
    rngs: list[np.random.Generator],
) -> np.ndarray:
    """(particles, rows): means over independent residuals, from each particle's own stream."""
    means = np.empty(scores.shape[:2])
    shape = repeats, *scores.shape[1:]
    for group in devices.spans(len(scores), max(_CHUNK_SCORES // math.prod(shape), 1)):
        noise = np.stack([rng.standard_normal(shape) for rng in rngs[group]])
        drawn = (scores[group, None] + sd[:, None] * noise).reshape(-1, *shape[1:])
        means[group] = losses(as_given(drawn)).reshape(len(noise), repeats, -1).mean(axis=1)
    return means


@dataclasses.dataclass(eq=False)
class InducedClassifiers:
    inducing: Inducing
    x: np.ndarray
    """The certified rows; after loading, made-up ones."""
    watch: Watch | None
    loss: Loss | None = None
    seed: int = 0
    delta: float = 0.0
    """The chance that a sampled training loss is too low for any particle."""

    def check_unchanged(self) -> None:
        for watch in (self.watch, None if self.loss is None else self.loss.watch):
            if watch is not None:
                watch()

    def check_domain(self, x: np.ndarray, name: RowName) -> None:
        self.check_unchanged()
        self.inducing.process.check_domain(x, name)

    def _each(self, particles: np.ndarray, x: np.ndarray, use: Callable[..., Any]) -> list[Any]:
        """For each chunk of rows, a list of ``use(rows, group, scores, sd)`` over the particles."""
        self.check_unchanged()
        inducing = self.inducing
        size = max(min(_CHUNK_ROWS, _CHUNK_CELLS // inducing.num_scores), 1)

        def chunk(part: slice) -> list[Any]:
            at = inducing.marginals(x[part])
            groups = devices.spans(len(particles), _CHUNK_PARTICLES)
            return [use(part, g, inducing.scores(particles[g], at), at.sd) for g in groups]

        with devices.one_blas_thread():
            return inducing.process.map(chunk, list(devices.spans(len(x), size)))

    def evaluate(
        self,
        particles: np.ndarray,
        rows: Rows,
        *,
        trained: bool = False,
        among: Any = ALL,
        shares: np.ndarray | None = None,
    ) -> Evaluation:
        rows = rows.take(among)
        m, loss = len(rows.x), self.loss
        dtype = loss and loss.dtype_for(rows)
        repeats = math.ceil(_NUM_SAMPLED / (m * self.inducing.num_scores)) if trained else 1
        row_losses = np.zeros(m)

        def sums(part: slice, group: slice, scores: np.ndarray, sd: np.ndarray) -> np.ndarray:
            index, by_class = rows.index[part], np.zeros((0, len(scores)))
            if loss is None:
                each = 1 - _shares(scores, sd)[:, np.arange(len(index)), index] * (index >= 0)
                own = np.arange(max(scores.shape[2], 2))[:, None] == index
                by_class = own @ (each.T + _UPWARD * trained)
            else:
                stream = RESIDUALS, int(trained), part.start
                rngs = [generator(self.seed, *stream, k) for k in range(group.start, group.stop)]
                losses = functools.partial(loss.on_host, rows=rows.take(part), dtype=dtype)
                each = _sampled_losses(losses, scores, sd, repeats, rngs)
            if shares is not None:  # one thread has all groups of a part
                row_losses[part] += shares[group] @ each
            margin_sums = _margin_sums(scores, index, loss is not None)
            return np.vstack([each.sum(axis=1), margin_sums, by_class])

        summed = sum(map(np.hstack, self._each(particles, rows.x, sums)), np.zeros(()))
        totals, margin_sums = summed[:2]
        if trained and loss is None:
            totals = totals + _UPWARD * m
        elif trained:
            # Particle k has the share 1/k(k+1) of δ, so that any number of them can be added.
            numbers = np.arange(1.0, len(totals) + 1)
            pairs = zip(np.minimum(totals / m, 1), numbers * (numbers + 1), strict=True)
            totals = m * np.array(
                [bounds.test_set(q, m * repeats, self.delta / n) for q, n in pairs]
            )
        return Evaluation(
            totals=totals,
            mean_margins=margin_sums / m,
            num_non_finite=0,
            class_totals=summed[2:].T if loss is None else None,
            row_losses=None if shares is None else row_losses,
        )

    def with_loss(self, loss: Loss) -> "InducedClassifiers":
        return dataclasses.replace(self, loss=loss)

    def vote(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        def votes(_: slice, group: slice, scores: np.ndarray, sd: np.ndarray) -> np.ndarray:
            return np.tensordot(shares[group] / shares.sum(), _shares(scores, sd), 1)

        return np.concatenate([sum(parts) for parts in self._each(particles, x, votes)])

    def mean_scores(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.scores((shares / shares.sum() @ particles)[None], x)[0]

    def marginals(self, particles: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores' means (particles, rows, scores), and each row's deviation."""
        found = self._each(particles, x, lambda _, __, scores, sd: (scores, sd))
        means = [np.concatenate([scores for scores, _ in parts]) for parts in found]
        return np.hstack(means), np.concatenate([parts[0][1] for parts in found])

    def scores(self, particles: np.ndarray, x: np.ndarray) -> np.ndarray:
        return as_given(self.marginals(particles, x)[0])

    def drawn_scores(
        self, particles: np.ndarray, x: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        self.check_unchanged()
        inducing = self.inducing
        scores = np.empty((len(particles), len(x), inducing.num_scores))
        for part in devices.spans(len(x), JOINT_ROWS):
            at = inducing.marginals(x[part])
            gram = inducing.process.gram(inducing.process.at(x[part]))
            residuals = draw_residuals(gram, at.loadings, scores[:, 0].size, rng)
            residuals = residuals.reshape(len(particles), inducing.num_scores, -1)
            scores[:, part] = inducing.scores(particles, at) + residuals.swapaxes(1, 2)
        return as_given(scores)

    def moments(self, particle: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, sd = self.marginals(particle[None], x)
        return as_given(means[0]), sd

    def sites(self, particles: np.ndarray) -> Arrays:
        sites = {"u": as_given(self.inducing.values(particles))}
        if self.inducing.num_scores == 1 and len(self.x) <= _MOST_SITE_ROWS:
            sites["f"] = self.scores(particles, self.x)
        return sites
