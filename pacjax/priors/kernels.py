"""What the engine needs of a kernel, and the ready kernels for rows of numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpyro.distributions import constraints

from pacjax.data.sparse import SparseRows
from pacjax.tracing.program import Program

Params = dict[str, Any]

# Up to this many columns, exact differences cost little more than a matrix product.
_MAX_DIRECT_COLUMNS = 8

# A square root of a rounded squared distance is good to only eight digits.
_SLACK_OF_SPREAD = 1e-6
# Much less, or a large constant in a kernel would hide a term that reads the other rows.
_SLACK_OF_SIZE = 1e-9


class Pairs(NamedTuple):
    """A kernel as a function from two batches of features to their covariances, in float64."""

    on_device: Partial | None
    """Pass it to ``jit`` as an argument: kernels of one form then share compiled code."""
    on_host: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """In its place, if JAX cannot trace the kernel."""
    is_frozen: bool = True
    """If not, it runs the user's Python, which may change."""


class Kernel:
    """A fixed map from each row to its features, then a covariance between features."""

    trusted: ClassVar[bool] = True
    """Symmetric by construction, so that half of a Gram matrix is enough."""
    explicit: ClassVar[bool] = False
    """Whether a covariance is the dot product of the features."""
    selective: ClassVar[bool] = False
    """Whether it stands for a mixture over all that `keeping` can give."""
    needs_reference: ClassVar[bool] = False
    """Whether `referred_to` must be called before any use."""

    def features(self, x: np.ndarray) -> np.ndarray:
        if isinstance(x, SparseRows):
            return x
        return np.asarray(x, np.float64).reshape(len(x), -1)

    def covariance(self, params: Params, features: np.ndarray) -> Partial:
        """A JAX function of two batches like ``features``. ``params`` may be traced."""
        raise NotImplementedError

    def of_products(self, params: Params, num_columns: int) -> Partial | None:
        """`covariance` as a function of the dot products, and of each side's squared lengths.

        Only a kernel that has this form can read sparse rows.
        """
        return None

    def values_per_pair(self, features: np.ndarray) -> int:
        """What `covariance` holds at once for each pair of rows."""
        return 1

    def pairs(self, params: Params, features: np.ndarray) -> Pairs:
        """`covariance` with its hyperparameters fixed."""
        fixed = {name: np.array(value, np.float64) for name, value in params.items()}
        return Pairs(self.covariance(fixed, features))

    def plainly(self, params: Params, features: np.ndarray) -> np.ndarray | None:
        """Of a user's kernel: these rows' covariances by one direct call, to check the rest by."""
        return None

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


def dot_products(weights: Array, a: Array, b: Array) -> Array:
    return (a * weights) @ b.T


def bell(variance: Array, scale: Array, a: Array, b: Array) -> Array:
    """variance·exp(−|a − b|²/(2·scale²)) for every pair of rows, which must be near the origin."""
    if a.shape[1] <= _MAX_DIRECT_COLUMNS:
        squares = sum((a[:, None, j] - b[None, :, j]) ** 2 for j in range(a.shape[1]))
    else:
        squares = jnp.square(a).sum(axis=1)[:, None] + jnp.square(b).sum(axis=1) - 2 * (a @ b.T)
    return _bell_of_squares(variance, scale, jnp.asarray(squares))


def _bell_of_squares(variance: Array, scale: Array, squares: Array) -> Array:
    # e^−100 is zero beside the diagonal, and keeps LAPACK from slow subnormal numbers.
    return variance * jnp.exp(-0.5 * jnp.clip(squares / scale**2, 0, 200))


def _bell_of_products(
    variance: Array, scale: Array, products: Array, left: Array, right: Array
) -> Array:
    return _bell_of_squares(variance, scale, left[:, None] + right - 2 * products)


def _bell_anywhere(variance: Array, scales: Array, a: Array, b: Array) -> Array:
    """With one scale or one for each column."""
    if a.shape[1] > _MAX_DIRECT_COLUMNS:
        # Distances are the same from any origin, and a large offset no longer cancels.
        a, b = (rows - b[0] for rows in (a, b))
    return bell(variance, jnp.ones(()), a / scales, b / scales)


@dataclasses.dataclass(frozen=True)
class Rbf(Kernel):
    def covariance(self, params: Params, features: np.ndarray) -> Partial:
        scale = params["lengthscale"]
        if np.shape(scale) not in ((), features.shape[1:]):
            raise ValueError(
                f"lengthscale has {len(scale)} values but the rows have {features.shape[1]} "
                "columns. Pass one number, or one for each column."
            )
        return Partial(_bell_anywhere, params["variance"], scale)

    def of_products(self, params: Params, num_columns: int) -> Partial | None:
        scale = params["lengthscale"]
        return None if np.ndim(scale) else Partial(_bell_of_products, params["variance"], scale)


def _shifted_products(shift: Array, products: Array, left: Array, right: Array) -> Array:
    return products + shift


@dataclasses.dataclass(frozen=True)
class Dot(Kernel):
    """The covariance of `priors.linear`, in which form that prior reads sparse rows."""

    intercept: bool

    def of_products(self, params: Params, num_columns: int) -> Partial:
        return Partial(_shifted_products, np.float64(self.intercept))


def covariances_agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two calls gave the same covariances, but for rounding."""
    finite = first[np.isfinite(first)]
    size = np.abs(finite).max(initial=0)
    spread = min(np.ptp(finite), size) if finite.size else 0.0
    slack = _SLACK_OF_SPREAD * spread + _SLACK_OF_SIZE * size
    return np.allclose(second, first, rtol=0, atol=slack, equal_nan=True)
