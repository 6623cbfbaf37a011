import jax.numpy as jnp
import numpy as np
import pytest

from pacjax.data.randomness import resample


@pytest.mark.parametrize("xp", [np, jnp], ids=["NumPy", "JAX"])
def test_resampling_is_unbiased_keeps_order_and_picks_nothing_dead(xp):
    rng = np.random.default_rng(0)
    for _ in range(5):
        weights = xp.asarray(rng.random(9) * (rng.random(9) < 0.6) * (np.arange(9) < 8))
        picks = np.array([resample(weights, 7, offset) for offset in np.linspace(0, 1, 201)])
        assert (np.diff(picks) >= 0).all() and (weights[picks] > 0).all()
        shares = np.bincount(picks.ravel(), minlength=9) / picks.size
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=2e-3)
