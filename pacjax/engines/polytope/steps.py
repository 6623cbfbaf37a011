"""The twisted sampler's compiled loop, over the coordinates of one tile."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special

STRIDE = 16
"""The coordinates between two looks at the weights."""
# Past this many deviations a normal tail times a uniform number could underflow.
_DEEP = 30.0
_LEAST_UNIFORM = 2.0**-54


class Terms(NamedTuple):
    """For each coordinate, its conditional law as a function of ``a``, the pull of earlier ones.

    Its value is positive where a standard normal n exceeds −z, for z = z_start + z_slope·a. Its
    noise is then scale·n + gain·a − shift, and dividing its site out adds
    bend·a²/2 − pull·a + constant to ln weight.
    """

    z_start: Any
    z_slope: Any
    scale: Any
    gain: Any
    shift: Any
    bend: Any
    pull: Any
    constant: Any
    floor: Any
    """The weight of a negative value."""
    continues: Any
    """Positive if the coordinate before belongs to the same input."""


class Swarm(NamedTuple):
    """What the particles carry from tile to tile."""

    log_weights: Any
    is_wrong: Any
    """Whether the present input has a negative gap already, and so has paid for its error."""
    variance: Any
    """Of ln Ẑ, as far as the weights showed it at each resampling."""


class Stretch(NamedTuple):
    """The particles' way through one tile."""

    swarm: Swarm
    noise: Array
    """(particles, coordinates)."""
    parents: Array
    """Each particle's ancestor at the start of the tile."""
    path: Array
    """ln Ẑ after each stride."""


def _cut_normal(z: Array, floor: Array, uniform: Array) -> tuple[Array, Array, Array]:
    """A standard normal that is reweighted by the floor below −z.

    Gives a draw, ln of its weight, and whether it lies below.
    """
    tail = jax.lax.erfc(jnp.abs(z) / math.sqrt(2)) / 2
    above = jnp.where(z > 0, 1 - tail, tail)
    mass = above + floor * jnp.where(z > 0, tail, 1 - tail)
    is_below = (uniform * mass >= above) & (floor > 0)
    quantile = special.ndtri(jnp.where(is_below, (1 - uniform) * mass / floor, uniform * mass))
    # Far out, the draw is from a Rayleigh law that is all but the normal's tail. Its weight is the
    # exact ratio of the two densities, so nothing is approximated.
    is_deep = (z < -_DEEP) & (floor == 0)
    stretch = z**2 / (1 + z**2)
    exponential = -jnp.log(uniform)
    far = jnp.sqrt(z**2 + 2 * stretch * exponential)
    exponent = (1 - stretch) * exponential - z**2 / 2 - math.log(2 * math.pi) / 2
    log_weight = jnp.log(jnp.where(is_deep, stretch / far, mass)) + jnp.where(is_deep, exponent, 0)
    return jnp.where(is_deep, far, jnp.where(is_below, quantile, -quantile)), log_weight, is_below


def _resampled(stretch: Stretch, offset: Array, below: Array) -> Stretch:
    """Systematically, if the share of effective particles is ``below`` that."""
    swarm = stretch.swarm
    size = len(swarm.log_weights)
    top = swarm.log_weights.max()
    weights = jnp.exp(swarm.log_weights - top)
    total = weights.sum()
    share = total**2 / (size * jnp.square(weights).sum())

    def resample() -> Stretch:
        edges = jnp.cumsum(weights)
        points = (jnp.arange(size) + offset) * (edges[-1] / size)
        picks = jnp.minimum(jnp.searchsorted(edges, points, side="right"), size - 1)
        equal = Swarm(
            log_weights=jnp.full(size, top + jnp.log(total / size)),
            is_wrong=swarm.is_wrong[picks],
            variance=swarm.variance + (1 / share - 1) / size,
        )
        return Stretch(equal, stretch.noise[picks], stretch.parents[picks], stretch.path)

    return jax.lax.cond(share < below, resample, lambda: stretch)


@jax.jit
def through_tile(
    corner: Array,
    ahead: Array,
    terms: Array,
    count: int,
    swarm: Swarm,
    key_data: Array,
    number: int,
    below: float,
) -> Stretch:
    """Draw the first ``count`` coordinates of tile ``number``.

    ``corner`` is the factor's diagonal tile, and ``ahead`` (particles, coordinates) the pull of
    the earlier tiles. ``terms`` is (coordinates, the fields of `Terms`).
    """
    num_particles, side = ahead.shape
    num_strides = side // STRIDE
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), number)
    # One more than the particles, for the offset of a resampling.
    uniforms = jnp.maximum(jax.random.uniform(key, (side, num_particles + 1)), _LEAST_UNIFORM)

    def stride(place: Array, stretch: Stretch) -> Stretch:
        start = place * STRIDE
        stretch = _resampled(stretch, uniforms[start, -1], jnp.asarray(below))
        rows = jax.lax.dynamic_slice_in_dim(corner, start, STRIDE)
        near = jax.lax.dynamic_slice_in_dim(rows, start, STRIDE, axis=1)
        pulls = jax.lax.dynamic_slice_in_dim(ahead, start, STRIDE, axis=1)[stretch.parents]
        pulls = (pulls + stretch.noise @ rows.T).T

        def coordinate(j: Array, state: tuple[Array, Swarm]) -> tuple[Array, Swarm]:
            drawn, swarm = state
            own = Terms(*terms[start + j])
            a = pulls[j] + near[j] @ drawn
            has_paid = swarm.is_wrong & (own.continues > 0)
            floor = jnp.where(has_paid, 1.0, own.floor)
            z = own.z_start + own.z_slope * a
            normal, log_mass, is_below = _cut_normal(z, floor, uniforms[start + j, :-1])
            log_gain = log_mass + (own.bend * a / 2 - own.pull) * a + own.constant
            swarm = Swarm(swarm.log_weights + log_gain, has_paid | is_below, swarm.variance)
            return drawn.at[j].set(own.scale * normal + own.gain * a - own.shift), swarm

        state = jnp.zeros_like(pulls), stretch.swarm
        drawn, swarm = jax.lax.fori_loop(0, jnp.minimum(count - start, STRIDE), coordinate, state)
        noise = jax.lax.dynamic_update_slice_in_dim(stretch.noise, drawn.T, start, axis=1)
        path = stretch.path.at[place].set(special.logsumexp(swarm.log_weights))
        return Stretch(swarm, noise, stretch.parents, path)

    first = Stretch(swarm, jnp.zeros_like(ahead), jnp.arange(num_particles), jnp.zeros(num_strides))
    return jax.lax.fori_loop(0, -(-count // STRIDE), stride, first)


@jax.jit
def plus_pull(ahead: Array, noise: Array, ancestors: Array, tile: Array) -> Array:
    """Add what an earlier tile's noise contributes, through the factor's tile."""
    return ahead + noise[ancestors] @ tile.T
