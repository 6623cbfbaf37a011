"""What a step of training minimises: a smoothed loss plus a price for each nat of KL."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from pacjax.data.arrays import Rows
from pacjax.families.losses import Loss, margins, row_losses
from pacjax.families.model.hypotheses import Hypotheses
from pacjax.families.model.training import surrogate

LOG_LOSS = 0.01
"""The boundedness at which the surrogate is all but the log loss."""


class Tunable(Protocol):
    """Priors, indexed by settings that are trained along with the Gaussian. A pytree."""

    def at(self, settings: Any) -> Hypotheses: ...


class Fit(NamedTuple):
    """What the optimiser moves: a diagonal Gaussian over a prior's noise, and that prior."""

    mean: Any
    log_sd: Any
    settings: Any


class Controls(NamedTuple):
    """What the host sets between chunks of steps."""

    price: Any
    """Of one nat, in units of the mean loss."""
    width: Any
    """Of the surrogate's ramp, as a share of a typical score."""
    boundedness: Any
    """From `LOG_LOSS` to 1 for a smooth step."""


class Readings(NamedTuple):
    """What a step measured, with the true loss."""

    loss: Any
    kl: Any
    overshoot: Any
    """The mean over rows of how far the margin is below zero, as a share of a typical score."""
    lowest: Any
    highest: Any


class Batch(NamedTuple):
    rows: Rows
    noise: Array
    """(draws, noise)."""
    jitter: Array
    """(jitters, *scores); only a user's loss needs it."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    priors: Tunable
    flat: Any
    """See `Gradients`."""
    differentiable: bool = dataclasses.field(metadata={"static": True})
    loss: Loss | None

    def __call__(self, fit: Fit, batch: Batch, controls: Controls) -> tuple[Array, Readings]:
        rows, sd = batch.rows, jnp.exp(fit.log_sd)
        z = fit.mean + sd * batch.noise
        if self.flat is not None:
            z = jnp.where(self.flat, jax.lax.stop_gradient(z), z)
        prior = (self.priors.at(fit.settings), z)
        hypotheses, z = prior if self.differentiable else jax.lax.stop_gradient(prior)
        scores = hypotheses.scores(z, jnp.asarray(rows.x))
        size, index = surrogate.score_size(scores, rows), jnp.asarray(rows.index)
        width = controls.width * size
        if self.loss is None:
            smooth = surrogate.soft_errors(scores / width, index, controls.boundedness)
        else:
            smooth = surrogate.blurred_losses(scores, rows, self.loss, width, batch.jitter)

        losses = row_losses(jax.lax.stop_gradient(scores), rows, self.loss)
        kl = jnp.sum((fit.mean**2 + sd**2 - 1) / 2 - fit.log_sd)
        value = smooth.mean() + controls.price * kl
        if self.flat is not None:
            value += self._by_density(fit, z, losses.mean(axis=1))
        overshoot = jnp.maximum(-margins(scores, index), 0).mean() / size
        return value, Readings(losses.mean(), kl, overshoot, losses.min(), losses.max())

    def _by_density(self, fit: Fit, z: Array, losses: Array) -> Array:
        """The score-function gradient for flat coordinates, with the other draws as baseline."""
        standard = (jax.lax.stop_gradient(z) - fit.mean) * jnp.exp(-fit.log_sd)
        log_density = jnp.where(self.flat, -(standard**2) / 2 - fit.log_sd, 0).sum(axis=1)
        return (losses - losses.mean()) @ surrogate.only_gradient(log_density) / (len(z) - 1)
