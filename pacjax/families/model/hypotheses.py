"""A NumPyro model, checked and frozen as a function from noise and one row to scores.

Scores are always computed one row at a time, under ``vmap``. So no hypothesis can depend on the
rest of the sample, even if a model slips past the checks here.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from pacjax.data.arrays import evenly_spaced
from pacjax.families.model.trace import Model, likelihood_site, run_model
from pacjax.families.model.whitening.rules import Limit, Noise
from pacjax.tracing.program import Program, afresh, own_copy, uses_first

_NUM_PROBE_ROWS = 7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hypotheses:
    """A prior as the law of ``scores(z, ·)`` for standard normal z."""

    score_row: Program
    site_values: Program
    params: dict[str, Any]
    centre: Any
    scale: Any
    """The model's own noise is ``centre + scale * z``; learning a prior moves both."""

    @property
    def num_noise(self) -> int:
        return self.centre.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.centre.dtype

    @property
    def score_shape(self) -> tuple[int, ...]:
        return self.score_row.outputs.shape

    def scores(self, z: Array, x: Array) -> Array:
        """Shape (particles, rows), or (particles, rows, classes)."""
        return self.score_row.for_all_pairs(self.params, self.centre + self.scale * z, x)

    def sites(self, z: Array) -> dict[str, Array]:
        return jax.vmap(lambda one: self.site_values(self.params, one))(
            self.centre + self.scale * z
        )


@dataclasses.dataclass(frozen=True)
class Compiled:
    hypotheses: Hypotheses
    constraints: dict[str, Any]
    """The constraint on each ``numpyro.param``."""
    unsampled: tuple[str, ...]
    """Weights of random modules that have no prior."""
    likelihood: str | None
    """The site whose logits are the scores, if the model does not return them."""
    limits: tuple[Limit, ...]


def compile_model(model: Model, x: np.ndarray, *, check_key: bool = True) -> Compiled:
    """Freeze ``model`` for rows like those of ``x``, which is already in the working precision."""
    blank = np.ones((1, *x.shape[1:]), x.dtype)
    probe = x[evenly_spaced(len(x), _NUM_PROBE_ROWS)]
    with afresh():
        likelihood, shapes, has_params, noise = _outline(model, probe)
        _check_shapes(shapes, _outline(model, probe[:2], likelihood).shapes)
    # Initial values come from a blank row, so that none can be a statistic of the sample.
    sites = run_model(model, jnp.asarray(blank), likelihood=likelihood).sites if has_params else {}
    declared = {name: site for name, site in sites.items() if site["type"] == "param"}
    values = {name: site["value"] for name, site in declared.items()}
    params = {n: jax.tree.map(lambda a: own_copy(jnp.asarray(a)), v) for n, v in values.items()}
    zeros = np.zeros(noise.size, jnp.result_type(float))

    def score_row(params: Any, noise: Array, row: Array) -> Array:
        return as_scores(run_model(model, row[None], noise, params, likelihood).returned, 1)[0]

    def site_values(params: Any, noise: Array) -> dict[str, Array]:
        sites = run_model(model, jnp.asarray(blank), noise, params, likelihood).sites
        return {name: sites[name]["value"] for name in shapes}

    try:
        if check_key:
            _check_key_unused(model, likelihood, (params, zeros, blank))
        scores = Program.of(score_row, params, zeros, blank[0])
        programs = scores, Program.of(site_values, params, zeros)
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(
            "The model calls numpyro.sample inside jax.jit, jax.vmap or a JAX loop, where NumPyro "
            "cannot record it. Sample outside and pass the value in."
        ) from error
    if noise.size == 0:
        raise ValueError(
            "The model has no sample site, so it is one classifier and not a prior. "
            "Draw its weights with numpyro.sample."
        )
    return Compiled(
        Hypotheses(*programs, params, zeros, zeros + 1),
        {n: site["kwargs"].get("constraint", constraints.real) for n, site in declared.items()},
        _unsampled(params, list(shapes)),
        likelihood,
        tuple(noise.limits),
    )


