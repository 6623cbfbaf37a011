"""A dense layer or a convolution, read as one matrix of weights times one of inputs."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from pacjax.tracing import _windows, layers

PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class Product:
    """How to bring an equation's operands and result to and from plain matrices.

    A *use* is one application of the weights to a row, such as one window of an image.
    """

    equation: Any
    side: int
    """Which operand holds the weights."""

    @classmethod
    def of(cls, equation: Any, side: int) -> "Product | None":
        """None unless the equation is such a product, of floats of one kind."""
        name = equation.primitive.name
        if name not in PRODUCTS:
            return None
        shapes = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        dtype = shapes[-1].dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            return None
        if any(shape.dtype != dtype or shape.size == 0 for shape in shapes):
            return None
        if name == "dot_general":
            has_batch = bool(equation.params["dimension_numbers"][1][0])
            return None if has_batch else cls(equation, side)
        is_plain = side == 1 and equation.params["batch_group_count"] == 1
        return cls(equation, side) if is_plain else None

    @property
    def is_convolution(self) -> bool:
        return self.equation.primitive.name != "dot_general"

    @property
    def num_groups(self) -> int:
        """Of a convolution whose channels each read only some of the input's."""
        return self.equation.params.get("feature_group_count", 1)

    def _shape(self, side: int) -> tuple[int, ...]:
        return self.equation.invars[side].aval.shape

    def _axes(self, side: int) -> tuple[list[int], list[int]]:
        """An operand's axes that stay in the result, and those that are summed over."""
        every = range(len(self._shape(side)))
        if self.is_convolution:
            kept = self.equation.params["dimension_numbers"].rhs_spec[0]
            return [kept], [axis for axis in every if axis != kept]
        summed = list(self.equation.params["dimension_numbers"][0][side])
        return [axis for axis in every if axis not in summed], summed

    def weights(self, array: Any) -> Any:
        """From (particles, *the operand's shape) to (particles, outputs, inputs)."""
        kept, summed = self._axes(self.side)
        num_outputs = math.prod(self._shape(self.side)[axis] for axis in kept)
        moved = array.transpose(0, *(1 + axis for axis in kept + summed))
        return moved.reshape(len(array), num_outputs, -1)

    def inputs(self, array: Array, order: _windows.Order = None) -> Array:
        """From (..., the other operand's axes in ``order``, rows) to (..., inputs, uses × rows)."""
        shape = self._shape(1 - self.side)
        first = array.ndim - len(shape) - 1
        leading = array.shape[:first]
        if self.is_convolution:
            flat = array.reshape(*leading, -1, array.shape[-1])
            found = _windows.patches(flat, _windows.of_convolution(self.equation, order), 0.0)
            return found.reshape(*found.shape[:-2], -1)
        kept, summed = self._axes(1 - self.side)
        places = [(order or range(len(shape))).index(axis) for axis in summed + kept]
        moved = array.transpose(*range(first), *(first + place for place in places), -1)
        return moved.reshape(*leading, math.prod(shape[axis] for axis in summed), -1)

    def times(self, weights: Array, inputs: Array, transposed: Array | None = None) -> Array:
        """From those two matrices to (particles, the result's axes in `result_order`, rows).

        ``transposed`` is a copy of inputs that are fixed, which speeds up the gradient.
        """
        num_particles = len(weights)
        if self.num_groups > 1:
            inputs = jnp.broadcast_to(inputs, (num_particles, *inputs.shape[-2:]))
            inputs = inputs.reshape(num_particles * self.num_groups, -1, inputs.shape[-1])
            weights = weights.reshape(len(inputs), -1, weights.shape[-1])
        if transposed is None:
            found = layers.product(weights, inputs)
        else:
            found = layers.fixed_product(weights, inputs, transposed)
        shape = self.equation.outvars[0].aval.shape
        return found.reshape(num_particles, *(shape[axis] for axis in self.result_order), -1)

    @property
    def result_order(self) -> tuple[int, ...]:
        """The result's axes: those of the weights' outputs, and then those of the uses."""
        if self.is_convolution:
            batch, channels, *spatial = self.equation.params["dimension_numbers"].out_spec
            return channels, batch, *spatial
        every = tuple(range(self.equation.outvars[0].aval.ndim))
        num_left = len(self._axes(0)[0])
        return every[num_left:] + every[:num_left] if self.side else every
