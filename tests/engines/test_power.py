"""Proper weighting, tested where a mistake shows. Plain coverage is too slack to see one.

The version spaces of all labelings of three rows partition the prior, so their estimated masses
must add up to 1 on average, however starved the sampler. |z| < 5 has a false-alarm rate of 6e-7.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from piloting import make_engine

import pacjax
from pacjax import priors
from pacjax.certificate.ensemble import pooled_log_weights
from pacjax.data.arrays import Rows
from pacjax.data.randomness import RUNS, generator, key
from pacjax.engines.anneal import Anneal, frames, jumps, moves, stages
from pacjax.engines.anneal.potential import Potential, Terrain, energy, evaluate
from pacjax.engines.anneal.run import run
from pacjax.engines.contract import Goal
from pacjax.engines.gaussian import GaussianEngine
from pacjax.engines.gaussian.posterior import Posterior
from pacjax.engines.polytope.direct import Direct
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.model.hypotheses import compile_model
from pacjax.tracing.compiled import Shared

ANGLES = np.radians([0, 50, 110])
X = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]).astype(np.float32)
LABELINGS = list(itertools.product((0, 1), repeat=3))
SEPARABLE = [labels for labels in LABELINGS if labels not in [(0, 1, 0), (1, 0, 1)]]
NUM_REPEATS, NUM_RUNS = 6000, 2
PLANE = priors.linear(intercept=False)


def hard_outputs(x):
    return jnp.sign(x @ numpyro.sample("w", dist.Normal().expand([2]).to_event(1)))


def mixed(x):
    """Its variables are a sign, two weights and a scale."""
    sign = jnp.sign(numpyro.sample("sign", dist.Normal()))
    w = numpyro.sample("w", dist.Normal().expand([2]).to_event(1))
    return sign * (x @ w) * numpyro.sample("scale", dist.LogNormal(0, 2))


def as_plane(prior, z):
    return np.sign(z[:, :1]) * z[:, 1:3] if prior is mixed else z


def rows_of(labels):
    index = np.array(labels, np.int32)
    return Rows(X, index, index)


@functools.cache
def starved_plan(labels, limit, prior=PLANE):
    """The pilot's own schedule, cut to two particles, three stages and two passes."""
    engine = make_engine(Anneal, prior, X, labels, effort=1e-9)
    (plan,) = engine.pilot(Goal(limit)).freeze().run_together.args
    first, *path = plan.legs[: -plan.num_passes]
    middle = path[len(path) // 4] if path else plan.legs[-1]
    stay = middle._replace(start=middle.end, num_stages=1)
    legs = (first, middle._replace(start=first.end, num_stages=3), stay, stay)
    return plan._replace(legs=legs, num_particles=2, num_passes=2, num_draws=2)


def runs_of(plan, labels, num_repeats=NUM_REPEATS):
    rng = generator(LABELINGS.index(labels), RUNS)  # one stream, which the runs take turns at
    return run(plan, [rng] * (num_repeats * NUM_RUNS), lambda: None)


def masses(runs, labels, limit=0):
    """Each run's Σ ω·1{at most ``limit`` errors}, as a share of a pool of `NUM_RUNS`."""
    scores = np.stack([one.particles for one in runs]) @ X.T
    inside = (scores * (2 * np.array(labels) - 1) <= 0).sum(axis=2) <= limit
    each = np.exp(pooled_log_weights(runs, inside)).sum(axis=1)
    return each.reshape(-1, NUM_RUNS) * len(runs) / NUM_RUNS


def z_score(totals, truth=1):
    return (np.mean(totals) - truth) / np.std(totals) * math.sqrt(len(totals))


@functools.cache
def version_space_masses():
    return np.array([masses(runs_of(starved_plan(y, 0), y), y) for y in SEPARABLE])


@pytest.mark.slow
def test_version_spaces_fill_the_prior():
    totals = version_space_masses().sum(axis=(0, 2))
    assert abs(z_score(totals)) < 5
    assert z_score(1.04 * totals) > 5


@pytest.mark.slow
def test_dropping_dead_runs_would_be_seen():
    each = version_space_masses()
    num_live = np.maximum((each > 0).sum(axis=2), 1)
    assert z_score((each.sum(axis=2) * NUM_RUNS / num_live).sum(axis=0)) > 5


@pytest.mark.slow
def test_not_dividing_by_the_number_of_runs_would_be_seen():
    assert z_score(NUM_RUNS * version_space_masses().sum(axis=(0, 2))) > 5


@pytest.mark.slow
def test_adapting_the_step_size_would_be_seen(monkeypatch):
    move = moves.hamiltonian_move

    def adapted(terrain, potential, steer, frame, walkers, *rest):
        """Shorter steps the nearer the population is to the target."""
        frame = frame._replace(steps=frame.steps * walkers.fit.total_loss.mean() / 2)
        return move(terrain, potential, steer, frame, walkers, *rest)

    plans, together = {y: starved_plan(y, 0) for y in SEPARABLE}, stages.advance_together.function
    monkeypatch.setattr(moves, "hamiltonian_move", adapted)
    monkeypatch.setattr(stages, "advance_together", Shared(lambda *args: together(*args)))
    totals = sum(masses(runs_of(plans[y], y), y).sum(axis=1) for y in SEPARABLE)
    assert abs(z_score(totals)) > 5


@pytest.mark.slow
def test_adapting_the_stopping_point_would_be_seen():
    """Stop at the prior if it already holds a particle that agrees."""
    totals = 0
    for labels, late in zip(SEPARABLE, version_space_masses(), strict=True):
        plan = starved_plan(labels, 0)
        early = masses(runs_of(plan._replace(legs=plan.legs[:1] * 3), labels), labels)
        totals += np.where(early > 0, early, late).sum(axis=1)
    assert z_score(totals) > 5


@pytest.mark.parametrize(
    ("tolerance", "prior", "inflation"),
    [(None, PLANE, 1.15), (1.0, PLANE, 1.05), (None, hard_outputs, 1.15), (None, mixed, 1.15)],
    ids=["gibbs", "tolerance set", "jumps", "both kinds of move, and a random scale"],
)
@pytest.mark.slow
def test_soft_targets(tolerance, prior, inflation):
    """Each hypothesis has at most one error on four of the eight labelings.

    One repeat's relative deviation is 0.95, 0.16 and 0.98. The inflated totals thus have a mean z
    of 10.6, 23 and 10.3, and fall under 5 with a chance below 1e-7.
    """
    proper, wrong_sign = 0, 0
    for labels in LABELINGS:
        runs = runs_of(starved_plan(labels, tolerance, prior), labels, NUM_REPEATS // 2)
        runs = [one._replace(particles=as_plane(prior, one.particles)) for one in runs]
        proper += masses(runs, labels, 1).sum(axis=1)
        flipped = [r._replace(log_weights=r.log_weights + 2 * r.log_potential) for r in runs]
        wrong_sign += masses(flipped, labels, 1).sum(axis=1)
    assert abs(z_score(proper, 4)) < 5
    assert z_score(inflation * proper, 4) > 5
    if tolerance is None:
        assert z_score(wrong_sign, 4) < -5


@pytest.mark.slow
def test_the_direct_sampler():
    totals = 0
    for number, labels in enumerate(SEPARABLE):
        polytope = make_engine(Direct, PLANE, X, labels).find(Goal(0))[0]._replace(num_draws=1)
        runs = [polytope.run(key(number, RUNS, k), lambda: None) for k in range(1000)]
        totals += masses(runs, labels).sum(axis=1)
    assert abs(z_score(totals)) < 5
    assert z_score(1.05 * totals) > 5


@pytest.mark.slow
def test_the_direct_sampler_pays_for_the_draws_that_it_rejects():
    """The first of six weights is positive and the largest in size: ten walls, a mass of 1/12."""
    x = np.float32(np.column_stack([np.ones(10), np.vstack([np.eye(5), -np.eye(5)])]))
    polytope = make_engine(Direct, PLANE, x, np.ones(10)).find(Goal(0))[0]._replace(num_draws=4)
    assert len(polytope.cuts.draw(1000, generator(0))[0]) < 900
    runs = [polytope.run(key(0, RUNS, k), lambda: None) for k in range(3000)]
    totals = np.array([np.exp(one.log_weights).sum() for one in runs])
    assert abs(z_score(totals, 1 / 12)) < 5 < z_score(1.1 * totals, 1 / 12)
    assert all((one.particles @ x.T > 0).all() for one in runs if np.isfinite(one.log_weights[0]))


@pytest.mark.parametrize("num_dims", [8, 300], ids=["a full frame", "a low-rank frame"])
@pytest.mark.slow
def test_hamiltonian_moves_keep_their_target(num_dims):
    """For z from the prior, moves must not change the mean of φ(z)·g, whatever g is."""
    rng, size = np.random.default_rng(0), 8000
    turn = np.linalg.qr(rng.normal(size=(num_dims, frames.rank(num_dims))))[0].astype(np.float32)
    frame = frames.Stiffness.of_prior(turn).frame(0.3)
    frame.steps[:3] = 0.5, 0.9, 0.1
    x, potential = X @ turn[:, :2].T, Potential(1.0, 1.0, 0.5)
    model = ModelClassifiers(compile_model(priors.linear(intercept=False), x).hypotheses)
    terrain = Terrain.of(model, rows_of((1, 1, 0))._replace(x=x))

    @jax.jit
    def move(steer, position, momentum, normals, dice):
        def once(walkers, own):
            return moves.hamiltonian_move(terrain, potential, steer, frame, walkers, *own)[:2]

        fit = evaluate(terrain, z := frame.variables(position))
        before = moves.Walkers(position, momentum, z[:, :0], fit, energy(terrain, potential, fit))
        after, chance = jax.lax.scan(once, before, (normals, dice))
        return z, jnp.exp(-before.energy), frame.variables(after.position), chance

    normals = rng.standard_normal((14, size, len(frame.steps)), np.float32)  # a small bias adds up
    dice = rng.random((12, 2, size), np.float32)
    # Moves that nothing steers run into the walls, which shows what a refusal does.
    for steer in (potential, Potential()):
        start, weights, end, chance = jax.device_get(move(steer, *normals[:2], normals[2:], dice))
        assert abs(z_score((start**2).mean(axis=1))) < 5
        assert abs(z_score(np.square(start @ turn).mean(axis=1))) < 5
        for g in (lambda z: z @ turn[:, :4], lambda z: (z @ turn[:, :4]) ** 2, np.square):
            changes = (g(end) - g(start)).T
            for change in changes if len(changes) == 4 else [changes.sum(axis=0)]:
                assert abs(z_score(weights * change, 0)) < 5
        assert 0.5 < chance.mean() < 0.99


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.slow
def test_jumps_keep_their_target(guided):
    """The same, under lopsided guides with empty bins, and for particles outside of their range."""
    rng, size = np.random.default_rng(0), 40_000
    model = ModelClassifiers(compile_model(hard_outputs, X).hypotheses)
    terrain, potential = Terrain.of(model, rows_of((1, 1, 0))), Potential(1.0, 1.0, 0.5)
    guide = jumps.histograms(rng.normal([1, -0.5], [0.5, 2], (50, 2)), np.full(50, 1 / 50))
    guide = jumps.blend(guide, guide * (np.arange(guide.shape[1]) % 5 > 0), 1.0)
    assert (guide.sum(axis=1) == 1).all() and not guide.all()
    frame = frames.Stiffness.of_prior(np.zeros((0, 0), np.float32)).frame(1.0)
    other = jumps.histograms(rng.normal([-1, 1], 0.3, (50, 2)), np.full(50, 1 / 50))
    frame = frame._replace(guide=np.stack([guide, other]) if guided else None)

    @jax.jit
    def move(z, dice):
        def once(walkers, own):
            return jumps.jump(terrain, potential, frame, walkers, own), None

        fit = evaluate(terrain, z)
        before = moves.Walkers(z[:, :0], z[:, :0], z, fit, energy(terrain, potential, fit))
        return jnp.exp(-before.energy), jax.lax.scan(once, before, dice)[0].flat

    normals, *others = ((24, *shape) for shape in jumps.JumpDice.shapes(size, 2))
    dice = [rng.standard_normal(normals, "f"), *(rng.random(shape, "f") for shape in others)]
    start = rng.standard_normal((size, 2), "f")
    start[0] = 5, -5

    def share_moved(dice):
        weights, end = jax.device_get(move(start, jumps.JumpDice(*dice)))
        for g in (np.sign, np.abs, lambda z: z, lambda z: np.floor(16 * z) % 5):
            for change in (g(end) - g(start)).T:
                assert abs(z_score(weights * change, 0)) < 5
        assert np.isfinite(end).all()
        return (end != start).mean()

    assert share_moved([part[:3] for part in dice]) > 0.8
    # Each stage's first jump alone, since blind ones would mend what a faulty guided one had done.
    # No guided jump leaves an empty bin, and a fifth of the particles start in one.
    assert share_moved([dice[0][:, :1], dice[1][:, :1], dice[2]]) > (0.7 if guided else 0.9)


def trivariate_orthant(cov):
    correlations = (cov / np.sqrt(np.outer(*[np.diag(cov)] * 2)))[np.triu_indices(3, 1)]
    return 1 / 8 + np.arcsin(correlations).sum() / (4 * np.pi)


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        (None, {"tolerance": 0}),
        (None, {"tolerance": 0.4}),
        (None, {"method": "variational", "optimizer": optax.rmsprop(0.02)}),
        (None, {"method": "variational"}),
        (0.2, {"tolerance": 0}),
        (0.2, {"tolerance": 0.4}),
    ],
    ids=["direct", "annealed", "variational", "gaussian", "process", "process, tolerance set"],
)
@pytest.mark.slow
def test_the_weights_that_reach_the_certificate(noise, options):
    """From `analyze` to the result, so that no step after a sampler can inflate them."""
    prior = (
        priors.gp(lambda a, b: a @ b.T, noise=noise) if noise else priors.linear(intercept=False)
    )
    result = pacjax.analyze(prior, X, np.ones(3), effort=0.1, **options).extend(100)
    agreeing = np.exp(result._draws.log_weights) * (result._draws.stats["train_loss"] == 0)
    each = result.num_runs * agreeing.reshape(result.num_runs, -1).sum(axis=1)
    truth = trivariate_orthant(np.float64(X @ X.T) + (noise or 0) * np.eye(3))
    assert abs(z_score(each, truth)) < 5 < z_score(1.2 * each, truth)


