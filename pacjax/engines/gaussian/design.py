"""The rows as the fit sees them: rotated, cut into chunks, and dealt out over the devices.

Chunks are the same on any number of devices, and the host adds up their answers in a fixed order.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import linalg

from pacjax import devices
from pacjax.data.arrays import Rows, padded
from pacjax.engines.gaussian import chunks
from pacjax.engines.gaussian.chunks import Chunk, Moments, Spread, Sums
from pacjax.engines.gaussian.posterior import Curvature, Posterior
from pacjax.engines.gaussian.readings import Contrasts, as_leads, rivals
from pacjax.families.losses import Loss, check_loss_range
from pacjax.progress.bar import Tick

# A chunk's rows, and the values that it may hold; so that few sizes are ever compiled, the number
# of directions is a power of two from the first of these, and past the second a multiple of it.
_FEWEST_ROWS, _MOST_ROWS, _CHUNK_VALUES = 64, 4096, 1 << 21
_NARROWEST, _WIDTH_STEP = 32, 256
# The most directions, and values in all, that are kept of a prior that has more.
_MOST_DIRECTIONS, _MOST_VALUES = 4096, 1 << 29
# The rows that choose the directions, the values that they may hold, and the rows in one call.
_SAMPLE_ROWS, _SAMPLE_VALUES, _SAMPLED_AT_ONCE = 6144, 1 << 26, 1024
# Of a typical score's variance: the least that a reading has, which keeps quotients finite.
_LEAST_VARIANCE = 1e-14
DRAWS_AT_ONCE = 24


class Loadings(NamedTuple):
    values: np.ndarray
    """(rows, 1, size) if scores load alike on weights of their own; else (rows, scores, size)."""
    offsets: np.ndarray
    """(rows, scores)."""
    variances: np.ndarray | None = None
    """Each row's prior variance, if that is more than its loadings account for."""


class Linear(NamedTuple):
    """Scores that are linear in standard normal weights of shape (``num_columns``, ``size``)."""

    at: Callable[[np.ndarray], Loadings]
    """Takes numbers of certified rows."""
    size: int
    num_columns: int
    whitener: np.ndarray | None = None
    """If given, the loadings are the values times this."""
    map: Callable[..., list[Any]] = devices.map_here
    """Runs calls of ``at``, on as many threads as is safe."""


