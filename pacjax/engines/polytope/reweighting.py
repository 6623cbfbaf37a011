"""One run: the twisted sampler, then exact reweighting to the target.

A singular covariance is sampled with a little noise added. That is a proposal and not jitter:
scores without the noise are drawn given those with it, and the weights are divided by the very
potential that the noise implies, so the particles are properly weighted for the prior as it is.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from pacjax.engines.contract import Run, Target
from pacjax.engines.polytope import sampler
from pacjax.engines.polytope.cavities import Cavities
from pacjax.families.process.ep import Sites
from pacjax.families.process.latent import Latent
from pacjax.families.process.matrices import cholesky, row_scales
from pacjax.progress.bar import Tick

_RESAMPLE_BELOW = 0.5


class Recipe(NamedTuple):
    """All that the pilot chooses."""

    target: Target
    price: float
    """Nats for an error, while sampling."""
    blur: float
    """The noise added while sampling, in each score's standard deviations."""
    sites: Sites
    order: np.ndarray
    cavities: Cavities | None = None
    """Of the fit that gave the sites. No run reads them."""


class Prepared(NamedTuple):
    recipe: Recipe
    latent: Latent
    proposal: sampler.Proposal
    regression: np.ndarray | None
    """With blur: the Cholesky factor of a particle's precision given the noisy scores."""


class Outcome(NamedTuple):
    run: Run
    errors: np.ndarray
    """Of the run's particles."""
    variance: float
    """Of ln Ẑ, as far as the weights show it."""
    share: float
    """The effective share of the particles that the last reweighting left."""
    mean_errors: float
    fewest_errors: float
    """Both before that reweighting."""


def prepare(latent: Latent, recipe: Recipe) -> Prepared:
    problem = latent.blurred(recipe.blur)
    proposal = sampler.propose(problem, recipe.sites, recipe.price, recipe.order)
    if recipe.blur == 0:
        return Prepared(recipe, latent, proposal, None)
    factor, widths = latent.factor, np.sqrt(np.asarray(problem.noise))[:, None]
    precision = np.eye(len(factor.pivots), order="F")
    for rows, part in ((factor.pivots, factor.lower), (factor.dependents, factor.rest)):
        scaled = part / widths[rows]
        precision += scaled.T @ scaled
    return Prepared(recipe, latent, proposal, cholesky(precision))


def _particles(
    prepared: Prepared, noise: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Particles for the sampler's noise, their errors, and ln of the potential it sampled."""
    latent, values = prepared.latent, prepared.proposal.values(noise)
    factor, signs = latent.factor, latent.signs[:, None]
    log_floors, gaps = -prepared.recipe.price * latent.costs[:, None], values - latent.mean[:, None]
    if prepared.regression is None:
        log_potential = np.where(signs * values > 0, 0, log_floors).sum(axis=0)
        return factor.whiten(gaps[factor.pivots]), latent.errors(values), log_potential
    # Matheron's rule, written in the particle's own space.
    widths = prepared.recipe.blur * row_scales(latent.cov)[:, None]
    pull = factor.transpose_times((gaps / widths + rng.normal(size=gaps.shape)) / widths)
    pull += rng.normal(size=pull.shape)
    particles = linalg.cho_solve((prepared.regression, True), pull, check_finite=False)
    scores = latent.scores(particles)
    with np.errstate(divide="ignore"):
        rises = np.log(-np.expm1(log_floors)) + special.log_ndtr(signs * scores / widths)
    return particles, latent.errors(scores), np.logaddexp(log_floors, rises).sum(axis=0)


def run(
    prepared: Prepared, num_particles: int, num_kept: int, rng: np.random.Generator, tick: Tick
) -> Outcome:
    target, blur = prepared.recipe.target, prepared.recipe.blur
    sample = sampler.draw(prepared.proposal, num_particles, rng, tick, _RESAMPLE_BELOW)
    noise, log_weights, path, variance = sample
    reweighted = target.kind == "tolerance set" or (blur > 0 and target.kind != "probit")
    if not reweighted:  # the weights are final, so only the kept particles need their scores
        noise = noise[:, sampler.pick(log_weights, num_kept, rng)]
        log_weights = np.full(num_kept, path[-1] - math.log(num_kept))
    particles, errors, log_sampled = _particles(prepared, noise, rng)
    seen = float(special.softmax(log_weights) @ errors), float(errors.min())

    log_potential = -target.value * errors if target.kind == "gibbs" else log_sampled
    if target.is_set:
        log_potential = np.where(errors <= target.value, 0.0, -np.inf)
    alive = np.isfinite(log_potential) & np.isfinite(log_sampled)
    log_potential = np.where(alive, log_potential, 0)
    log_weights = np.where(alive, log_weights - np.where(alive, log_sampled, 0), -np.inf)
    log_mass, share = sampler.summarise(log_weights + log_potential)
    if reweighted:
        variance += (1 / share - 1) / num_particles
        kept = np.zeros(num_kept, int)
        if alive.any():
            kept = sampler.pick(log_weights + log_potential, num_kept, rng)
        particles, errors, log_potential = particles[:, kept], errors[kept], log_potential[kept]
        log_weights = log_mass - math.log(num_kept) - log_potential
    done = Run(particles.T.copy(), log_weights, log_potential, np.append(path, log_mass))
    return Outcome(done, errors, variance, share if alive.any() else 0.0, *seen)
