"""The steps of a layer over many particles and rows, with gradients that keep the rows last.

By JAX's own rules XLA would transpose the activations twice, and sum over rows without vector
instructions. For a small network that takes longer than all the arithmetic.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

# Up to this many inputs, a product for each beats one product with so thin a matrix.
_FEW_INPUTS = 4
_times = functools.partial(jnp.matmul, precision="highest")


def row_sums(values: Array) -> Array:
    """Over the last axis."""
    return _times(values, jnp.ones(values.shape[-1], values.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def repeated(values: Array, num_rows: int) -> Array:
    """Floats, along a new last axis."""
    return jnp.broadcast_to(values[..., None], (*values.shape, num_rows))


@jax.custom_vjp
def product(weights: Array, inputs: Array) -> Array:
    """(particles, outputs, inputs) by (particles, inputs, rows), or by (inputs, rows) for all."""
    return _times(weights, inputs)


@jax.custom_vjp
def fixed_product(weights: Array, inputs: Array, transposed: Array) -> Array:
    """As `product`, by (inputs, rows) that have no gradient, given their transpose too."""
    return _times(weights, inputs)


def _by_weights(back: Array, inputs: Array) -> Array:
    """``back`` times the transposed inputs. XLA is slow to transpose, so it gets the smaller."""
    if back.shape[-2] > inputs.shape[-2]:
        return _times(back, inputs.mT)
    # The barrier keeps it from exchanging the two again.
    return jax.lax.optimization_barrier(_times(inputs, back.mT)).mT


def _pull_back(given: tuple[Array, Array], back: Array) -> tuple[Array, Array]:
    weights, inputs = given
    if inputs.ndim == 3 and weights.shape[1] == 1:
        return _times(inputs, back.mT).mT, weights.mT * back
    if inputs.ndim == 3:
        return _by_weights(back, inputs), _times(weights.mT, back)
    by_inputs = jnp.tensordot(weights, back, ((0, 1), (0, 1)), precision="highest")
    if 0 < len(inputs) <= _FEW_INPUTS:
        return jnp.stack([_times(back, one) for one in inputs], axis=-1), by_inputs
    stacked = back.reshape(len(back) * back.shape[1], back.shape[2])
    return _by_weights(stacked, inputs).reshape(weights.shape), by_inputs


repeated.defvjp(lambda *given: (repeated(*given), None), lambda _, __, back: (row_sums(back),))
product.defvjp(lambda *given: (product(*given), given), _pull_back)
fixed_product.defvjp(
    lambda *given: (fixed_product(*given), given[2]),
    lambda transposed, back: (_times(back, transposed), None, None),
)
