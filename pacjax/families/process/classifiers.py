"""What a particle stands for: the process conditioned on its scores at the training rows."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import linalg, special
from scipy.linalg import lapack

from pacjax.data.arrays import RowName, Rows
from pacjax.data.randomness import RESIDUALS, generator
from pacjax.devices import spans
from pacjax.families.base import ALL, Evaluation
from pacjax.families.losses import Loss
from pacjax.families.process import probes
from pacjax.families.process.matrices import Factor
from pacjax.families.process.moments import Points, Process
from pacjax.families.process.residuals import JOINT_ROWS, draw_residuals
from pacjax.families.process.shares import top_shares
from pacjax.priors.process import GaussianProcess
from pacjax.tracing.watch import Watch

_CHUNK_ROWS, _NUM_STRATA = 1024, 16
# Rows whose covariances are saved, and whose scores are checked on loading.
_NUM_FIRST, _NUM_LEADING = 8, 256

_Marginals = tuple[slice, np.ndarray, np.ndarray]


def positive_share(mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Pr[N(mean, sd²) > 0], where sd may be zero."""
    return np.where(sd > 0, special.ndtr(mean / np.where(sd > 0, sd, 1)), mean > 0)


def _signs(rows: Rows) -> np.ndarray:
    return np.where(rows.index < 0, 0, 2 * rows.index - 1)


def mean_losses(
    mean: np.ndarray, sd: np.ndarray, rows: Rows, loss: Loss | None, rng: np.random.Generator
) -> np.ndarray:
    """(particles, rows): the mean loss of a score N(mean, sd²), or an unbiased estimate of it.

    Fixed nodes could fall short of a step. Random ones, independent from row to row, leave a
    test-set bound valid. Each side of zero has its own, which is exact for a loss of the sign.
    """
    if loss is None:
        wrong = positive_share(-_signs(rows) * mean, sd) + (sd == 0) * (mean == 0)
        return np.where(rows.index < 0, 1.0, wrong)
    losses = functools.partial(loss.on_host, rows=rows, dtype=loss.dtype_for(rows))
    if not sd.any():
        return losses(mean)
    total = np.zeros(mean.shape)
    for side in (1, -1):
        share = np.where(sd > 0, positive_share(side * mean, sd), 0.5)
        offset = rng.random(mean.shape)
        for stratum in range(_NUM_STRATA):
            mass = np.clip(share * (stratum + offset) / _NUM_STRATA, 1e-300, 1 - 1e-16)
            total += share / _NUM_STRATA * losses(mean - side * sd * special.ndtri(mass))
    return np.minimum(total, 1)


def _losses_among_many(
    mean: np.ndarray, sd: np.ndarray, rows: Rows, loss: Loss | None, rng: np.random.Generator
) -> np.ndarray:
    """As `mean_losses`, with a last axis of classes."""
    if loss is None:
        return 1 - top_shares(mean, sd)[:, np.arange(len(sd)), rows.index]
    drawn = mean + sd[:, None] * rng.standard_normal((_NUM_STRATA, *mean.shape[1:]))
    return loss.on_host(drawn, rows, loss.dtype_for(rows)).mean(axis=0, keepdims=True)


def prior_loss(prior: GaussianProcess, rows: Rows, loss: Loss | None, seed: int = 0) -> float:
    """The mean loss on ``rows`` of a draw from the prior itself."""
    process, total, rng = Process(prior, rows.x), 0.0, generator(seed, RESIDUALS)
    for part in spans(len(rows.x), _CHUNK_ROWS):
        points = process.at(rows.x[part])
        sd = np.sqrt(np.maximum(process.variances(points), 0))
        losses = mean_losses if points.mean.ndim == 1 else _losses_among_many
        total += losses(points.mean[None], sd, rows.take(part), loss, rng).sum()
    return total / len(rows.x)


