"""Other libraries' models and kernels, several labels a row, and the user's settings of JAX."""

import contextlib
import math

import flax.linen as nn
import gpjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import tinygp
from numpyro.contrib.module import random_flax_module
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process import kernels as sklearn_kernels

import pacjax
from pacjax import priors
from pacjax.families.process.moments import Process

I6 = np.eye(6)
Y6 = np.arange(6) % 2
SIX_COINS = -6 * math.log(2)
LINEAR = priors.linear(intercept=False)


def weights(*shape):
    return numpyro.sample("w", dist.Normal().expand(shape).to_event(len(shape)))


class Normalised(nn.Module):
    uses_averages: bool

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(self.uses_averages, use_bias=False, use_scale=False)(x)
        return nn.Dense(1, use_bias=False)(x)


def normalised(uses_averages):
    def model(x):
        options = {"input_shape": (1, 6), "mutable": ["batch_stats"]}
        return random_flax_module("net", Normalised(uses_averages), dist.Normal(), **options)(x)

    return model


def test_batch_normalisation_with_running_averages(tmp_path):
    result = pacjax.analyze(normalised(True), I6, Y6, tolerance=0)
    assert result.log_mass == pytest.approx(SIX_COINS, abs=0.05)
    result.save(tmp_path / "r.nc")
    assert pacjax.load(tmp_path / "r.nc", normalised(True)).predict(I6).tolist() == Y6.tolist()
    with pytest.raises(ValueError, match="depends on other rows"):
        pacjax.analyze(normalised(False), I6, Y6)


def asserts(x):
    assert x.shape[1] == 5
    return x @ weights(5)


def misspells(x):
    return x @ weights(6) + math.sine(1)


@pytest.mark.parametrize(
    ("prior", "cause", "words"),
    [
        (asserts, AssertionError, r"AssertionError"),
        (misspells, AttributeError, "no attribute 'sine'"),
        (lambda x: x @ weights(5), TypeError, "dot_general requires"),
        (priors.gp(lambda a, b: a @ b.T + int("one")), ValueError, "invalid literal"),
    ],
)
def test_an_error_keeps_its_cause_and_gets_no_stray_advice(prior, cause, words):
    with pytest.raises(ValueError, match=words) as caught:
        pacjax.analyze(prior, I6, Y6)
    assert type(caught.value.__cause__) is cause
    assert not any(advice in str(caught.value) for advice in ("number of rows", "dict", "noise="))


def test_an_error_without_words_is_given_its_place():
    def model(x):
        raise AssertionError

    with pytest.raises(ValueError, match=r"in test_as_they_come\.py, line \d+: raise Assertion"):
        pacjax.analyze(model, I6, Y6)


@pytest.mark.parametrize("squash", [jax.nn.sigmoid, lambda s: s > 0])
def test_scores_that_are_never_negative(squash):
    with pytest.raises(ValueError, match="No score of the model is ever negative"):
        pacjax.analyze(lambda x: squash(x @ weights(6)), I6, Y6)


@pytest.mark.slow
def test_unbounded_scores_of_one_sign_get_a_warning():
    result = pacjax.analyze(lambda x: jnp.exp(x @ weights(6) / 99), I6, Y6, effort=0.1)
    assert any("is ever negative" in warning for warning in result.warnings)


KERNELS = {
    "tinygp": lambda: 2 * tinygp.kernels.ExpSquared(1.5),
    "gpjax": lambda: gpjax.kernels.RBF(lengthscale=1.5, variance=2.0),
    "sklearn": lambda: 2 * sklearn_kernels.RBF(1.5),
}


@pytest.mark.parametrize("library", KERNELS)
@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_a_kernel_of_another_library(library, shape):
    x = np.random.default_rng(0).normal(size=shape)
    grams = []
    for prior in (priors.gp(KERNELS[library]()), priors.rbf(1.5, variance=2.0)):
        process = Process(prior.with_own_noise(x), x)
        grams.append(process.gram(process.at(x)))
    np.testing.assert_allclose(*grams, rtol=1e-5)


@pytest.mark.parametrize("library", KERNELS)
def test_a_kernel_given_as_the_prior(library, tmp_path):
    result = pacjax.analyze(KERNELS[library](), 99 * I6, Y6, tolerance=0)
    assert result.log_mass == pytest.approx(SIX_COINS, abs=0.05)
    result.save(tmp_path / "r.nc")
    loaded = pacjax.load(tmp_path / "r.nc", KERNELS[library]())
    assert loaded.predict(99 * I6).tolist() == Y6.tolist()