def picker_of(plan):
    (cell,) = plan.run.__closure__
    return cell.cell_contents


@pytest.mark.parametrize("price", [0.0, 2.0])
@pytest.mark.slow
def test_the_gaussian_pays_for_the_draws_that_it_leaves_out(price):
    """However they are picked, the kept draws of a labeling weigh what the prior gives it."""
    plan = make_engine(GaussianEngine, PLANE, X, np.ones(3), effort=0.05).pilot(Goal(None)).freeze()
    picker = picker_of(plan)._replace(price=price)
    runs = [picker.run(generator(0, RUNS, k)) for k in range(2000)]
    assert picker.num_draws == 4 * len(runs[0].particles)
    for labels, degrees in [((1, 1, 1), 70), ((1, 1, 0), 60), ((0, 1, 1), 50)]:
        totals = masses(runs, labels).sum(axis=1)
        assert abs(z_score(totals, degrees / 360)) < 5 < z_score(1.3 * totals, degrees / 360)


@pytest.mark.parametrize(
    ("prior", "num_classes", "share"),
    [
        (priors.rbf(noise=0.5), 3, 1),
        (priors.tables()["smooth"], 2, 1 / 8),
        (priors.tables()["sparse"], 2, 1 / 6),
    ],
    ids=["three classes", "one of eight members", "one column of one"],
)
@pytest.mark.slow
def test_inducing_values_weigh_what_their_member_has(prior, num_classes, share):
    """By symmetry the prior gets a row right with the chance 1/classes.

    The fit is widened first. A narrow one gives weights with tails too heavy for a test.
    """
    x, y = np.arange(6.0)[:, None], np.arange(6) % num_classes
    origin = pacjax.analyze(prior, x, y, effort=0.1)._making.origin
    fit = (picker := picker_of(origin.plan)).posterior
    picker = picker._replace(
        posterior=Posterior(fit.mean / 2, np.eye(len(fit.root)), fit.tail**0, 0)
    )
    runs = [picker.run(generator(0, RUNS, k)) for k in range(600)]
    particles = np.concatenate([one.particles for one in runs])
    right = 1 - origin.family.classifiers.evaluate(particles, origin.study.rows).totals / len(
        origin.study.rows.x
    )
    each = (np.exp([one.log_weights for one in runs]) * right.reshape(600, -1)).sum(axis=1)
    truth = share / num_classes
    assert abs(z_score(each, truth)) < 5 < z_score(1.15 * each, truth)
