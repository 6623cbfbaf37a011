"""The covariances of ReLU networks in the limit of infinite width."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.polynomial import Chebyshev, Polynomial

from pacjax.priors._images import as_images
from pacjax.priors.kernels import Kernel, Params

# The terms of the series below that reach float64's rounding, before and after it is economised.
_NUM_TERMS = 50
_NUM_KEPT_TERMS = 19


@functools.cache
def _arc_coefficients() -> np.ndarray:
    """Of the integral of arccos from 1 − t to 1, over t^(3/2), in powers of 2t − 1."""
    series = [
        math.sqrt(2) * math.comb(2 * n, n) / (8**n * (2 * n + 1) * (n + 1.5))
        for n in range(_NUM_TERMS)
    ]
    short = Polynomial(series).convert(kind=Chebyshev, domain=[0, 1]).truncate(_NUM_KEPT_TERMS)
    return short.convert(kind=Polynomial, domain=[0, 1]).coef


def _polynomial(coefficients: list[Any], x: Array) -> Array:
    """By Estrin's scheme, whose steps need not wait for each other as Horner's do."""
    while len(coefficients) > 1:
        pairs = itertools.zip_longest(coefficients[::2], coefficients[1::2], fillvalue=0.0)
        coefficients = [low + high * x for low, high in pairs]
        x = x * x
    return coefficients[0]


def arc(cosine: Array) -> Array:
    """sin θ + (π − θ) cos θ for an angle θ in [0, π], exact to rounding.

    As a polynomial it has a finite gradient at ±1, and a CPU can vectorise it, unlike arccos.
    """
    is_acute = cosine >= 0
    t = jnp.maximum(1 - jnp.where(is_acute, cosine, -cosine), np.finfo(float).tiny)
    series = _polynomial(list(_arc_coefficients()), 2 * t - 1)
    return jnp.where(is_acute, math.pi * cosine, 0) + t * jnp.sqrt(t) * series


def _after_relu(cross: Array, left: Array, right: Array) -> Array:
    """E[relu(u) relu(v)] for normal u and v with the variances (..., rows) of either side."""
    # A blank row without bias has no variance, and its covariances must stay zero.
    roots = [jnp.sqrt(jnp.where(side > 0, side, 1)) for side in (left, right)]
    cosine = cross * (1 / roots[0])[..., None] * (1 / roots[1])[..., None, :]
    sizes = (roots[0] * (left > 0))[..., None] * (roots[1] * (right > 0))[..., None, :]
    return sizes * arc(cosine) / (2 * math.pi)


def _through_layers(
    depth: int, weight: Array, bias: Array, cross: Array, left: Array, right: Array
) -> Array:
    """From the first layer's covariances, and the variances of either side."""
    for _ in range(depth):
        cross = bias + weight * _after_relu(cross, left, right)
        left = bias + weight / 2 * left
        right = bias + weight / 2 * right
    return cross


@functools.cache
def _dense_covariance(depth: int) -> Callable[..., Array]:
    """One function for each depth, so that priors of that depth share their compiled code."""

    def covariance(weight: Array, bias: Array, a: Array, b: Array) -> Array:
        cross = bias + weight / a.shape[1] * (a @ b.T)
        left, right = (bias + weight * jnp.square(rows).mean(axis=1) for rows in (a, b))
        return _through_layers(depth, weight, bias, cross, left, right)

    return covariance


@functools.cache
def _dense_of_products(depth: int) -> Callable[..., Array]:
    def covariance(weight: Array, bias: Array, fan_in: Array, *products: Array) -> Array:
        first = (bias + weight / fan_in * part for part in products)
        return _through_layers(depth, weight, bias, *first)

    return covariance


@dataclasses.dataclass(frozen=True)
class Nngp(Kernel):
    depth: int

    def covariance(self, params: Params, features: np.ndarray) -> Partial:
        return Partial(_dense_covariance(self.depth), params["weight_var"], params["bias_var"])

    def of_products(self, params: Params, num_columns: int) -> Partial:
        variances = params["weight_var"], params["bias_var"]
        return Partial(_dense_of_products(self.depth), *variances, np.float64(num_columns))


def _window_starts(side: int, size: int, stride: int) -> np.ndarray:
    return np.arange(0, side - size + 1, stride)


def _windows(side: int, size: int, stride: int) -> np.ndarray:
    """(windows, places): the weights of a mean over each window along one side."""
    offsets = np.arange(side) - _window_starts(side, size, stride)[:, None]
    return ((offsets >= 0) & (offsets < size)) / size


def _window_means(maps: Array, size: int, stride: int) -> Array:
    """Over the first two axes, with no padding."""
    down, across = (_windows(side, size, stride) for side in maps.shape[:2])
    # As sums of slices, XLA would compute each of the maps' values again for every window.
    return jnp.einsum("bx,ax...->ab...", across, jnp.tensordot(down, maps, 1))


@functools.cache
def _convolutional_covariance(
    image_shape: tuple[int, ...], depth: int, size: int, stride: int
) -> Callable[..., Array]:
    """The last layer has a weight for each place, so only equal places of two images covary."""
    numbers = as_images(np.arange(math.prod(image_shape))[None], image_shape)[0]
    windows = np.lib.stride_tricks.sliding_window_view(numbers, (size, size), axis=(0, 1))
    windows = windows[::stride, ::stride]
    windows = windows.reshape(*windows.shape[:2], -1)

    def covariance(weight: Array, bias: Array, a: Array, b: Array) -> Array:
        patches = [rows.T[windows] for rows in (a, b)]
        products = jnp.einsum("yxpi,yxpj->yxij", *patches)
        cross = bias + weight / windows.shape[2] * products
        left, right = (bias + weight * jnp.square(side).mean(axis=2) for side in patches)
        for _ in range(depth - 1):
            cross = bias + weight * _window_means(_after_relu(cross, left, right), size, stride)
            left = bias + weight / 2 * _window_means(left, size, stride)
            right = bias + weight / 2 * _window_means(right, size, stride)
        # The dense layer's weights have half the variance, since no ReLU follows them.
        return bias + weight / 2 * _after_relu(cross, left, right).mean(axis=(0, 1))

    return covariance


@dataclasses.dataclass(frozen=True, eq=False)
class ConvLimit(Kernel):
    image_shape: tuple[int, ...]
    depth: int
    kernel_size: int
    stride: int

    def features(self, x: np.ndarray) -> np.ndarray:
        return super().features(as_images(x, self.image_shape))

    def learnable(self, params: Params, features: np.ndarray) -> dict[str, tuple[Any, Any]]:
        """None: they are the network's. A gradient would also hold every place of every pair."""
        return {}

    def values_per_pair(self, features: np.ndarray) -> int:
        starts = (_window_starts(n, self.kernel_size, self.stride) for n in self.image_shape[:2])
        return math.prod(map(len, starts))

    def covariance(self, params: Params, features: np.ndarray) -> Partial:
        shape = tuple(self.image_shape)
        function = _convolutional_covariance(shape, self.depth, self.kernel_size, self.stride)
        return Partial(function, params["weight_var"], params["bias_var"])
