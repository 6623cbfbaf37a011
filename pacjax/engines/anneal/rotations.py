"""Rotations of a block's columns to the principal axes of its gradients.

A rotation leaves a standard normal prior as it is, so any is valid. These let each direction have
a step size of its own.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

# Up to this many columns, a rotation finds every principal axis.
MOST_COMPLETE = 256
# Above that it finds this many, which costs as much to apply.
_RANK = 128


def rank(width: int) -> int:
    """How many principal axes a block of that width gets."""
    return width if width <= MOST_COMPLETE else _RANK


def _times(values: Any, factors: tuple[Any, ...]) -> Any:
    if len(factors) == 2:
        return values - (values @ factors[0]) @ factors[1]
    return values @ factors[0] if factors else values


class Rotation(NamedTuple):
    """An orthogonal matrix, and its inverse: XLA takes far longer over a transposed view.

    Each is given by no factor (the identity), by one (itself), or by two (I less their product).
    """

    forward: tuple[Any, ...] = ()
    backward: tuple[Any, ...] = ()

    @classmethod
    def complete(cls, axes: np.ndarray) -> "Rotation":
        """From orthonormal columns."""
        return cls((np.ascontiguousarray(axes.T),), (np.ascontiguousarray(axes),))

    @classmethod
    def fitted(cls, gradients: np.ndarray) -> "Rotation":
        """With the stiffest axes first. They are orthonormal to rounding, as validity needs."""
        dtype = gradients.dtype
        width = gradients.shape[1]
        if rank(width) == width:
            wide = gradients.astype(np.float64)
            return cls.complete(np.linalg.eigh(wide.T @ wide)[1][:, ::-1].astype(dtype))
        leading = np.zeros((width, _RANK))
        found = principal_axes(gradients.T)[:, :_RANK]
        leading[:, : found.shape[1]] = found
        # Householder reflections, as I − V·T·Vᵀ, complete those axes without listing the rest.
        packed, triangle, _ = linalg.lapack.dgeqrt(_RANK, leading)
        reflections = np.tril(packed, -1) + np.eye(width, _RANK)
        scaled = reflections @ np.triu(triangle)
        factors = reflections, scaled.T, scaled, reflections.T
        held = [np.ascontiguousarray(factor, dtype) for factor in factors]
        return cls(tuple(held[:2]), tuple(held[2:]))

    @property
    def axes(self) -> np.ndarray | None:
        """As columns; None unless the rotation is complete."""
        return self.backward[0] if len(self.backward) == 1 else None

    def variables(self, coordinates: Any) -> Any:
        return _times(coordinates, self.forward)

    def coordinates(self, variables: Any) -> Any:
        """This also turns a gradient by the variables into one by the coordinates."""
        return _times(variables, self.backward)


def principal_axes(columns: np.ndarray) -> np.ndarray:
    """Orthonormal axes in float64 that span these columns, the one with most of them first."""
    columns = columns.astype(np.float64)
    if len(columns) <= columns.shape[1]:
        return np.linalg.eigh(columns @ columns.T)[1][:, ::-1]
    mixtures = np.linalg.eigh(columns.T @ columns)[1][:, ::-1]
    return np.linalg.qr(columns @ mixtures)[0]