def _directions(linear: Linear, numbers: np.ndarray, per_row: int) -> tuple[np.ndarray, float]:
    """Orthonormal columns, most used first, in which a diagonal covariance is nearly enough.

    Also gives a typical score's deviation.
    """
    num_rows = len(numbers)
    size = min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // (per_row * linear.size), 1))

    def whitened(part: slice) -> np.ndarray:
        values = linear.at(numbers[part]).values.reshape(-1, linear.size).astype(np.float64)
        return values if linear.whitener is None else values @ linear.whitener

    sample = np.vstack(
        linear.map(whitened, list(devices.spans(min(size, num_rows), _SAMPLED_AT_ONCE)))
    )
    most = min(_MOST_DIRECTIONS, max(_MOST_VALUES // (per_row * num_rows), _WIDTH_STEP))
    most = most if linear.whitener is None else linear.size
    spanned = size >= num_rows and len(sample) < linear.size
    if linear.size > _MOST_DIRECTIONS or spanned:
        directions = linalg.svd(sample[:_MOST_DIRECTIONS].T, full_matrices=False)[0]
    else:
        directions = linalg.eigh(sample.T @ sample, driver="evd")[1][:, ::-1]
    return np.ascontiguousarray(directions[:, :most]), linalg.norm(sample) / math.sqrt(
        len(sample)
    ) or 1.0


def _power_of_two(size: float) -> int:
    return 1 << max(math.ceil(size) - 1, 0).bit_length()


class Design:
    """``numbers`` are the certified rows to use. Those that come first choose the directions.

    ``weights`` say what each certified row's loss counts.
    If it is ``final``, every process must make it, and all take the first one's directions.
    """

    def __init__(
        self,
        linear: Linear,
        rows: Rows,
        weights: np.ndarray,
        numbers: np.ndarray,
        loss: Loss | None,
        tick: Tick,
        final: bool = False,
    ) -> None:
        self.loss, self.num_rows, self.tick = loss, len(numbers), tick
        self.total_weight = max(round(weights[numbers].sum()), 1)
        began = time.perf_counter()
        self.dtype, per_row = devices.working_dtype(), linear.at(numbers[:1]).values.shape[1]
        found = _directions(linear, numbers, per_row)
        self.directions, scale = devices.agree(found) if final else found
        size, num_columns = self.directions.shape[1], linear.num_columns
        width = min(max(_power_of_two(size), _NARROWEST), -(-size // _WIDTH_STEP) * _WIDTH_STEP)
        self.shape = num_columns, width
        # The error ignores the scores' scale, so they are brought to one that float32 suits.
        self.scale, self._unit = (1.0, scale) if loss is None else (scale, 1.0)
        turn = self.directions if linear.whitener is None else linear.whitener @ self.directions
        turn = np.pad(turn / self._unit, ((0, 0), (0, width - size)))

        # Leads are differences of columns, the same ones for all rows of a class.
        groups = [(Contrasts(None, np.arange(num_columns)), numbers)]
        if loss is None and num_columns > 1:
            index, each = rows.index[numbers], range(num_columns)
            groups = [(Contrasts(k, rivals(k, num_columns)), numbers[index == k]) for k in each]
        length = min(len(numbers) / (4 * len(groups)), _CHUNK_VALUES / (width * per_row))
        length = min(max(_power_of_two(length), _FEWEST_ROWS), _MOST_ROWS)
        parts = [(r, group[s]) for r, group in groups for s in devices.spans(len(group), length)]
        self._readings, self._numbers = zip(*parts, strict=True)
        labels = None if loss is None else loss.labels(rows, self.dtype)
        own = devices.own_devices()

        def make(place: int) -> Chunk:
            taken = padded(self._numbers[place], length)
            chunk = self._chunk(place, linear.at(taken), rows.index[taken], turn)
            chunk = chunk._replace(real=chunk.real * weights[taken].astype(self.dtype))
            tick()
            chunk = chunk if labels is None else chunk._replace(y=labels[taken])
            return jax.device_put(chunk, own[place % len(own)])

        self.chunks = linear.map(make, range(len(parts)))
        self.seconds = time.perf_counter() - began
        """Only a time budget may read this."""

    def _chunk(self, place: int, found: Loadings, index: np.ndarray, turn: np.ndarray) -> Chunk:
        (values, offsets, variances), paired = found, self._readings[place].own is not None
        if self.loss is None:
            offsets, values = (
                as_leads(offsets, index),
                values if paired else as_leads(values, index),
            )
        if variances is None:
            variances = np.einsum("ijk,ijk->ij", values, values, dtype=np.float64)
        loadings = values.reshape(-1, len(turn)) @ turn
        explained = np.einsum("ij,ij->i", loadings, loadings).reshape(len(index), -1)
        left = np.maximum(variances.reshape(len(index), -1) / self._unit**2 - explained, 0)
        left = np.broadcast_to((1 + paired) * left + _LEAST_VARIANCE * self.scale**2, offsets.shape)
        real = np.arange(len(index)) < len(self._numbers[place])
        arrays = (a.astype(self.dtype) for a in (loadings, offsets / self._unit, left, real))
        chunk = Chunk._make([*arrays, None, None, None])
        if self.loss is None:
            return chunk
        own = index[:, None] == np.arange(max(offsets.shape[1], 2))
        flips = np.random.default_rng(place).choice([-1, 1], offsets.shape)
        return chunk._replace(own=own, flips=flips.astype(self.dtype))

    @property
    def num_readings(self) -> int:
        """In all rows."""
        return self.num_rows * self.chunks[0].offsets.shape[1]

    @property
    def numbers(self) -> np.ndarray:
        return np.concatenate(self._numbers)

    def _each(self, function: Callable[[int, Chunk, Any], Any], weights: np.ndarray) -> list[Any]:
        """``function(place, chunk, its readings' weights)`` for every chunk."""

        def call(place: int) -> Any:
            own = self._readings[place].of(weights).astype(self.dtype)
            return jax.block_until_ready(function(place, self.chunks[place], own))

        return devices.map_here(call, range(len(self.chunks)))

    def spreads(self, posterior: Posterior) -> list[Spread]:
        covariance = posterior.covariance()

        def spread(place: int, chunk: Chunk, _: Any) -> Spread:
            parts = self._readings[place].covariances(covariance)
            return Spread(chunks.spread_of(chunk, *(a.astype(self.dtype) for a in parts)), None)

        return self.centred(self._each(spread, posterior.mean), posterior.mean)

    def centred(self, spreads: list[Spread], mean: np.ndarray) -> list[Spread]:
        """With a user's loss read afresh around this mean."""

        def centre(place: int, chunk: Chunk, weights: Any) -> Spread:
            table = chunks.tabulate(chunk, weights, spreads[place].variances, self.loss)
            losses = np.asarray(table.losses)
            check_loss_range(float(losses.min()), float(losses.max()))
            return spreads[place]._replace(table=table)

        return spreads if self.loss is None else self._each(centre, mean)

    def slope(
        self, mean: np.ndarray, spreads: list[Spread], sharpness: float
    ) -> tuple[float, np.ndarray]:
        given, gradient = self.dtype.type(sharpness), np.zeros(self.shape)
        found = self._each(lambda k, chunk, w: chunks.slope(chunk, w, spreads[k], given), mean)
        for (_, part), readings in zip(found, self._readings, strict=True):
            readings.add_slope(gradient, np.asarray(part, np.float64))
        self.tick()
        return math.fsum(np.asarray(value) for value, _ in found), gradient

    def survey(
        self, posterior: Posterior, spreads: list[Spread], sharpness: float
    ) -> tuple[Sums, Curvature]:
        """The sums over all rows. ``pulls`` are in the order of `numbers`."""
        (num_columns, width), size = self.shape, posterior.num_top
        rest, mean = (self.dtype.type(sharpness), self.loss, size), posterior.mean
        found = self._each(lambda k, chunk, w: chunks.survey(chunk, w, spreads[k], *rest), mean)
        bends, pulls = Curvature.flat(num_columns, size, width), []
        found = jax.device_get(found)
        for one, readings, numbers in zip(found, self._readings, self._numbers, strict=True):
            readings.add_curvature(bends, one.top, one.tail)
            pulls.append(one.pulls[: len(numbers)])
        total, at_mean = (math.fsum(one[field] for one in found) for field in (0, 1))
        return Sums(total, at_mean, np.concatenate(pulls), None, None), bends

    def moments(self, posterior: Posterior) -> Moments:
        """On the host, in the order of the certified rows. It must hold all of those."""
        spreads = self.spreads(posterior)
        covariance = posterior.covariance()

        def of_chunk(place: int, chunk: Chunk, weights: Any) -> Moments:
            readings = self._readings[place]
            tail = readings.covariances(covariance)[1].astype(self.dtype)
            num_columns = self.dtype.type(1 if readings.own is None else 2)
            found = chunks.moments(chunk, weights, spreads[place], tail, num_columns)
            return Moments(*(np.asarray(part)[: len(self._numbers[place])] for part in found))

        order = np.argsort(self.numbers)
        each = self._each(of_chunk, posterior.mean)
        return Moments(*(np.concatenate(parts)[order] for parts in zip(*each, strict=True)))

    def posterior_under(self, top: np.ndarray, tail: np.ndarray, num_top: int) -> Posterior:
        """With zero mean, if each certified row's readings add that much to the precision.

        ``top`` is what they add in the leading directions, and ``tail`` in the others.
        """
        num_columns, width = self.shape
        zeros = np.zeros(self.shape)

        def of_chunk(place: int, chunk: Chunk, _: Any) -> Any:
            numbers = self._numbers[place]
            padding = (0, len(chunk.real) - len(numbers)), (0, 0)
            own = (np.pad(bends[numbers], padding).astype(self.dtype) for bends in (top, tail))
            return jax.device_get(chunks.curvature_of(chunk, *own, num_top))

        curvature = Curvature.flat(num_columns, num_top, width)
        for parts, readings in zip(self._each(of_chunk, zeros), self._readings, strict=True):
            readings.add_curvature(curvature, *parts)
        return Posterior.of(zeros, curvature)

    def totals(self, draws: np.ndarray) -> np.ndarray:
        """About the total loss of each draw of the weights."""
        totals = np.zeros(len(draws))
        for part in devices.spans(len(draws), DRAWS_AT_ONCE):
            weights = padded(draws[part], DRAWS_AT_ONCE).astype(self.dtype)
            for chunk, readings in zip(self.chunks, self._readings, strict=True):
                found = chunks.totals_of(chunk, readings.of(weights), self.loss)
                totals[part] += np.asarray(found)[: part.stop - part.start]
        return totals
