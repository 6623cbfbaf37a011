"""Bring the constants of nested ``jit``, ``scan``, ``cond`` and ``while`` to the top of a trace.

JAX keeps a jitted helper's constants inside it. Replaying the helper's equations in the open makes
them the whole function's, and then they can be passed as arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pacjax.tracing import internals


def _inline(equation: Any, *args: Any) -> list[Any]:
    return _replay(equation.params["jaxpr"], *args)


def _cond(equation: Any, index: Any, *args: Any) -> list[Any]:
    branches = [functools.partial(_replay, branch) for branch in equation.params["branches"]]
    return jax.lax.switch(index, branches, *args)


def _while(equation: Any, *args: Any) -> list[Any]:
    params = equation.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return jax.lax.while_loop(
        lambda state: _replay(params["cond_jaxpr"], *args[:middle], *state)[0],
        lambda state: _replay(params["body_jaxpr"], *args[middle:end], *state),
        list(args[end:]),
    )


def _scan(equation: Any, *args: Any) -> list[Any]:
    step = equation.params["jaxpr"]

    def num_unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    num_carried = num_unstacked(equation.outvars, internals.body(step).outvars)
    end = num_unstacked(equation.invars, internals.body(step).invars)
    start = end - num_carried

    def advance(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = _replay(step, *args[:start], *state, *items)
        return outputs[:num_carried], outputs[num_carried:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    state, stacked = jax.lax.scan(advance, list(args[start:end]), list(args[end:]), **options)
    return [*state, *stacked]


_OPENERS: dict[str, Callable[..., list[Any]]] = {
    "jit": _inline,
    "remat2": _inline,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}


def _hides_constants(equation: Any) -> bool:
    return equation.primitive.name in _OPENERS and any(
        internals.constants(inner) or any(map(_hides_constants, internals.body(inner).eqns))
        for inner in internals.nested(equation)
    )


def _replay(traced: Any, *args: Any) -> list[Any]:
    jaxpr = internals.body(traced)
    values = [*internals.constants(traced), *args]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if internals.is_literal(atom) else known[atom]

    for equation in jaxpr.eqns:
        if _hides_constants(equation):
            outputs = _OPENERS[equation.primitive.name](equation, *map(read, equation.invars))
        else:
            function = internals.equation_function(equation, jaxpr)
            outputs = function(*map(read, internals.operands(equation)))
        known |= dict(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def lifted(traced: Any, examples: list[Any]) -> Any:
    """Constants under any other operation, such as a custom derivative, stay where they are."""
    if not any(map(_hides_constants, internals.body(traced).eqns)):
        return traced
    return jax.make_jaxpr(functools.partial(_replay, traced))(*examples)