def test_kernels_with_calls_of_their_own():
    x = np.random.default_rng(0).normal(size=(12, 1))
    features = gpjax.kernels.RFF(base_kernel=gpjax.kernels.RBF(n_dims=1), num_basis_fns=10)
    for kernel, expected in (
        (tinygp.kernels.quasisep.Exp(1.0), np.exp(-np.abs(x - x.T))),
        (features, features.cross_covariance(x, x)),
    ):
        process = Process(priors.gp(kernel).with_own_noise(x), x)
        np.testing.assert_allclose(process.gram(process.at(x)), expected, atol=1e-5)


def test_a_huge_constant_hides_no_other_kernel_from_load(tmp_path):
    def prior(scale):
        return priors.gp(lambda a, b: 1e6 + jnp.exp(-jnp.square(a - b).sum() / scale))

    pacjax.analyze(prior(1.0), I6, np.ones(6), tolerance=0, effort=0.1).save(tmp_path / "r.nc")
    assert pacjax.load(tmp_path / "r.nc", prior(1.0)).predict(I6).all()
    with pytest.raises(ValueError, match="not those of the saved result"):
        pacjax.load(tmp_path / "r.nc", prior(9.0))


def test_a_whole_process_of_another_library_is_asked_for_its_kernel():
    whole = gpjax.gps.Prior(kernel=KERNELS["gpjax"](), mean_function=gpjax.mean_functions.Zero())
    for prior in (whole, GaussianProcessClassifier(KERNELS["sklearn"]())):
        with pytest.raises(TypeError, match=r"priors\.gp\(prior\.kernel\)"):
            pacjax.analyze(prior, I6, Y6)


def hamming(scores, y):
    return ((scores > 0) != y).mean(axis=1)


TWO_LABELS = np.c_[Y6, np.arange(6) < 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "y"),
    [
        (lambda x: x @ weights(6, 2), TWO_LABELS),
        (LINEAR, pd.DataFrame(TWO_LABELS == 1)),
        (priors.rbf(0.01), TWO_LABELS.tolist()),
    ],
)
def test_two_labels_a_row(prior, y, tmp_path):
    result = pacjax.analyze(prior, I6, y, loss=hamming, tolerance=0)
    assert result.log_mass == pytest.approx(2 * SIX_COINS, abs=max(4 * result.log_mass_se, 0.05))
    assert result.log_mass_se < 0.1 and result.baselines["constant_loss"] == pytest.approx(5 / 12)
    np.testing.assert_array_equal(result.predict(I6) > 0, TWO_LABELS)
    result.save(tmp_path / "r.nc")
    assert pacjax.load(tmp_path / "r.nc", prior).predict(I6).shape == (6, 2)
    assert 0 < result.evaluate(I6 + 0.3, y).loss < 1
    with pytest.raises(ValueError, match=r"a row's labels had \(2,\)"):
        result.evaluate(I6 + 0.3, Y6)


def test_two_labels_a_row_need_a_loss():
    with pytest.raises(ValueError, match=r"argmax.*several labels a row, give analyze a loss="):
        pacjax.analyze(LINEAR, I6, TWO_LABELS)


def test_sample_weight_gets_a_reason_and_a_remedy():
    with pytest.raises(TypeError, match=r'each must count alike.*class_weight="balanced"'):
        pacjax.CertifiedClassifier().fit(I6, Y6, sample_weight=np.ones(6))


@contextlib.contextmanager
def everywhere(**settings):
    """As in the environment, which also reaches the threads that pacjax starts."""
    before = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


SETTINGS = {
    "device": lambda: jax.default_device("cpu"),
    "mesh": lambda: jax.set_mesh(jax.make_mesh((1,), ("data",))),
    "strict": lambda: everywhere(
        jax_numpy_rank_promotion="raise",
        jax_numpy_dtype_promotion="strict",
        jax_debug_nans=True,
        jax_debug_infs=True,
        jax_disable_jit=True,
        jax_check_tracer_leaks=True,
        jax_transfer_guard="disallow",
        jax_legacy_prng_key="error",
        jax_default_matmul_precision="bfloat16",
    ),
}


def figures(prior, options, folder):
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = x[:, 0] > 0
    result = pacjax.analyze(prior, x[:30], y[:30], effort=0.1, **options)
    result.save(folder / "r.nc")
    shares = pacjax.load(folder / "r.nc", prior).predict_proba(x[30:])
    return [result.bound, result.evaluate(x[30:], y[30:]).loss, *shares.ravel()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "options"),
    [
        (lambda x: jnp.tanh(x @ weights(2)), {}),
        (priors.rbf(), {}),
        (LINEAR, {"method": "variational"}),
    ],
    ids=["annealed", "process", "fitted"],
)
def test_the_usual_result_under_the_users_settings(prior, options, tmp_path):
    usual = figures(prior, options, tmp_path)
    for name, setting in SETTINGS.items():
        with setting():
            np.testing.assert_allclose(figures(prior, options, tmp_path), usual, 1e-5, 0, name)
