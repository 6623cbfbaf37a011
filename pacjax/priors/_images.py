"""A kernel for images that uses no data: rectified local filters, pooled, then compared."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pacjax import devices
from pacjax.bounds.checks import count
from pacjax.priors.kernels import Kernel, Params

# Filter responses that one chunk of images may hold: about the size of a core's cache.
_CHUNK_VALUES = 1 << 19


def filter_bank() -> np.ndarray:
    """(16, 5, 5): edges in 8 directions, and light and dark ridges in 4. Each sums to zero."""
    down, across = np.mgrid[-2:3, -2:3]
    window, angles = np.exp(-(down**2 + across**2) / 2), np.arange(8)[:, None, None] * math.pi / 4
    along = across * np.cos(angles) + down * np.sin(angles)
    ridges = along[:4] ** 2 - 1
    bank = np.concatenate([along, ridges, -ridges]) * window
    bank -= window * bank.sum(axis=(1, 2), keepdims=True) / window.sum()
    return bank / np.linalg.norm(bank, axis=(1, 2), keepdims=True)


def pooling(size: int, num_cells: int, overlap: float = 1.0) -> np.ndarray:
    """(cells, pixels): Gaussian windows, evenly spaced along one side."""
    num_cells = min(num_cells, size)
    stride = size / num_cells
    centres = (np.arange(num_cells) + 0.5) * stride - 0.5
    return np.exp(-2 * ((np.arange(size) - centres[:, None]) / (stride * overlap)) ** 2)


def checked_shape(image_shape: Sequence[int]) -> tuple[int, ...]:
    if np.ndim(image_shape) != 1 or len(image_shape) not in (2, 3):
        raise ValueError(
            f"image_shape must be (height, width) or (height, width, channels), but is "
            f"{image_shape!r}."
        )
    return tuple(count("each size in image_shape", size) for size in image_shape)


def as_images(x: Any, image_shape: Sequence[int]) -> Any:
    """A NumPy or JAX array as (rows, height, width, channels)."""
    shape = tuple(image_shape)
    squeezed = [tuple(n for n in s if n != 1) for s in (x.shape[1:], shape)]
    if squeezed[0] not in (squeezed[1], (math.prod(shape),)):
        raise ValueError(
            f"image_shape is {shape} but each row has shape {x.shape[1:]}. Pass images of "
            "that shape, channels last, or the same flattened."
        )
    return x.reshape(len(x), *shape[:2], -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Convolution(Kernel):
    image_shape: tuple[int, ...]
    filters: np.ndarray = dataclasses.field(repr=False)
    num_cells: int = 9
    """Along each side."""

    def features(self, x: np.ndarray) -> np.ndarray:
        images = np.asarray(as_images(x, self.image_shape), np.float64)
        size = max(1, _CHUNK_VALUES // (len(self.filters) * images[0].size))
        return np.concatenate([self._pooled(images[i : i + size]) for i in range(0, len(x), size)])

    def _pooled(self, images: np.ndarray) -> np.ndarray:
        devices.check_cancelled()
        num_images, height, width, _ = images.shape
        side = self.filters.shape[1]
        edges = (side // 2, (side - 1) // 2)
        padded = np.pad(images, ((0, 0), edges, edges, (0, 0)))
        patches = sliding_window_view(padded, (side, side), axis=(1, 2)).reshape(-1, side * side)
        maps = patches @ self.filters.reshape(len(self.filters), -1).T
        np.maximum(maps, 0, out=maps)
        down, across = (pooling(n, self.num_cells) for n in (height, width))
        maps = down @ maps.reshape(num_images, height, -1)
        maps = across @ maps.reshape(num_images * len(down), width, -1)
        # Flat regions answer with rounding error, which the square root would magnify.
        values = maps.reshape(num_images, -1)
        floors = 1e-12 * np.abs(images).max(axis=(1, 2, 3))[:, None]
        values = np.sqrt(np.maximum(values - floors, 0))
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        return values / np.where(lengths > 0, lengths, 1)

    def matrix(self, xp: Any, params: Params, a: Any, b: Any) -> Any:
        squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * (a @ b.T)
        return 1 / (1 + xp.maximum(squares, 0) / (2 * params["lengthscale"] ** 2))
