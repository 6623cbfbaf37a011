"""One pass through a user's model, with noise in place of random keys."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.primitives import Messenger

from pacjax.families.model.whitening.rules import Noise, draw
from pacjax.tracing import internals

Model = Callable[..., Any]

_LIKELIHOODS = (
    dist.BernoulliLogits,
    dist.BernoulliProbs,
    dist.CategoricalLogits,
    dist.CategoricalProbs,
)
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


class Pass(NamedTuple):
    returned: Any
    """The model's return value, or its likelihood's logits."""
    sites: dict[str, Any]
    """NumPyro's trace, without the likelihood."""
    noise: Noise


class _Whiten(Messenger):
    """Fills each sample site from the noise, and refuses any that changes the prior's mass."""

    def __init__(self, noise: Noise, likelihood: str | None) -> None:
        super().__init__()
        self.noise, self.likelihood = noise, likelihood

    def process_message(self, msg: dict[str, Any]) -> None:
        name = msg.get("name")
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise ValueError(
                f"The plate {name!r} subsamples. pacjax needs a score for every row: "
                "remove subsample_size."
            )
        if msg["type"] != "sample":
            return
        fn = msg["fn"]
        batch = tuple(msg["kwargs"].get("sample_shape", ())) + fn.batch_shape
        if name == self.likelihood:
            msg["value"] = jnp.zeros(batch + fn.event_shape, int)
            return
        if problem := _mass_problem(msg):
            raise ValueError(
                f"The site {name!r} {problem}, so the prior's total mass is not known to be 1 "
                "and no bound would hold. Write the prior with proper sample sites only."
            )
        if msg["value"] is not None:
            raise ValueError(
                f"The site {name!r} is drawn inside numpyro's scan or cond, or given its value "
                "by a handler. Sample it outside and pass the value in."
            )
        try:
            self.noise.site = msg["name"]
            msg["value"] = draw(fn, batch, self.noise)
        except (NotImplementedError, ImportError) as error:
            raise ValueError(
                f"The site {name!r} has a distribution that NumPyro cannot draw from "
                f"({type(error).__name__}: {error}). Use one that has a sampler."
            ) from error


def _layers(fn: Any) -> list[Any]:
    """A distribution and those that it is built on, outermost first."""
    inner = getattr(fn, "base_dist", None)
    return [fn] if inner is None else [fn, *_layers(inner)]


def _unwrapped(fn: Any) -> Any:
    return next(layer for layer in _layers(fn) if not isinstance(layer, _WRAPPERS))


def _mass_problem(msg: dict[str, Any]) -> str | None:
    layers = _layers(msg["fn"])
    if any(isinstance(layer, dist.Unit) for layer in layers):
        return "is a numpyro.factor"
    if any(isinstance(layer, dist.ImproperUniform) for layer in layers):
        return "is improper"
    if any(isinstance(fn, dist.MaskedDistribution) and internals.is_masked(fn) for fn in layers):
        return "is masked"
    if msg["is_observed"]:
        return "is observed"
    if msg.get("scale") is not None:
        return "has a scaled density"
    return None


def _takes_labels(model: Model) -> tuple[bool, bool]:
    """Whether the model has a second argument, and whether that has no default."""
    try:
        arguments = list(inspect.signature(model).parameters.values())
    except (TypeError, ValueError):
        return False, False
    if len(arguments) < 2 or arguments[1].kind is not inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False, False
    return True, arguments[1].default is inspect.Parameter.empty


def call_model(model: Model, x: Array) -> Any:
    return model(x, None) if _takes_labels(model)[1] else model(x)


def logits_of(likelihood: Any) -> Array:
    return _unwrapped(likelihood).logits


def run_model(
    model: Model,
    x: Array,
    noise: Array | None = None,
    params: dict[str, Any] | None = None,
    likelihood: str | None = None,
    key: Array | int = 0,
) -> Pass:
    """``key`` is for the initial values of params. They are constants, and so part of the prior."""
    source = Noise(noise)
    with (
        handlers.block(),
        numpyro.validation_enabled(False),
        handlers.seed(rng_seed=key),
        handlers.trace() as sites,
        _Whiten(source, likelihood),
        # Module helpers edit their weights' containers in place, so they get copies.
        handlers.substitute(data=jax.tree.map(lambda leaf: leaf, params or {})),
    ):
        returned = call_model(model, x)
    if likelihood is not None:
        returned = logits_of(sites.pop(likelihood)["fn"])
    return Pass(returned, sites, source)


def likelihood_site(model: Model, done: Pass) -> str | None:
    """The name of the Bernoulli or Categorical site that the model ends in, if it does."""
    samples = [site for site in done.sites.values() if site["type"] == "sample"]
    if not samples or not isinstance(_unwrapped(samples[-1]["fn"]), _LIKELIHOODS):
        return None
    last = samples[-1]
    has_rows = jnp.ndim(last["value"]) > 0
    hands_back = done.returned is None or done.returned is last["value"]
    return last["name"] if hands_back or (has_rows and _takes_labels(model)[0]) else None