@dataclasses.dataclass(eq=False)
class ProcessClassifiers:
    """Particles that are whitened scores at the distinct training rows ``x``."""

    process: Process
    x: np.ndarray
    places: np.ndarray
    pivots: np.ndarray
    loss: Loss | None = None
    _known: tuple[Points, Factor] | None = None
    doubt: Any = 0.0
    """For each certified row; see `Latent.doubt`."""
    _seed: int = 0

    def __post_init__(self) -> None:
        self._held_out: tuple[np.ndarray, np.ndarray, list[_Marginals]] | None = None
        self._watch = None if self.process.frozen else Watch("kernel", self._read_probes)

    def _read_probes(self) -> list[np.ndarray]:
        first = self.process.gram(self.process.at(self.x[:_NUM_FIRST]))
        return [first, probes.read(self.process, self.x)]

    def probes(self) -> list[np.ndarray]:
        """Covariances of the certified prior: among the first rows, and those of `probes.read`."""
        return self._read_probes() if self._watch is None else self._watch.stored

    def check_unchanged(self) -> None:
        if self._watch is not None:
            self._watch()

    def check_domain(self, x: np.ndarray, name: RowName) -> None:
        self.check_unchanged()
        self.process.check_domain(x, name)

    def _factor(self, points: Points, pivots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """On another machine the very last pivots, at the level of rounding, may vanish."""
        lower, failed = lapack.dpotrf(self.process.gram(points), lower=1, overwrite_a=1)
        kept = slice(failed - 1)
        return self._factor(points.take(kept), pivots[kept]) if failed else (pivots, lower)

    def _training(self) -> tuple[Points, Factor]:
        """After loading, these are computed again when first needed."""
        if self._known is None:
            points = self.process.at(self.x)
            pivots, lower = self._factor(points.take(self.pivots), self.pivots)
            dependents = np.setdiff1d(np.arange(len(self.x)), pivots)
            cross = self.process.cross(points.take(pivots), points.take(dependents))
            rest = linalg.solve_triangular(lower, cross, lower=True).T
            self._known = points, Factor(pivots, lower, dependents, rest)
        return self._known

    def _trained_scores(self, particles: np.ndarray) -> np.ndarray:
        points, factor = self._training()
        noise = np.asarray(particles, np.float64)[:, : len(factor.pivots)].T
        return (points.mean[:, None] + factor.times(noise))[self.places].T

    def loadings(self, rows: np.ndarray) -> np.ndarray:
        """(rows, noise): how a particle moves the scores at these distinct rows."""
        factor, chosen = self._training()[1], np.zeros((len(self.x), len(rows)))
        chosen[rows, np.arange(len(rows))] = 1
        return factor.transpose_times(chosen).T

    def leading_scores(self, particles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some certified rows whose scores need only a small factor, and those scores."""
        points = self.process.at(self.x[rows := self.pivots[:_NUM_LEADING]])
        rows, lower = self._factor(points, rows)
        scores = points.mean[: len(rows)] + particles[:, : len(rows)] @ lower.T
        return np.unique(self.places, return_index=True)[1][rows], scores

    def _marginals(self, particles: np.ndarray, x: np.ndarray) -> Iterator[_Marginals]:
        """For each chunk of rows: the scores' means (particles, rows) and standard deviations."""
        self.check_unchanged()
        points, factor = self._training()
        basis = points.take(factor.pivots)
        noise = np.asarray(particles, np.float64)[:, : len(factor.pivots)]
        for part in spans(len(x), _CHUNK_ROWS):
            new = self.process.at(x[part])
            loadings = factor.whiten(self.process.cross(basis, new))
            left = self.process.variances(new) - np.einsum("ij,ij->j", loadings, loadings)
            yield part, new.mean + noise @ loadings, np.sqrt(np.maximum(left, 0))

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
        if self.loss is not None and self.loss.watch is not None:
            self.loss.watch()
        signs = np.where(rows.index < 0, self.loss is not None, _signs(rows))
        rng = generator(self._seed, RESIDUALS)
        if trained:
            scores = self._trained_scores(particles)[:, among]
            doubt = self.doubt[among] if np.ndim(self.doubt) else self.doubt
            worst = seen = mean_losses(scores, np.zeros(()), rows, self.loss, rng)
            for side in (1, -1) if np.any(doubt) else ():
                shifted = scores + side * doubt
                worst = np.maximum(worst, mean_losses(shifted, np.zeros(()), rows, self.loss, rng))
            in_doubt = float((worst - seen).mean())
            by_class = worst @ (rows.index[:, None] == np.arange(2)) if self.loss is None else None
            return Evaluation(
                worst.sum(axis=1), scores @ signs / len(rows.x), 0, in_doubt, by_class
            )
        # Kept for the vote on the same rows, since each costs a pass over the whole factor.
        chunks = list(self._marginals(particles, rows.x))
        self._held_out = (particles, rows.x, chunks)
        totals, margin_sums = np.zeros((2, len(particles)))
        class_totals = np.zeros((len(particles), 2))
        row_losses = np.zeros(len(rows.x))
        for part, mean, sd in chunks:
            losses = mean_losses(mean, sd, rows.take(part), self.loss, rng)
            totals += losses.sum(axis=1)
            margin_sums += mean @ signs[part]
            class_totals += losses @ (rows.index[part, None] == np.arange(2))
            if shares is not None:
                row_losses[part] = shares @ losses
        return Evaluation(
            totals=totals,
            mean_margins=margin_sums / len(rows.x),
            num_non_finite=0,
            class_totals=class_totals if self.loss is None else None,
            row_losses=None if shares is None else row_losses,
        )

    def with_loss(self, loss: Loss) -> "ProcessClassifiers":
        self._training()  # so that the copy shares the factor
        other = copy.copy(self)
        other.loss = loss
        return other

    def vote(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        votes, kept, self._held_out = np.empty((len(x), 2)), self._held_out, None
        same = kept is not None and kept[0] is particles and kept[1] is x
        for part, mean, sd in kept[2] if kept and same else self._marginals(particles, x):
            votes[part] = np.stack([shares @ positive_share(s * mean, sd) for s in (-1, 1)], axis=1)
        return votes / shares.sum()

    def mean_scores(self, particles: np.ndarray, shares: np.ndarray, x: np.ndarray) -> np.ndarray:
        centre = (shares / shares.sum()) @ np.asarray(particles, np.float64)
        return self.scores(centre[None], x)[0]

    def scores(self, particles: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.hstack([mean for _, mean, _ in self._marginals(particles, x)])

    def drawn_scores(
        self, particles: np.ndarray, x: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        self.check_unchanged()
        points, factor = self._training()
        basis = points.take(factor.pivots)
        noise = np.asarray(particles, np.float64)[:, : len(factor.pivots)]
        scores = np.empty((len(particles), len(x)))
        for part in spans(len(x), JOINT_ROWS):
            new = self.process.at(x[part])
            loadings = factor.whiten(self.process.cross(basis, new))
            scores[:, part] = new.mean + noise @ loadings
            scores[:, part] += draw_residuals(self.process.gram(new), loadings.T, len(noise), rng)
        return scores

    def moments(self, particle: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _, means, sds = zip(*self._marginals(particle[None], x), strict=True)
        return np.hstack(means)[0], np.hstack(sds)

    def sites(self, particles: np.ndarray) -> dict[str, np.ndarray]:
        return {"f": self._trained_scores(particles)}
