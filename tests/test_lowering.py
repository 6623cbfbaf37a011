"""Each engine's device code lowers for GPUs and TPUs, which needs neither at hand."""

import functools
import importlib
import pkgutil
import re

import datasets
import jax
import jax.numpy as jnp
import pytest

import pacjax
from pacjax import devices, priors
from pacjax.tracing.compiled import Shared

pytestmark = pytest.mark.slow

X, Y, TEST = datasets.teacher(60, 3)
THREE = X.argmax(axis=1)
JITTED = type(jax.jit(abs)) | Shared
FITTED = {"method": "variational"}


def missed(scores, y):
    return 1 - jnp.take_along_axis(jax.nn.softmax(scores), y[:, None], 1)[:, 0]


# Each with a function that it must reach.
CASES = {
    "direct": (priors.linear(), Y, {"test": TEST}, "_affine_map"),
    "annealed": (priors.mlp((4,)), Y, {"tolerance": 0}, "advance"),
    "annealed, convolutions": (priors.cnn((3, 1), (300,), 1), Y, {"tolerance": 0}, "advance"),
    "gp": (priors.rbf(3.0), Y, {"method": "smc"}, "_affine_map"),
    "variational": (priors.mlp((4,)), Y, FITTED | {"prior_fraction": 0.3}, "_chunk_losses"),
    "gaussian": (priors.linear(), THREE, FITTED, "totals_of"),
    "gaussian, a loss": (priors.rbf(3.0), THREE, {"loss": missed}, "tabulate"),
}


@pytest.fixture
def calls(monkeypatch):
    """The first call of every compiled function of the package that runs on the device."""
    seen = {}

    def recording(function):
        def call(*args, **more):
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
            if not traced and devices.working_dtype() == "float32":
                shapes = jax.tree.map(
                    lambda a: (
                        jax.ShapeDtypeStruct(a.shape, a.dtype) if isinstance(a, jax.Array) else a
                    ),
                    args,
                )
                seen.setdefault(getattr(function, "function", function), (shapes, more))
            return function(*args, **more)

        return call

    for found in pkgutil.walk_packages(pacjax.__path__, "pacjax."):
        if found.name.startswith(("pacjax.engines", "pacjax.families", "pacjax.tracing")):
            module = importlib.import_module(found.name)
            for name, value in vars(module).copy().items():
                if isinstance(value, JITTED):
                    monkeypatch.setattr(module, name, recording(value))
    return seen


@pytest.mark.parametrize("name", CASES)
def test_it_lowers_without_float64_callbacks_or_rough_products(name, calls):
    prior, y, options, needed = CASES[name]
    pacjax.analyze(prior, X, y, effort=0.1, **options)
    assert needed in {function.__name__ for function in calls}
    for function, (args, more) in calls.copy().items():
        with devices.precision("float32"):
            if not isinstance(function, JITTED):
                function, more = jax.jit(functools.partial(function, **more)), {}
            exported = jax.export.export(function, platforms=["cuda", "tpu"])(*args, **more)
        text = exported.mlir_module()
        assert not re.search(r"[<x]f64>|@xla_ffi_python|@lapack", text), function.__name__
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert all("HIGHEST" in line for line in products), function.__name__
