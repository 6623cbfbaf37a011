"""A user's function, traced once and frozen: a structure, and copies of its constants."""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pacjax.tracing import _grid, internals
from pacjax.tracing._affine import is_affine
from pacjax.tracing._lifting import lifted, without_numbers
from pacjax.tracing.structure import Structure, as_numbers, is_key, outline_of, structure_of

_trace_number, _numbers = jax.make_user_context(), itertools.count()
_DIGEST_SIZE = 32


def afresh() -> contextlib.AbstractContextManager[Any]:
    """Trace with none of JAX's earlier traces, which hold the globals that they read back then."""
    return _trace_number(next(_numbers))


def uses_first(function: Callable[..., Any], *examples: Any) -> bool:
    """Whether the first array among the arguments can reach an output."""
    with afresh():
        traced = jax.make_jaxpr(function)(*examples)
    jaxpr = internals.opened(traced)
    used = internals.pruned(jaxpr, [False] * len(jaxpr.invars))[1]
    return used[len(internals.constants(traced))]


def if_it_runs(trace: Callable[[], Any]) -> Any:
    """None if a user's function raises on inputs that it was not written for."""
    with contextlib.suppress(Exception):
        return trace()
    gc.collect()  # while a failed trace lives, JAX overlooks edits to arrays that it read
    return None


def own_copy(value: Any) -> Any:
    """On a CPU even a JAX array may be a view of memory that the user can edit."""
    return value.copy() if is_key(value) else np.array(value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Pass it to ``jit`` as an argument: programs of one structure then share compiled code."""

    structure: Structure = dataclasses.field(metadata={"static": True})
    constants: tuple[Any, ...]
    signature: Any
    """The bytes of `outline` and `summary`, which as an array are no part of the key."""

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> "Program":
        leaves, arguments = jax.tree.flatten(examples)
        # A product keeps the precision that it was traced with, wherever it is run later.
        with afresh(), jax.default_matmul_precision("highest"):
            traced, outputs = jax.make_jaxpr(function, return_shape=True)(*examples)
        traced = lifted(traced, leaves)
        if any(isinstance(value, jax.Ref) for value in internals.constants(traced)):
            raise ValueError(
                "The function reads a jax.Ref, which can change after the call. Close over its "
                "value, ref[...], instead."
            )
        held, jaxpr = internals.constants(traced), internals.opened(traced)
        internals.detach(jaxpr)
        jaxpr, used = internals.pruned(jaxpr, [False] * len(held) + [True] * len(leaves))
        constants = tuple(map(own_copy, itertools.compress(held, used)))
        outline, values = outline_of(jaxpr, outputs, arguments)
        signature = np.frombuffer(outline + _summary([*values, *constants]).tobytes(), np.uint8)
        jaxpr, numbers = without_numbers(jaxpr)
        return cls(structure_of(jaxpr, outputs, arguments), (*numbers, *constants), signature)

    @property
    def inputs(self) -> list[Any]:
        """The shape and type of each array among the arguments."""
        return [variable.aval for variable in self.structure.jaxpr.invars[len(self.constants) :]]

    @property
    def outputs(self) -> Any:
        return self.structure.outputs

    def is_affine(self, argument: int) -> bool:
        return is_affine(self.structure.jaxpr, argument)

    def __call__(self, *args: Any) -> Any:
        function = internals.as_function(self.structure.jaxpr)
        values = function(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), values)

    def for_all_pairs(self, params: Any, noise: Array, x: Array) -> Array:
        """Of a function ``(params, noise, row)``, the values as (particles, rows, ...)."""
        jaxpr = self.structure.jaxpr
        if any(equation.primitive.name.startswith("conv_") for equation in jaxpr.eqns):
            by_particle = jax.vmap(self, (None, 0, None))  # convolutions want the rows first
            return jax.vmap(by_particle, (None, None, 0), 1)(params, noise, x)
        inputs = [_grid.Value(leaf) for leaf in [*self.constants, *jax.tree.leaves(params)]]
        inputs += [_grid.Value(noise, True), _grid.Value(jnp.moveaxis(x, 0, -1), False, True)]
        return jnp.moveaxis(_grid.evaluate(jaxpr, inputs)[0].array, -1, 1)

    @property
    def outline(self) -> bytes:
        """A digest of the code without its numbers and arrays."""
        return np.asarray(self.signature)[:_DIGEST_SIZE].tobytes()

    @property
    def summary(self) -> np.ndarray:
        """For each number and array, enough to see that it has changed."""
        return np.frombuffer(np.asarray(self.signature)[_DIGEST_SIZE:].tobytes()).reshape(-1, 3)


def _summary(values: list[Any]) -> np.ndarray:
    """The length of each, and two projections."""
    rows = []
    for value in values:
        flat = as_numbers(value).real.astype(np.float64).ravel()
        flat = np.nan_to_num(flat, nan=0.5, posinf=1, neginf=-1)
        places = np.arange(1.0, len(flat) + 1)
        with np.errstate(over="ignore"):
            rows.append([np.linalg.norm(flat), flat @ np.cos(places), flat @ np.sin(places**2)])
    return np.array(rows)
