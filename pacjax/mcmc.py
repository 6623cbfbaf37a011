"""A NumPyro kernel that goes on exploring a result's version space."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.mcmc import MCMCKernel

from pacjax import devices
from pacjax.engines.anneal import frames, moves
from pacjax.engines.anneal.inspect import inspect
from pacjax.engines.anneal.potential import FULL_STRENGTH, Potential, Terrain, evaluate, force
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.result import Result

_INSIDE = Potential(0.0, 1.0, math.inf)
_NUM_STEPS, _FIRST_STEP_SIZE, _ACCEPTANCE = 20, 0.1, 0.5
# Warm-up moves ln step size with a gain of the first over the root of its count plus the second.
_GAIN, _DELAY = 2, 10
_MAX_FITTED, _NUM_REFITS = 512, 4


class _Chain(NamedTuple):
    i: Array
    z: dict[str, Array]
    """The sites' values, under the name that NumPyro's kernels use."""
    walkers: moves.Walkers
    step_size: Array
    accept_prob: Array
    num_warmup: Array
    rng_key: Array


class VersionSpaceKernel(MCMCKernel):
    """Moves inside the version space of ``result``, for ``numpyro.infer.MCMC``.

    Its draws are for exploring. They carry no weights, so no certificate covers them; for more
    certified draws use `Result.extend`.

    Each chain starts at a random draw of ``result.samples``, or at those given as ``init_params``.
    Warm-up tunes the step size. The result holds the data, so ``MCMC.run`` needs only a key.
    """

    def __init__(self, result: Result) -> None:
        if not isinstance(result, Result):
            raise TypeError(f"result must come from pacjax.analyze, but is {result!r}.")
        classifiers = result._classifiers
        if result._making is None or not isinstance(classifiers, ModelClassifiers):
            raise ValueError(
                "VersionSpaceKernel needs a NumPyro prior and its data, which a loaded result or "
                "a Gaussian process does not have. Pass what analyze returned for a NumPyro model."
            )
        if result._draws.kind != "version space":
            raise ValueError(
                f"The result's target is {result.target!r}, not the version space. Call analyze "
                "with tolerance=0."
            )
        classifiers.check_unchanged()
        held = result._draws.counts > 0
        self._particles = result._draws.particles[held]
        self._log_counts = np.log(result._draws.counts[held])
        self._sites = {name: values[held] for name, values in result._sites.items()}
        with devices.precision(classifiers.hypotheses.dtype):
            terrain = Terrain.of(classifiers, result._making.origin.study.rows)
            self._terrain = inspect(terrain, 0).terrain
            self._fit_moves()

    def _fit_moves(self) -> None:
        """Soften the walls as far as the nearest typically lies, and fit a frame to the draws."""
        terrain = self._terrain
        z = self._particles[:: math.ceil(len(self._particles) / _MAX_FITTED)]
        nearest = float(np.median(np.abs(evaluate(terrain, jnp.asarray(z)).margins).min(axis=1)))
        self._steer = Potential(FULL_STRENGTH, 1 / nearest if nearest > 0 else 1.0, 0.0)
        smooth = slice(None) if terrain.smooth is None else terrain.smooth
        forces = np.asarray(force(terrain, self._steer, jnp.asarray(z)))[:, smooth]
        size = forces.shape[1]
        self._frame = frames.prior_frame(size, z.dtype)
        for _ in range(_NUM_REFITS if size and len(z) > frames.rank(size) else 0):
            self._frame = frames.fit_frame(self._frame, z[:, smooth], forces)

    @property
    def sample_field(self) -> str:
        return "z"

    def get_diagnostics_str(self, state: _Chain) -> str:
        return "for exploring; not certified"

    def _find(self, values: dict[str, Any]) -> Array:
        """Which draw has these values. Noise cannot be recovered from values in general."""
        if not isinstance(values, dict) or set(values) != set(self._sites):
            raise ValueError(f"init_params must be a dict with the sites {sorted(self._sites)}.")
        same = [
            jnp.isclose(draws, values[name]).reshape(len(draws), -1).all(axis=1)
            for name, draws in self._sites.items()
        ]
        return jnp.stack(same).all(axis=0)

    def _start(self, key: Array, allowed: Array, num_warmup: int) -> _Chain:
        key, pick = jax.random.split(key)
        place = jax.random.categorical(pick, jnp.where(allowed, self._log_counts, -jnp.inf))
        z = jnp.asarray(self._particles)[place][None]
        step_size, zero = jnp.asarray(_FIRST_STEP_SIZE, z.dtype), jnp.zeros((), z.dtype)
        walkers = moves.walkers_at(self._terrain, _INSIDE, z)
        counts = jnp.zeros((), int), jnp.asarray(num_warmup)
        return _Chain(counts[0], self._values(z), walkers, step_size, zero, counts[1], key)

    def _values(self, z: Array) -> dict[str, Array]:
        return {name: value[0] for name, value in self._terrain.hypotheses.sites(z).items()}

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> _Chain:
        chains = jax.random.key_data(rng_key).shape[:-1]  # not empty if they are vectorised
        many, allowed = bool(chains), jnp.ones(chains + self._log_counts.shape, bool)
        if init_params is not None:
            allowed = (jax.vmap(self._find) if many else self._find)(init_params)
            if not isinstance(allowed, jax.core.Tracer) and not allowed.any(axis=-1).all():
                raise ValueError(
                    "init_params is not a draw of result.samples. Pass one draw for each chain, "
                    "or leave it out."
                )
        with devices.precision(self._particles.dtype):
            start = jax.vmap(self._start, (0, 0, None)) if many else self._start
            return start(rng_key, allowed, num_warmup)

    def _step(self, state: _Chain) -> _Chain:
        terrain, walkers, dtype = self._terrain, state.walkers, self._particles.dtype
        key, use = jax.random.split(state.rng_key)
        bits, chance = jax.random.bits(use, (2,), jnp.uint32), jnp.ones(1, dtype)
        if size := len(self._frame.mean):
            move = (self._steer, self._frame, state.step_size, jnp.asarray(_NUM_STEPS), walkers)
            dice = moves.random_numbers(bits, 1, size, dtype)
            walkers, chance = moves.hamiltonian_move(terrain, _INSIDE, *move, *dice)
        if terrain.flat is not None:
            walkers = moves.coordinate_moves(
                terrain, _INSIDE, jnp.asarray(terrain.flat.size), walkers, bits
            )
        gain = jnp.where(state.i < state.num_warmup, _GAIN / jnp.sqrt(state.i + _DELAY), 0)
        step_size = state.step_size * jnp.exp(gain * (chance[0] - _ACCEPTANCE))
        step_size = jnp.minimum(step_size, moves.MAX_STEP_SIZE).astype(dtype)
        values = self._values(walkers.particles.z)
        return _Chain(state.i + 1, values, walkers, step_size, chance[0], state.num_warmup, key)

    def sample(self, state: _Chain, model_args: Any, model_kwargs: Any) -> _Chain:
        with devices.precision(self._particles.dtype):
            return (jax.vmap(self._step) if state.i.ndim else self._step)(state)
