"""The gamma distribution's inverse CDF, in logs, as a function of a standard normal."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

# Above this shape the Wilson–Hilferty cube is more exact than the float32 incomplete gamma.
_LARGE = 2000.0
_NUM_NEWTON_STEPS = 8


def _cube(shape: Array, z: Array) -> Array:
    root = 1 - 1 / (9 * shape) + z / (3 * jnp.sqrt(shape))
    return jnp.log(shape) + 3 * jnp.log(jnp.maximum(root, 1e-30))


def _log_density(shape: Array, log_x: Array) -> Array:
    """The log density of ln x."""
    return shape * log_x - jnp.exp(log_x) - special.gammaln(shape)


@jax.custom_jvp
def _solve(shape: Array, z: Array) -> Array:
    upper = z > 0
    log_tail = special.log_ndtr(-jnp.abs(z))
    # P(x) ≤ x^a / Γ(a+1), so this lies below the root, and meets it as x → 0.
    floor = (special.log_ndtr(z) + special.gammaln(shape + 1)) / shape

    def newton(_: int, log_x: Array) -> Array:
        x = jnp.exp(log_x)
        tail = jnp.where(upper, special.gammaincc(shape, x), special.gammainc(shape, x))
        log_density = _log_density(shape, log_x)
        # Where the tail underflows, its leading term leads back to where it does not.
        leading = log_density - jnp.log(jnp.abs(x - shape) + 1)
        log_now = jnp.where(tail > jnp.finfo(x.dtype).tiny, jnp.log(tail), leading)
        step = (log_tail - log_now) * jnp.exp(log_now - log_density)
        return jnp.maximum(log_x + jnp.clip(jnp.where(upper, -step, step), -2, 2), floor)

    start = jnp.maximum(_cube(shape, z), jnp.maximum(floor, -20))
    return jnp.where(floor < -20, floor, jax.lax.fori_loop(0, _NUM_NEWTON_STEPS, newton, start))


@_solve.defjvp
def _solve_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    shape, z = primals
    log_x = _solve(shape, z)
    by_z = jnp.exp(jax.scipy.stats.norm.logpdf(z) - _log_density(shape, log_x))
    x = jnp.exp(jnp.maximum(log_x, -20))
    by_shape = jnp.where(
        log_x < -20,
        (special.digamma(shape + 1) - log_x) / shape,
        jax.lax.random_gamma_grad(shape, x) / x,
    )
    return log_x, by_shape * tangents[0] + by_z * tangents[1]


def log_gamma_quantile(shape: Array, z: Array) -> Array:
    """ln x such that a Gamma(shape, 1) variable is below x with probability Φ(z)."""
    shape = jnp.broadcast_to(jnp.asarray(shape, z.dtype), z.shape)
    return jnp.where(shape > _LARGE, _cube(shape, z), _solve(jnp.minimum(shape, _LARGE), z))
