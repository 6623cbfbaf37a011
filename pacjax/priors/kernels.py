"""What the engine needs of a kernel, and the ready kernels for rows of numbers."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpyro.distributions import constraints

from pacjax.tracing.program import Program

Params = dict[str, Any]


class OnHost(NamedTuple):
    tile: Callable[[np.ndarray, np.ndarray], np.ndarray]
    frozen: bool = True
    """If not, it runs the user's Python, which may change."""


# Up to this many columns, exact differences cost little more than a matrix product.
_MAX_DIRECT_COLUMNS = 8


class Kernel:
    """A fixed map from each row to its features, then a covariance between features."""

    tile_size: ClassVar[int] = 512
    """The most rows on either side of one call."""
    trusted: ClassVar[bool] = True
    """Symmetric by construction, so that half of a Gram matrix is enough."""
    explicit: ClassVar[bool] = False
    """Whether a covariance is the dot product of the features."""
    selective: ClassVar[bool] = False
    """Whether it stands for a mixture over all that `keeping` can give."""
    needs_reference: ClassVar[bool] = False
    """Whether `referred_to` must be called before any use."""

    def features(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x, np.float64).reshape(len(x), -1)

    def matrix(self, xp: Any, params: Params, a: Any, b: Any) -> Any:
        """Covariances. ``xp`` is NumPy, which compiles nothing, or jax.numpy for gradients."""
        raise NotImplementedError

    def on_host(self, params: Params, features: np.ndarray) -> OnHost:
        """`matrix` in float64, for rows like ``features``."""
        return OnHost(functools.partial(self.matrix, np, params))

    def plainly(self, params: Params, features: np.ndarray) -> np.ndarray:
        """These rows' covariances by one direct call, to check the rest against."""
        return self.matrix(np, params, features, features)

    def on_one_row(self, params: Params, features: np.ndarray) -> Program | None:
        """A user's kernel as the variance of a single row, frozen, if JAX can trace it."""
        return None

    def referred_to(self, x: np.ndarray) -> "Kernel":
        """With its scales taken from these rows, which are not certified."""
        return self

    def members(self) -> list[list["Kernel"]]:
        """An even mixture that the Gaussian engine takes in this kernel's place.

        Each list runs from the plainest member to the most flexible.
        """
        return [[self]]

    @property
    def is_mixture(self) -> bool:
        return self.selective or sum(map(len, self.members())) > 1

    def describe(self) -> str:
        """What sets this member of a mixture apart."""
        raise NotImplementedError

    def keeping(self, features: list[int]) -> "Kernel":
        """With its first feature, a constant, and only these others."""
        raise NotImplementedError

    def own_noise(self, x: np.ndarray) -> float:
        """A variance that the kernel itself gives each score, apart from all others."""
        return 0.0

    def learnable(self, params: Params, features: np.ndarray) -> dict[str, tuple[Any, Any]]:
        """The value and the constraint of each hyperparameter that may be learned."""
        return {n: (value, constraints.positive) for n, value in params.items() if np.all(value)}

    def check_independent(self, x: np.ndarray) -> None:
        """Refuse rows that the kernel was built from."""


def bell(xp: Any, a: Any, b: Any, scale: Any = 1.0) -> Any:
    """exp(−|a − b|²/(2·scale²)) for every pair of rows."""
    if a.shape[1] <= _MAX_DIRECT_COLUMNS:
        squares = sum((a[:, None, j] - b[None, :, j]) ** 2 for j in range(a.shape[1]))
    else:
        a, b = a - b[0], b - b[0]  # distances are the same, and a large offset no longer cancels
        left, right = (xp.einsum("ij,ij->i", side, side) for side in (a, b))
        squares = left[:, None] + right - 2 * (a @ b.T)
    # e^−100 is zero beside the diagonal, and keeps LAPACK from slow subnormal numbers.
    return xp.exp(-0.5 * xp.clip(squares / scale**2, 0, 200))


@dataclasses.dataclass(frozen=True)
class Rbf(Kernel):
    def matrix(self, xp: Any, params: Params, a: Any, b: Any) -> Any:
        scale = params["lengthscale"]
        if np.shape(scale) not in ((), a.shape[1:]):
            raise ValueError(
                f"lengthscale has {len(scale)} values but the rows have {a.shape[1]} columns. "
                "Pass one number, or one for each column."
            )
        return params["variance"] * bell(xp, a / scale, b / scale)


@dataclasses.dataclass(frozen=True)
class Nngp(Kernel):
    depth: int

    def matrix(self, xp: Any, params: Params, a: Any, b: Any) -> Any:
        weight, bias = params["weight_var"], params["bias_var"]
        cross = bias + weight / a.shape[1] * (a @ b.T)
        left, right = (bias + weight * (rows * rows).mean(axis=1) for rows in (a, b))
        # The slope of the whole is finite at ±1, but those of its two terms are not.
        edge = 1.0 if xp is np else 1 - 1e-12
        for _ in range(self.depth):
            # A blank row without bias has no variance; 0/1 keeps its covariances zero.
            roots = [xp.sqrt(xp.where(side > 0, side, 1)) for side in (left, right)]
            sizes = roots[0][:, None] * roots[1]
            cosine = xp.clip(cross / sizes, -edge, edge)
            arc = xp.sqrt((1 - cosine) * (1 + cosine)) + xp.arccos(-cosine) * cosine
            live = (roots[0] * (left > 0))[:, None] * (roots[1] * (right > 0))
            cross = bias + weight / (2 * math.pi) * live * arc
            left, right = bias + weight / 2 * left, bias + weight / 2 * right
        return cross


def covariances_agree(first: np.ndarray, second: np.ndarray) -> bool:
    finite = np.isfinite(first)
    size = np.abs(first[finite]).max() if finite.any() else 0.0
    # A square root of a rounded squared distance is good to only eight digits.
    return np.allclose(second, first, rtol=0, atol=1e-6 * size, equal_nan=True)
