"""A function of one particle and one row, evaluated for all pairs with the rows on the last axis.

The values are those of two nested ``vmap``s. Those would put hidden units or classes last, and a
CPU takes two to three times as long over such a short axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pacjax.tracing import internals, layers

# Operations whose operands vmap would bring into line by moving the rows to the front.
_ALIGNED = {"add", "sub", "mul", "div", "max", "min", "select_n", "gt", "ge", "lt", "le"}


class Value(NamedTuple):
    """Shaped (particles, ..., rows), without the axes that it does not vary over."""

    array: Any
    by_particle: bool = False
    by_row: bool = False

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(jnp.result_type(self.array), jnp.floating)

    def stored(self) -> "Value":
        """XLA would otherwise compute a particle's own values anew for each row."""
        alone = self.by_particle != self.by_row
        return self._replace(array=jax.lax.optimization_barrier(self.array)) if alone else self

    def spread(self, num_particles: int, num_rows: int) -> "Value":
        array = jnp.asarray(self.array)
        array = array if self.by_particle else array[None]
        if not self.by_row:
            array = layers.repeated(array, num_rows) if self.is_float else array[..., None]
        shape = (num_particles, *array.shape[1:-1], num_rows)
        return Value(jnp.broadcast_to(array, shape), True, True)


def _mapped(function: Callable[..., Any], values: Sequence[Value]) -> list[Value]:
    by_particle, by_row = any(v.by_particle for v in values), any(v.by_row for v in values)
    if by_row:
        function = jax.vmap(function, [-1 if v.by_row else None for v in values], -1)
    if by_particle:
        function = jax.vmap(function, [0 if v.by_particle else None for v in values])
    return [Value(out, by_particle, by_row) for out in function(*(v.array for v in values))]


def _swapped_dot(equation: Any, left: Any, right: Any) -> list[Any]:
    """The same product with its operands exchanged, so that the left one's axes come out last."""
    summed, shared = equation.params["dimension_numbers"]
    options = {name: equation.params[name] for name in ("precision", "preferred_element_type")}
    product = jax.lax.dot_general(right, left, (summed[::-1], shared[::-1]), **options)
    num_shared, num_left = len(shared[0]), left.ndim - len(shared[0]) - len(summed[0])
    axes = range(product.ndim - num_left, product.ndim)
    return [jnp.moveaxis(product, list(axes), list(range(num_shared, num_shared + num_left)))]


def _layer(equation: Any, values: Sequence[Value]) -> Value | None:
    """The product, if it is of a particle's weights and one vector for each row."""
    (summed, shared), out = equation.params["dimension_numbers"], equation.outvars[0].aval
    side = int(values[0].by_row)
    weights, inputs = values[side], values[1 - side]
    plain = all(value.is_float and value.array.dtype == out.dtype for value in values)
    if shared[0] or weights.by_row or not (weights.by_particle and plain):
        return None
    first, count = int(inputs.by_particle), len(summed[0])
    left = jnp.moveaxis(weights.array, [1 + axis for axis in summed[side]], range(-count, 0))
    axes = [first + axis for axis in summed[1 - side]]
    right = jnp.moveaxis(inputs.array, axes, range(first, first + count))
    size, num_rows = math.prod(right.shape[first : first + count]), right.shape[-1]
    if math.prod(right.shape[first + count : -1]) != 1:
        return None
    found = layers.product(
        left.reshape(len(left), out.size, size), right.reshape(*right.shape[:first], size, num_rows)
    )
    return Value(found.reshape(len(left), *out.shape, num_rows), True, True)


def evaluate(jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
    """``inputs`` must hold one value that varies by particle and one that varies by row."""
    num_particles = next(v.array.shape[0] for v in inputs if v.by_particle)
    num_rows = next(v.array.shape[-1] for v in inputs if v.by_row)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        values, name = [known[v] for v in internals.operands(equation)], equation.primitive.name
        both = any(v.by_particle for v in values) and any(v.by_row for v in values)
        if both:
            values = [value.stored() for value in values]
        is_product = both and name == "dot_general" and len(values) == 2
        if is_product and (layer := _layer(equation, values)):
            known[equation.outvars[0]] = layer
            continue
        if is_product and not values[1].by_row:
            function: Callable[..., Any] = functools.partial(_swapped_dot, equation)
        else:
            function = internals.equation_function(equation, jaxpr)
        if both and name in _ALIGNED:
            values = [value.spread(num_particles, num_rows) for value in values]
        known |= dict(zip(equation.outvars, _mapped(function, values), strict=True))
    outputs = [Value(v.val) if internals.is_literal(v) else known[v] for v in jaxpr.outvars]
    return [value.spread(num_particles, num_rows) for value in outputs]
