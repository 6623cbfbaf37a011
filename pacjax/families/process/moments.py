"""A prior's means and covariances at given rows, in float64 on the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from pacjax import devices
from pacjax.data.arrays import RowName, as_traced, evenly_spaced, whole_rows
from pacjax.devices import spans
from pacjax.families.process.matrices import check_symmetric
from pacjax.priors.kernels import covariances_agree
from pacjax.priors.process import GaussianProcess
from pacjax.progress.bar import track
from pacjax.tracing.indices import first_outside, outside_error
from pacjax.tracing.program import if_it_runs

# Rows: that show the kernel its input; whose variances take one call; that one thread fills.
_NUM_EXAMPLES, _DIAGONAL_TILE, _STRIPE = 32, 128, 512
_LOOK_FOR = (
    "Look for an overflow, a division by zero, or the logarithm or square root of a negative "
    "number; rescale the rows if they are huge."
)


class Points(NamedTuple):
    """Rows as the process sees them."""

    features: np.ndarray
    mean: np.ndarray
    """With a column for each class, if the prior was learned on more than two."""
    explained: np.ndarray
    """(rows, anchors); its products are what a learned prior's anchors take off the covariance."""

    def take(self, rows: np.ndarray | slice) -> "Points":
        return Points(*(part[rows] for part in self))


class Process:
    """A prior, ready for rows like those of ``x``."""

    def __init__(self, prior: GaussianProcess, x: np.ndarray) -> None:
        self.prior, self._row_shape = prior, x.shape[1:]
        sample = x[evenly_spaced(len(x), min(len(x), _NUM_EXAMPLES))]
        self._example = prior.kernel.features(sample)
        self.tile, self.frozen = prior.kernel.on_host(prior.params, self._example)
        self.variance = prior.kernel.on_one_row(prior.params, self._example)
        """Of a user's kernel that JAX can trace."""
        is_whole = self._example.dtype.kind == "i"
        self._float_tile = if_it_runs(self._tile_for_floats) if is_whole else None
        if prior.anchors is not None:
            self._anchors = self.features(prior.anchors.x)
            self._roots = np.sqrt(prior.anchors.precisions)
            scaled = self.kernel(self._anchors, self._anchors)
            scaled *= self._roots
            scaled *= self._roots[:, None]
            scaled[np.diag_indices_from(scaled)] += 1 + prior.noise * prior.anchors.precisions
            self._anchor_factor = linalg.cholesky(scaled, lower=True, overwrite_a=True)

    def _tile_for_floats(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        """For new rows with fractions, unless the kernel tells floats from whole numbers."""
        whole, floats = self._example, self._example.astype(np.float64)
        tile, _ = self.prior.kernel.on_host(self.prior.params, floats)
        return tile if covariances_agree(tile(floats, floats), self.tile(whole, whole)) else None

    def _any_tile(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Whole rows keep their certified covariances, whichever rows they come with."""
        if self._float_tile is None or a.dtype.kind == b.dtype.kind == "i":
            return self.tile(a, b)
        values = self._float_tile(a.astype(np.float64), b.astype(np.float64))
        if (rows := whole_rows(a)).any() and (columns := whole_rows(b)).any():
            whole = (part.astype(self._example.dtype) for part in (a[rows], b[columns]))
            values[np.ix_(rows, columns)] = self.tile(*whole)
        return values

    def features(self, x: np.ndarray) -> np.ndarray:
        if x[0].size != np.prod(self._row_shape):
            raise ValueError(
                f"Each row has shape {x.shape[1:]}, but the training rows had {self._row_shape}."
            )
        features = self.prior.kernel.features(x.reshape(len(x), *self._row_shape))
        if self._float_tile and not whole_rows(features).all():
            return features
        return as_traced(features, self._example.dtype, "kernel", "x")

    def check_domain(self, x: np.ndarray, name: RowName) -> None:
        """Of a user's kernel: refuse a row at which it is not defined."""
        if self.prior.kernel.trusted:
            return
        features = self.features(x)
        if self.variance is not None:
            with devices.host_float64():
                row = first_outside(self.variance, (), features.astype(self._example.dtype))
            if row is not None:
                raise outside_error(name(row), "kernel")
        for span in spans(len(x), _DIAGONAL_TILE):
            with np.errstate(all="ignore"):
                is_finite = np.isfinite(np.diag(self._any_tile(features[span], features[span])))
            if not is_finite.all():
                row = span.start + int(is_finite.argmin())
                raise ValueError(f"The kernel gave non-finite values for {name(row)}. {_LOOK_FOR}")

    def _checked(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = self._any_tile(a, b)
        if not np.isfinite(values).all():
            raise ValueError(
                f"The kernel gave {np.sum(~np.isfinite(values))} non-finite values (NaN or inf) in "
                f"{values.size}. {_LOOK_FOR}"
            )
        return values

    def kernel(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        size, values = self.prior.kernel.tile_size, np.empty((len(a), len(b)), order="F")
        for rows in spans(len(a), size):
            for columns in spans(len(b), size):
                values[rows, columns] = self._checked(a[rows], b[columns])
        return values

    def at(self, x: np.ndarray) -> Points:
        return self.of_features(self.features(x))

    def of_features(self, features: np.ndarray) -> Points:
        if self.prior.anchors is None:
            return Points(features, np.zeros(len(features)), np.zeros((len(features), 0)))
        cross = self.kernel(self._anchors, features)
        mean = (self.prior.anchors.slopes.T @ cross).T
        cross *= self._roots[:, None]
        explained = linalg.solve_triangular(
            self._anchor_factor, cross, lower=True, overwrite_b=True, check_finite=False
        )
        return Points(features, mean, explained.T)

    def cross(self, a: Points, b: Points) -> np.ndarray:
        """Covariances between two sets of rows, whose noise is independent."""
        values = self.kernel(a.features, b.features)
        if a.explained.size:
            values -= a.explained @ b.explained.T
        return values

    def variances(self, points: Points) -> np.ndarray:
        parts = (points.take(span) for span in spans(len(points.mean), _DIAGONAL_TILE))
        return np.concatenate([np.diag(self.cross(p, p)) for p in parts]) + self.prior.noise

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """On all cores, unless the kernel is a user's, which may not be safe on two threads."""
        trusted = self.prior.kernel.trusted
        return devices.map_here(function, items) if trusted else list(map(function, items))

    def gram(self, points: Points, progress: bool = False) -> np.ndarray:
        """The rows' covariance matrix, noise included."""
        size, trusted = len(points.mean), self.prior.kernel.trusted
        values, parts = np.empty((size, size), order="F"), list(spans(size, _STRIPE))

        def fill(part: slice) -> None:
            rest = slice(part.start if trusted else 0, None)
            values[rest, part] = self.cross(points.take(rest), points.take(part))
            if trusted:
                values[part, part.stop :] = values[part.stop :, part].T
            tick()

        with track("kernel", len(parts), progress) as tick, devices.one_blas_thread():
            self.map(fill, parts)
        if not trusted:
            check_symmetric(values, "The kernel")
        values[np.diag_indices(size)] += self.prior.noise
        return values
