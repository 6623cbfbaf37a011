"""Which stretches of a model's noise are weight matrices, read off its equations.

A sampler may use this only to move faster. A matrix that is missed or misread costs tightness, and
never validity: the draws are scored again by the whole model.
"""

from typing import Any, NamedTuple

import numpy as np

from pacjax.tracing import internals
from pacjax.tracing._products import Product

# Operations that keep each entry in its place, and those that only change an array's shape.
_ENTRYWISE = ("add", "sub", "mul", "div", "neg", "convert_element_type", "copy")
_RESHAPING = ("reshape", "squeeze", "broadcast_in_dim")


class Matrix(NamedTuple):
    """Consecutive coordinates of the noise that become the weights of one layer."""

    start: int
    num_outputs: int
    num_inputs: int
    inputs_first: bool
    """Whether the noise holds it as (inputs, outputs), as Flax does, or the other way round."""
    equation: int
    """The place of the layer's product among the model's equations."""
    side: int
    """Which operand of that product it is."""
    is_convolution: bool
    reads_rows: bool
    """Whether the layer's inputs depend on no noise, and nothing else reads these coordinates."""

    @property
    def size(self) -> int:
        return self.num_outputs * self.num_inputs

    @property
    def stretch(self) -> slice:
        return slice(self.start, self.start + self.size)

    def taken_from(self, noise: Any) -> Any:
        """From (particles, noise) to (particles, outputs, inputs)."""
        own = noise[:, self.stretch]
        if self.inputs_first:
            return own.reshape(-1, self.num_inputs, self.num_outputs).swapaxes(1, 2)
        return own.reshape(-1, self.num_outputs, self.num_inputs)

    def flattened(self, weights: Any) -> Any:
        """From (particles, outputs, inputs) back to its stretch of the noise."""
        ordered = weights.swapaxes(1, 2) if self.inputs_first else weights
        return ordered.reshape(len(weights), self.size)


def _followed(equation: Any, sources: np.ndarray) -> np.ndarray | None:
    """The coordinate behind each entry of the result, given those of its one random operand."""
    name = equation.primitive.name
    params = equation.params
    if name == "slice":
        strides = params["strides"] or [1] * sources.ndim
        return sources[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    if name == "transpose":
        return sources.transpose(params["permutation"])
    if name == "reshape" and params["dimensions"] is not None:
        sources = sources.transpose(params["dimensions"])
    if name in _ENTRYWISE + _RESHAPING:
        result = equation.outvars[0].aval
        return sources.reshape(result.shape) if result.size == sources.size else None
    return None


def _as_matrix(
    sources: np.ndarray, product: Product, place: int, reads_rows: bool
) -> Matrix | None:
    """None unless the coordinates behind a product's weights are consecutive."""
    arranged = product.weights(sources[None])
    every = np.arange(sources.max() + 1)[None]
    for inputs_first in (False, True):
        matrix = Matrix(
            start=int(sources.min()),
            num_outputs=arranged.shape[1],
            num_inputs=arranged.shape[2],
            inputs_first=inputs_first,
            equation=place,
            side=product.side,
            is_convolution=product.is_convolution,
            reads_rows=reads_rows,
        )
        if np.array_equal(matrix.taken_from(every), arranged):
            return matrix
    return None


def weight_matrices(jaxpr: Any) -> list[Matrix]:
    """Of a function whose last two arguments are the noise and one row. None of them overlap."""
    noise, row = jaxpr.invars[-2:]
    sources = {noise: np.arange(noise.aval.size)}
    random = {noise}
    by_row = {row}
    num_readers = np.zeros(noise.aval.size, int)
    found = []
    for place, equation in enumerate(jaxpr.eqns):
        operands = internals.operands(equation)
        traced = [variable for variable in operands if variable in sources]
        if not random.isdisjoint(operands):
            random.update(equation.outvars)
        if not by_row.isdisjoint(operands):
            by_row.update(equation.outvars)
        elif len(traced) == 1:
            followed = _followed(equation, sources[traced[0]])
            if followed is not None:
                sources[equation.outvars[0]] = followed
                continue
        for variable in traced:
            num_readers[sources[variable]] += 1
            side = [atom is variable for atom in equation.invars].index(True)
            product = Product.of(equation, side)
            if product and len(operands) == 2 and operands[1 - side] in by_row:
                reads_rows = operands[1 - side] not in random and product.num_groups == 1
                found.append(_as_matrix(sources[variable], product, place, reads_rows))
    return _apart([matrix for matrix in found if matrix], num_readers)


def _apart(matrices: list[Matrix], num_readers: np.ndarray) -> list[Matrix]:
    """Without those that overlap an earlier one, as the weights of a shared layer do."""
    taken = np.zeros(len(num_readers), bool)
    kept = []
    for matrix in matrices:
        if not taken[matrix.stretch].any():
            taken[matrix.stretch] = True
            is_unshared = bool((num_readers[matrix.stretch] == 1).all())
            kept.append(matrix._replace(reads_rows=matrix.reads_rows and is_unshared))
    return kept
