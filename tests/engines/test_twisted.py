"""The weights are proper however poor the sites. Each check has false-alarm rate under 1e-5."""

import itertools
import math

import numpy as np
import pytest
from datasets import equicorrelated

from pacjax.engines.contract import Target
from pacjax.engines.polytope import sampler
from pacjax.engines.polytope.reweighting import Recipe, prepare, run
from pacjax.families.process.ep import Propagation, Sites
from pacjax.families.process.latent import Latent

ANGLES = np.radians([0, 50, 110])
SINGULAR = np.cos(ANGLES[:, None] - ANGLES)
REGULAR = SINGULAR + 0.2 * np.eye(3)


def latent_of(cov, index, mean=0.0):
    size = len(cov)
    return Latent.of(np.asfortranarray(cov), np.zeros(size) + mean, np.arange(size), index, "cov")


def z_score(values, truth):
    return (np.mean(values) - truth) / np.std(values) * math.sqrt(len(values))


@pytest.mark.parametrize(
    ("cov", "target", "price", "blur"),
    [
        (REGULAR, Target("version space"), math.inf, 0.0),
        (REGULAR, Target("gibbs", 1.5), 1.5, 0.0),
        (REGULAR, Target("tolerance set", 1), 2.0, 0.0),
        (SINGULAR, Target("version space"), math.inf, 0.4),
        (SINGULAR, Target("probit", 0.4), math.inf, 0.4),
        (SINGULAR, Target("probit", 0.4), 1.5, 0.4),
        (SINGULAR, Target("gibbs", 1.5), 1.5, 0.4),
    ],
    ids=["hard", "gibbs", "tolerance", "blurred", "probit", "floored probit", "blurred gibbs"],
)
@pytest.mark.slow
def test_the_version_spaces_of_all_labelings_fill_the_prior(cov, target, price, blur):
    """Two particles and random sites. The same runs show that the test sees each mistake."""
    rng, num_repeats = np.random.default_rng(0), 250
    proper, without_potential, without_dead = np.zeros((3, num_repeats))
    for labels in itertools.product((0, 1), repeat=3):
        latent = latent_of(cov, np.array(labels), np.array([0.3, 0.0, -0.2]))
        sites = Sites(0.3 * rng.normal(size=3), rng.uniform(0.05, 0.4, 3))
        plan = prepare(latent, Recipe(target, price, blur, sites, rng.permutation(3)))
        runs = [run(plan, 2, 2, rng, lambda: None).run for _ in range(num_repeats)]
        particles, log_weights, log_potential, _ = map(np.stack, zip(*runs, strict=True))
        scores = latent.scores(particles.reshape(2 * num_repeats, -1).T)
        agrees = (latent.errors(scores) == 0).reshape(num_repeats, 2)
        masses = (np.exp(log_weights) * agrees).sum(axis=1)
        proper += masses
        without_potential += (np.exp(log_weights + log_potential) * agrees).sum(axis=1)
        without_dead += masses / max(np.isfinite(log_weights).any(axis=1).mean(), 1e-9)
    assert abs(z_score(proper, 1)) < 4.5
    assert z_score(proper * 1.15, 1) > 4.5
    if target.kind == "probit":
        assert z_score(without_potential, 1) < -4.5
    if target.kind == "version space" and blur:
        assert z_score(without_dead, 1) > 4.5


@pytest.mark.parametrize("strength", [0.0, 0.3, 2.0])
@pytest.mark.slow
def test_unbiased_through_resampling_and_blocks(strength, monkeypatch):
    monkeypatch.setattr(sampler, "_BLOCK", 5)
    monkeypatch.setattr(sampler, "_STRIDE", 2)
    rng, size = np.random.default_rng(1), 12
    problem = latent_of(equicorrelated(size, 0.5), np.ones(size)).blurred(0.0)
    sites = Sites(*(strength * rng.uniform(0, 0.2, (2, size))))
    proposal = sampler.propose(problem, sites, math.inf, rng.permutation(size))
    masses = [
        math.exp(sampler.draw(proposal, 4, rng, lambda: None, 0.9).path[-1]) for _ in range(700)
    ]
    assert abs(z_score(masses, 1 / (size + 1))) < 4.5
    assert np.std(masses) / math.sqrt(700) < 0.04 / (size + 1)


@pytest.mark.parametrize("blur", [0.0, 0.5])
def test_the_proposal_is_the_prior_times_the_sites(blur):
    rng, size = np.random.default_rng(2), 601  # more than one block, and odd
    root = rng.normal(size=(size, size)) / 20
    cov, mean = root @ root.T + 0.1 * np.eye(size), rng.normal(size=size)
    problem = latent_of(cov, rng.integers(2, size=size), mean).blurred(blur)
    cov = cov + blur**2 * np.diag(np.diag(cov))  # each row's own noise, in any order of drawing
    sites = Sites(rng.normal(size=size), rng.uniform(0, 3, size))
    proposal = sampler.propose(problem, sites, math.inf, rng.permutation(size))
    centre = proposal.values(np.zeros((size, 1)))
    factor, inner = proposal.values(np.eye(size)) - centre, np.eye(size) + cov * sites.precisions
    np.testing.assert_allclose(centre[:, 0], mean + cov @ sites.slopes, atol=1e-10)
    np.testing.assert_allclose(factor @ factor.T, np.linalg.solve(inner, cov), atol=1e-10)
    log_norm = -(sites.slopes @ cov @ sites.slopes + np.linalg.slogdet(inner)[1]) / 2
    assert proposal.log_norm == pytest.approx(log_norm, abs=1e-8)


def test_ep_is_the_same_in_float32_and_through_a_thin_factor():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(450, 6))
    thin = latent_of(x @ x.T, x[:, 0] > 0).blurred(0.3)
    assert thin.root.shape == (450, 6)
    fits = [Propagation(problem, 0.1) for problem in (thin, thin._replace(root=None))]
    for fit in fits * 8:
        fit.sweep(math.inf)
    assert fits[1].inverse_factor()[0].dtype == np.float32
    assert fits[0].change < 0.01
    assert fits[0].log_mass == pytest.approx(fits[1].log_mass, abs=0.05)


def test_ep_finds_one_fixed_point_with_and_without_refining_the_means():
    x = np.random.default_rng(4).normal(size=(200, 6))
    thin = latent_of(x @ x.T, x[:, 0] > 0).blurred(0.1)
    fits = [Propagation(thin, 0.1), Propagation(thin._replace(cov=None), 200, refine=False)]
    for fit in fits * 40:
        fit.sweep(math.inf)
    assert fits[0].log_mass == pytest.approx(fits[1].log_mass, abs=0.01)
    np.testing.assert_allclose(fits[0].z, fits[1].z, rtol=0.02, atol=0.02)
