"""The site that a model ends in, read as scores. Its density is never used."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from pacjax.families.model.whitening.rules import Rules

BINOMIAL = (dist.BinomialLogits, dist.BinomialProbs)
_TWO = (dist.BernoulliLogits, dist.BernoulliProbs, *BINOMIAL)
_MANY = (dist.CategoricalLogits, dist.CategoricalProbs)
CLASSES = _TWO + _MANY
CENTRED = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic)
KNOWN = "Bernoulli, Binomial with one trial, Categorical, OrderedLogistic or, with loss=, Normal"
_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def layers(fn: Any) -> list[Any]:
    """A distribution and those that it is built on, outermost first."""
    inner = getattr(fn, "base_dist", None)
    return [fn] if inner is None else [fn, *layers(inner)]


def unwrapped(fn: Any) -> Any:
    return next(layer for layer in layers(fn) if not isinstance(layer, _WRAPPERS))


def _log(probs: Array) -> Array:
    """A chance that has underflowed gets a finite score, and no infinite gradient."""
    floats = jnp.finfo(probs.dtype)
    least = float(floats.tiny) / float(floats.eps) ** 2
    return jnp.log(jnp.where(jnp.abs(probs) < least, least, probs))


def _ordinal(law: Any) -> Array:
    """σ(b) − σ(a) = σ(b)·σ(−a)·(1 − exp(a − b)), which does not cancel in the tails."""
    cuts = jnp.asarray(law.cutpoints, float)
    gaps = cuts - jnp.asarray(law.predictor)[..., None]

    def pad(values: Array, before: int, after: int) -> Array:
        return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)])

    widths = pad(_log(-jnp.expm1(-jnp.diff(cuts))), 1, 1)
    return pad(jax.nn.log_sigmoid(gaps), 0, 1) + pad(jax.nn.log_sigmoid(-gaps), 1, 0) + widths


def scores_of(fn: Any, num_rows: int, rules: Rules) -> Array:
    law = unwrapped(fn)
    if isinstance(law, CENTRED):
        scores = law.loc
    elif rules == Rules.FORMAT_1 or not isinstance(law, dist.CategoricalProbs):
        scores = law.logits
    elif isinstance(law, dist.OrderedLogistic):
        scores = _ordinal(law)
    else:
        scores = _log(jnp.asarray(law.probs, float))
    own = jnp.shape(scores)[-1:] if isinstance(law, _MANY) else ()
    if num_rows > 1 and jnp.shape(scores) in (own, (1, *own)):  # the same for every row
        return jnp.broadcast_to(scores, (num_rows, *own))
    return jnp.asarray(scores) if jnp.isscalar(scores) else scores