class _Outline(NamedTuple):
    likelihood: str | None
    shapes: dict[str, tuple[int, ...]]
    """Of the sample sites."""
    has_params: bool
    noise: Noise


def _outline(model: Model, x: np.ndarray, likelihood: str | None = None) -> _Outline:
    found: list[_Outline] = []

    def look(rows: Array) -> None:
        done = run_model(model, rows, likelihood=likelihood)
        name = likelihood or likelihood_site(model, done)
        if name != likelihood:
            done = run_model(model, rows, likelihood=name)
        as_scores(done.returned, len(x))
        sites = done.sites.items()
        shapes = {n: jnp.shape(site["value"]) for n, site in sites if site["type"] == "sample"}
        has_params = any(site["type"] == "param" for _, site in sites)
        found.append(_Outline(name, shapes, has_params, done.noise))

    try:
        jax.eval_shape(look, x)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "JAX cannot trace the model: it applies NumPy, a Python `if` or a boolean index to x "
            "or to a sampled value. Use jax.numpy and jnp.where instead."
        ) from error
    return found[0]


def as_scores(returned: Any, num_rows: int) -> Array:
    if not isinstance(returned, jax.Array | np.ndarray):
        raise ValueError(
            "The model must return an array of scores, or end in a Bernoulli or Categorical "
            f"site, but it returned {type(returned).__name__}."
        )
    scores = jnp.asarray(returned, float)
    if num_rows == 1 and (scores.ndim == 0 or len(scores) != 1):
        scores = scores[None]  # squeeze() in the model took the axis of rows
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if scores.ndim not in (1, 2) or len(scores) != num_rows:
        raise ValueError(
            f"For {num_rows} rows the model gave scores of shape {returned.shape}. "
            f"It must give ({num_rows},) for two classes or ({num_rows}, classes)."
        )
    return scores


def _check_shapes(first: dict[Any, Any], second: dict[Any, Any]) -> None:
    for name in [*first, *second]:
        if first.get(name) != second.get(name):
            raise ValueError(
                f"The site {name!r} changes with the number of rows, so the prior would depend on "
                "the sample. Give it a fixed shape; for one value per row, use priors.gp."
            )


def _check_key_unused(model: Model, likelihood: str | None, examples: tuple[Any, ...]) -> None:
    """Refuse randomness that is not a sample site: it would be drawn once, and then stay fixed."""

    def outputs(key: Array, params: Any, noise: Array, rows: Array) -> Any:
        done = run_model(model, rows, noise, params, likelihood, key)
        return done.returned, [s["value"] for s in done.sites.values() if s["type"] == "sample"]

    if uses_first(outputs, jax.eval_shape(jax.random.key, 0), *examples):
        raise ValueError(
            "The model draws random numbers that are not sample sites: under handlers.block, or "
            "from numpyro.prng_key(), as dropout does. They would be missing from the prior and "
            "from result.samples. Draw them with numpyro.sample, or use a fixed jax.random.key."
        )


def _unsampled(params: dict[str, Any], sample_names: list[str]) -> tuple[str, ...]:
    names = []
    for name, value in params.items():
        module, marker, _ = name.partition("$params")
        for path, _leaf in jax.tree.leaves_with_path(value) if marker else []:
            dotted = jax.tree_util.keystr(path, simple=True, separator=".")
            spellings = (dotted, jax.tree_util.keystr(path)[1:])
            if not any(n.startswith(module) and n.endswith(spellings) for n in sample_names):
                names.append(f"{module}/{dotted}")
    return tuple(names)


def check_finite(num_non_finite: int, size: int, num_draws: int) -> None:
    if num_non_finite:
        raise ValueError(
            f"The model gave {num_non_finite} non-finite scores (NaN or inf) in {size}, on "
            f"{num_draws} draws from its prior. Look for a sqrt, log or division whose argument "
            "the prior lets leave its domain, and constrain that site."
        )
