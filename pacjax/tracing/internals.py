"""All that pacjax needs of JAX and NumPyro beyond their stable interfaces.

tests/test_internals.py pins each use, and pyproject.toml caps both libraries at what it has run on.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval


def is_masked(fn: Any) -> bool:
    """Whether a ``MaskedDistribution`` may hide any of its density."""
    return fn._mask is not True


def unbatched(value: Any) -> Any:
    """The whole array behind a value that ``vmap`` is mapping outside of any ``jit``."""
    return getattr(value, "val", value)


def body(traced: Any) -> Any:
    """A traced function's equations. JAX 0.10 wraps them in an object that holds the constants."""
    return getattr(traced, "jaxpr", traced)


def constants(traced: Any) -> list[Any]:
    """The list itself, so that an entry can be replaced."""
    return getattr(traced, "consts", [])


def is_traced(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def is_literal(atom: Any) -> bool:
    """Whether an equation's operand is a number, held as ``atom.val``, and not a variable."""
    return isinstance(atom, core.Literal)


def nested(equation: Any) -> Iterator[Any]:
    """The functions inside a ``jit``, ``scan``, ``cond`` or the like, with their constants."""
    for value in equation.params.values():
        yield from filter(is_traced, value if isinstance(value, tuple) else (value,))


def settings(equation: Any) -> str:
    """The options in force when the equation was traced, such as the kind of random bits."""
    return repr(equation.ctx)


def derivative_rules(equation: Any) -> tuple[str, ...]:
    """The parameters that hold a custom derivative. They are Python functions, not yet traced."""
    return {
        "custom_jvp_call": ("jvp_jaxpr_fun",),
        "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    }.get(equation.primitive.name, ())


def detach(traced: Any) -> None:
    """Replace every constant, at any depth, by a copy. Tracing keeps views of the user's arrays."""
    held, jaxpr = constants(traced), body(traced)
    held[:] = [value.copy() for value in held]
    for atom in [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]:
        if is_literal(atom) and isinstance(atom.val, np.ndarray | jax.Array):
            atom.val = atom.val.copy()
    for equation in jaxpr.eqns:
        for inner in nested(equation):
            detach(inner)


def opened(traced: Any) -> Any:
    """The same equations, with the constants as leading arguments."""
    jaxpr = body(traced)
    inputs, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)


def pruned(jaxpr: Any, keep: Sequence[bool]) -> tuple[Any, list[bool]]:
    """Without dead code and unused arguments, save those in ``keep``; and which of them remain."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), list(keep))


def as_function(jaxpr: Any) -> Callable[..., list[Any]]:
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))


def operands(equation: Any) -> list[Any]:
    """The distinct variables that an equation reads."""
    return list(dict.fromkeys(v for v in equation.invars if not is_literal(v)))


def equation_function(equation: Any, parent: Any) -> Callable[..., list[Any]]:
    """One equation of ``parent``, as a function of its `operands`."""
    info = parent.debug_info.with_unknown_names()
    return as_function(
        core.Jaxpr([], operands(equation), equation.outvars, [equation], equation.effects, info)
    )
