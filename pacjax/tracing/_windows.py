"""Convolutions and pooling as a table: which input each place of each window reads.

With the rows on the last axis, reading through that table copies whole runs of memory, and a
convolution is then one matrix product. On a CPU, XLA's own takes ten times as long under ``vmap``.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

Order = tuple[int, ...] | None
"""An array's axes as they lie in memory; None if that is their own order."""

# Each kind of pooling, with how it reduces a window and what its padding holds.
POOLINGS: dict[str, tuple[Callable[..., Array], float]] = {
    "reduce_window_sum": (jnp.sum, 0.0),
    "reduce_window_max": (jnp.max, -math.inf),
    "reduce_window_min": (jnp.min, math.inf),
}


class Windows:
    """Sliding windows over one row's values.

    Attributes:
        table: (places in a window, windows): positions in the flattened values.
        num_values: How many values a row has. In the table, this number stands for padding.
    """

    def __init__(self, table: np.ndarray, num_values: int) -> None:
        self.table = table.astype(np.int32)
        self.num_values = num_values

    @functools.cached_property
    def readers(self) -> np.ndarray:
        """The inverse table, (most readers, values), padded with the table's size."""
        entries = self.table.ravel()
        order = np.argsort(entries, kind="stable")
        order = order[entries[order] < self.num_values]
        values = entries[order]
        ranks = np.arange(len(order)) - np.searchsorted(values, values)
        readers = np.full((ranks.max(initial=0) + 1, self.num_values), len(entries), np.int32)
        readers[ranks, values] = order
        return readers


def _slide(
    positions: np.ndarray,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    input_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> np.ndarray:
    """Windows over the last axes of ``positions``. The axes within a window come out last."""
    blank = positions.size
    first = positions.ndim - len(sizes)
    for axis, (low, high), gap in zip(
        range(first, positions.ndim), padding, input_dilation, strict=True
    ):
        length = positions.shape[axis]
        steps = np.arange(-low, (length - 1) * gap + 1 + high)
        real = (steps >= 0) & (steps < length * gap) & (steps % gap == 0)
        with_blank = np.insert(positions, length, blank, axis)
        positions = with_blank.take(np.where(real, steps // gap, length), axis)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, window_dilation, strict=True)]
    windows = sliding_window_view(positions, spans, tuple(range(first, positions.ndim)))
    taken: Any = (..., *(slice(None, None, step) for step in (*strides, *window_dilation)))
    return windows[taken]


def _positions(variable: Any, order: Order) -> np.ndarray:
    """Where each entry lies in memory, if the axes are held in that order."""
    shape = variable.aval.shape
    order = order or tuple(range(len(shape)))
    held = np.arange(variable.aval.size).reshape([shape[axis] for axis in order])
    return held.transpose(np.argsort(order).tolist())


def of_pooling(equation: Any, order: Order) -> Windows:
    """The windows go as the equation's output does, with its axes in the order of the input's."""
    params = equation.params
    positions = _positions(equation.invars[0], order)
    windows = _slide(
        positions,
        params["window_dimensions"],
        params["window_strides"],
        params["padding"],
        params["base_dilation"],
        params["window_dilation"],
    )
    if order is not None:
        windows = windows.transpose(*order, *range(len(order), windows.ndim))
    return Windows(windows.reshape(equation.outvars[0].aval.size, -1).T, positions.size)


def of_convolution(equation: Any, order: Order) -> Windows:
    """A window's places go by group, then in the kernel's own order; windows, by batch first."""
    params = equation.params
    image_axes, kernel_axes, _ = params["dimension_numbers"]
    kernel_shape = equation.invars[1].aval.shape
    positions = _positions(equation.invars[0], order).transpose(image_axes)
    windows = _slide(
        positions,
        [kernel_shape[axis] for axis in kernel_axes[2:]],
        params["window_strides"],
        params["padding"],
        params["lhs_dilation"],
        params["rhs_dilation"],
    )
    num_spatial = positions.ndim - 2
    grouped = windows.reshape(len(windows), params["feature_group_count"], -1, *windows.shape[2:])
    spatial = range(3, 3 + num_spatial)
    within = np.array([2, *range(3 + num_spatial, grouped.ndim)])
    table = grouped.transpose(1, *within[np.argsort(kernel_axes[1:])], 0, *spatial)
    num_windows = math.prod(table.shape[-1 - num_spatial :])
    return Windows(table.reshape(-1, num_windows), positions.size)


def _read(values: Array, table: np.ndarray, blank: float) -> Array:
    """From (..., values, rows), as (..., *table.shape, rows)."""
    *leading, size, num_rows = values.shape
    # Along the first axis only: XLA would transpose the result of any other gather.
    firsts = size * jnp.arange(math.prod(leading)).reshape(*leading, 1, 1)
    places = firsts + np.minimum(table, size - 1)
    # Stored first, or XLA would compute each value anew for every window, and one at a time.
    stored = jax.lax.optimization_barrier(values.reshape(-1, num_rows))
    found = stored.at[places].get(mode="promise_in_bounds")
    if table.max() < size:
        return found
    return jnp.where((table < size)[..., None], found, blank)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def patches(values: Array, windows: Windows, blank: float) -> Array:
    """From floats of shape (..., values, rows), to (..., places in a window, windows, rows)."""
    # Stored before any reshape, which would keep XLA from copying whole runs of rows.
    return jax.lax.optimization_barrier(_read(values, windows.table, blank))


def _pull_back(windows: Windows, _blank: float, _kept: None, back: Array) -> tuple[Array]:
    """By reading too. JAX's own rule would scatter, one window's place at a time."""
    flat = back.reshape(*back.shape[:-3], -1, back.shape[-1])
    return (_read(flat, windows.readers, 0.0).sum(axis=-3),)


patches.defvjp(lambda *given: (patches(*given), None), _pull_back)
