"""Every public name, argument and flag of a release keeps working. More may be added.

As a script, with a checkout of a release first on PYTHONPATH, it prints that release's record.
"""

import argparse
import dataclasses
import inspect
import json

import numpy as np
import pytest
from released import FIXTURES

import pacjax
from pacjax.cli._arguments import make_parser


def arguments(function):
    """Each one's name, kind and default."""
    found = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, "needed" if p.default is p.empty else repr(p.default)] for p in found
    ]


def members(kind):
    names = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
    return {name: getattr(kind, name, None) for name in sorted(names) if name[0] != "_"}


def names():
    """Functions with their arguments; other names with None."""
    found = {}
    for module in (pacjax, pacjax.bounds, pacjax.priors, pacjax.luckiness):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    orthant = type(pacjax.orthant(np.eye(1)))
    for kind in (pacjax.Result, pacjax.Comparison, pacjax.luckiness.Luckiness, orthant):
        found |= {f"{kind.__name__}.{name}": value for name, value in members(kind).items()}
    found["VersionSpaceKernel()"] = pacjax.VersionSpaceKernel.__init__
    return {name: arguments(v) if inspect.isfunction(v) else None for name, v in found.items()}


def flags():
    def describe(action):
        needs = {"required": action.required, "nargs": action.nargs, "const": action.const}
        return needs | {"default": action.default, "choices": sorted(action.choices or [])}

    top = make_parser()
    (commands,) = (a for a in top._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{name} {flag}": describe(action)
        for name, parser in {"pacjax": top, **commands.choices}.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def keys():
    """Of the tables and dicts that programs read."""
    found = pacjax.compare({"a": pacjax.priors.rbf()}, np.eye(4), [0, 1, 1, 0], effort=0.1)
    parts = ("bounds", "delta_budget", "settings", "diagnostics")
    return {"table": list(found.table)} | {part: list(getattr(found.best, part)) for part in parts}


@pytest.fixture(scope="module")
def released():
    return json.loads((FIXTURES / "release1.json").read_text())


def test_names_and_arguments(released):
    now = names()
    assert not released["names"].keys() - now.keys()
    for name, old in released["names"].items():
        new = now[name]
        if old is None or new is None:
            assert old == new, name
            continue
        by_place = [argument for argument in old if argument[1] != "KEYWORD_ONLY"]
        assert new[: len(by_place)] == by_place and all(argument in new for argument in old), name
        assert all(argument in old or argument[2] != "needed" for argument in new), name
    assert issubclass(pacjax.NoAgreementError, ValueError)


def test_flags(released):
    now = flags()
    for name, old in released["flags"].items():
        assert set(old["choices"]) <= set(now[name]["choices"]), name
        assert now[name] | {"choices": old["choices"]} == old, name
    assert all(name in released["flags"] or not flag["required"] for name, flag in now.items())


@pytest.mark.parametrize(
    "prior", ["linear", "mlp", "rbf", "rbf-short", "rbf-long", "nngp", "conv_gp", "f.py:a"]
)
def test_the_priors_that_the_command_takes(prior):
    line = ["analyze", "t.csv", "--target", "y", "--prior", prior]
    assert make_parser().parse_args(line).prior == [prior]


def test_keys(released):
    now = keys()
    for part, old in released["keys"].items():
        assert set(old) <= set(now[part]), part


if __name__ == "__main__":
    record = {"names": names(), "flags": flags(), "keys": keys()}
    parts = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items())
        for title, part in record.items()
    )
    print("{" + "},\n".join(parts) + "}}")
