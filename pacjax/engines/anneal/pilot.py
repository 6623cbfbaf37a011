"""The pilot: a population that is never counted, and so may adapt as it likes.

It walks from the prior toward a target and writes down each leg that it took.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from pacjax import devices
from pacjax.data.randomness import PILOT, key
from pacjax.engines.anneal import frames
from pacjax.engines.anneal import potential as potentials
from pacjax.engines.anneal.moves import MAX_STEP_SIZE
from pacjax.engines.anneal.potential import FULL_STRENGTH, Potential, Terrain
from pacjax.engines.anneal.run import Leg, Population, advance, start
from pacjax.engines.anneal.work import Work
from pacjax.progress import Tick

_MAX_LEGS, _NUM_ISLANDS = 1500, 2
# A leg keeps this share of the particles. Its ln t is sought down to the second, to the third.
_LEG_ESS, _SHORTEST_LEG, _LEG_TOLERANCE = 0.5, -60.0, 0.05
# Sharpening stops when reweighting alone would keep the first share of the particles; the last
# steps blend in the exact potential, until it would keep the second.
_NEAR_ESS, _ARRIVED_ESS = 0.4, 0.9
# Against a rough exact potential, short steps buy acceptance and no distance: hence the second.
_ACCEPTANCE, _STEERED_ACCEPTANCE = 0.7, 0.5
# ln step size follows the acceptance with this gain, and is halved too under that rate.
_GAIN, _STUCK = 0.9, 0.1
_TRAJECTORY, _MAX_STEPS = 1.5, 10
# Each unit by which the spread of ln score size passes the first earns the second in ln sharpness.
_STEADY_SIZE, _SMALL_SCORES, _LEAST_EXTRA, _MOST_EXTRA = 0.25, 6.0, 0.2, 4.0
# Toward a set: shares of the strength with the prices that go with them; then a share at a price
# that is safe, by this many nats above the set's KL.
_FADING, _LAST_SHARE, _SAFETY = ((0.7, 1.5), (0.45, 4.0)), 0.15, 6
# Sharpening is idle under this change of energy for a unit of ln sharpness. Discrete sites get the
# second, since they can hold a margin at exactly zero, which no sharpness will mend.
_IDLE, _IDLE_IF_FLAT = 1e-3, 0.3
_FIRST_STRENGTH, _LEAST_ESS = FULL_STRENGTH / 8, 0.1


class Survey(NamedTuple):
    """What the pilot reads off its particles. The sums are over rows, per unit of strength."""

    z: Any
    forces: Any
    total_loss: Any
    energy: Any
    smooth: Any
    by_sharpness: Any
    """The derivative of ``smooth`` by ln sharpness."""
    curvature: Any
    log_size: Any
    """ln of the mean absolute margin."""
    log_weights: Any


@jax.jit
def survey(terrain: Terrain, potential: Array, population: Population) -> Survey:
    particles = population.walkers.particles
    u = potential[1] * particles.margins
    return Survey(
        particles.z,
        potentials.force(terrain, Potential(*potential), particles.z),
        particles.total_loss,
        population.walkers.energy,
        potentials.row_energy(terrain, u).sum(axis=1),
        (potentials.row_slope(terrain, u) * u).sum(axis=1),
        (jnp.where(jnp.abs(u) < 1, u * u, 0) / 2).sum(axis=1),
        jnp.log(jnp.nan_to_num(jnp.abs(u).mean(axis=1)) + 1e-6),
        population.log_weights,
    )


class Pilot:
    """Two islands of particles, each the size of a counted run, so that all share one program."""

    def __init__(
        self, terrain: Terrain, work: Work, sharpness: float, seed: int, attempt: int, tick: Tick
    ) -> None:
        self.terrain, self.num_stages, self.tick = terrain, work.num_pilot_stages, tick
        self.dtype = terrain.hypotheses.dtype
        self._keys = [key(seed, PILOT, attempt, i).generate_state(2) for i in range(_NUM_ISLANDS)]
        self._on_device = jax.device_put(terrain)
        self._islands = [start(self._on_device, k, work.num_particles) for k in self._keys]
        self._log_masses = np.zeros(_NUM_ISLANDS)
        self._smooth = slice(None) if terrain.smooth is None else terrain.smooth
        self._num_dims = len(np.arange(terrain.hypotheses.num_noise)[self._smooth])
        self._samples: list[tuple[np.ndarray, np.ndarray]] = []
        self.frames = [frames.prior_frame(self._num_dims, self.dtype)]
        self.legs: list[Leg] = []
        self.lengths: list[float] = []
        """The spread of each leg's log weights: its thermodynamic length."""
        self.potential = Potential(0.0, sharpness, 0.0)
        self.steer: Potential | None = None
        self.step_size = 1.0
        self.least_loss = math.inf
        self._read([self._survey(island) for island in self._islands])

    @property
    def log_mass(self) -> float:
        return float(special.logsumexp(self._log_masses)) - math.log(_NUM_ISLANDS)

    @property
    def kl(self) -> float:
        """An estimate of the current distribution's divergence from the prior."""
        return max(-self.log_mass - self.mean(self.seen.energy), 0.0)

    @property
    def exhausted(self) -> bool:
        return len(self.legs) >= _MAX_LEGS or not len(self.weights)

    def mean(self, values: np.ndarray) -> float:
        return float(self.weights @ values)

    def ess(self, energy_change: np.ndarray) -> float:
        """The share of the particles that would stay effective after this change."""
        if not np.isfinite(energy_change).any():
            return 0.0
        factors = np.exp(energy_change.min() - energy_change)
        return self.mean(factors) ** 2 / max(self.mean(factors**2), 1e-300)

    def price(self, excess: float, limit: float) -> np.ndarray:
        over = self.seen.total_loss - limit
        return np.where(over > 0, excess, 0.0) * np.maximum(over, 0)

    def can_jump(self, excess: float, limit: float, keeping: float = _NEAR_ESS) -> bool:
        """Whether reweighting alone reaches the exact potential with this price and limit."""
        return self.ess(self.price(excess, limit) - self.seen.energy) >= keeping

    def arrive(self, excess: float, limit: float) -> None:
        """Walk most of the last jump, whose variance no number of stages would otherwise reduce."""
        here = self.potential
        if here.strength > 0 and here.excess == 0:
            self._admit_small_scores()
            here = self.potential
        if here.strength > 0:
            self.steer = self.steer or here
        stops = [(0.0, excess)]
        if excess == math.inf:
            # The hinge may fade only as the price rises. Under a price below the set's KL, the
            # bulk of the prior would outweigh the set, and the particles would leak back to it.
            safe = max(-self.log_mass, 0.0) + _SAFETY
            ramp = (*_FADING, (_LAST_SHARE, safe), (0.0, 2 * safe))
            stops = [(share * here.strength, here.excess + price) for share, price in ramp]
        for strength, price in stops:
            if not self.can_jump(excess, limit, _ARRIVED_ESS):
                goal = Potential(strength, here.sharpness, price)
                any(self.can_jump(excess, limit, _ARRIVED_ESS) for _ in self.blend(goal))

    def _admit_small_scores(self) -> None:
        """Sharpen further where the scores' overall size varies much from particle to particle.

        The hinge shuts out hypotheses that agree by tiny scores on all rows at once. No particle
        is there to show it, so the ESS looks good while their mass is missed.
        """
        sizes = self.seen.log_size - self.mean(self.seen.log_size)
        extra = min(_SMALL_SCORES * (math.sqrt(self.mean(sizes**2)) - _STEADY_SIZE), _MOST_EXTRA)
        if extra > _LEAST_EXTRA and len(self.terrain.rows.x) > 2:
            goal, self.steer = self.potential.sharpness * math.exp(extra), None
            any(self.potential.sharpness >= goal for _ in self.sharpen())

    def leg(self, end: Potential, num_stages: int) -> Leg:
        num_flat = 0 if self.terrain.flat is None else len(self.terrain.flat)
        num_steps = min(math.ceil(_TRAJECTORY / self.step_size), _MAX_STEPS)
        frame = len(self.frames) - 1
        return Leg(
            self.potential, end, self.steer, frame, self.step_size, num_steps, num_stages, num_flat
        )

    def sharpen(self) -> Iterator[None]:
        """Raise the strength, and then the sharpness, yielding after each leg.

        Until full strength the sharpness follows the value that minimises the energy. There the
        potential neither inflates nor shrinks the weights, either of which lengthens the path.
        """
        least = self.potential.sharpness
        most = least / np.finfo(self.dtype).eps * 10
        idle = _IDLE if self.terrain.flat is None else _IDLE_IF_FLAT
        while not self.exhausted and self.potential.sharpness < most:
            (strength, sharpness, _), seen = self.potential, self.seen
            if strength >= FULL_STRENGTH and self.mean(np.abs(seen.by_sharpness)) < idle:
                return
            pull = -self.mean(seen.by_sharpness) / max(self.mean(seen.curvature), 1e-9)
            pull = float(np.clip(pull, math.log(least / sharpness), 1))
            self._step(functools.partial(self._sharper, pull))
            yield

    def _sharper(self, pull: float, t: float) -> Potential:
        strength, sharpness, _ = self.potential
        if strength == 0:
            return Potential(t * _FIRST_STRENGTH, sharpness)
        if strength >= FULL_STRENGTH:
            return Potential(strength, sharpness * math.exp(t))
        growth = math.exp(min(max(pull, -t), 2 * t))
        return Potential(min(strength * math.exp(t), FULL_STRENGTH), sharpness * growth)

    def blend(self, goal: Potential) -> Iterator[None]:
        """Go straight to ``goal``, which has the current sharpness, yielding after each leg."""

        def toward(t: float) -> Potential:
            mixed = (a + t * (b - a) for a, b in zip(self.potential, goal, strict=True))
            return goal if t >= 1 else Potential(*mixed)

        while not self.exhausted and self.potential != goal:
            self._step(toward)
            yield

    def _kept_by(self, end: Potential) -> float:
        """The effective share of the particles after a leg to ``end``, to first order."""
        here, seen = self.potential, self.seen
        change = (end.excess - here.excess) * self.price(1.0, float(self.terrain.limit))
        if end.strength != here.strength:  # `smooth` may be NaN where the hinge is not used
            change = change + (end.strength - here.strength) * seen.smooth
        if end.sharpness != here.sharpness:
            change += here.strength * (math.log(end.sharpness / here.sharpness) * seen.by_sharpness)
        return self.ess(change)

    def _step(self, toward: Callable[[float], Potential]) -> None:
        """Take the longest leg, for t in (0, 1], that keeps enough particles.

        The cap on t is what stops a population of clones, whose ESS is always full, from running
        off to infinity in one leg.
        """
        low, high = _SHORTEST_LEG, 0.0
        if self._kept_by(toward(1.0)) >= _LEG_ESS:
            low = high
        while high - low > _LEG_TOLERANCE:
            middle = (low + high) / 2
            enough = self._kept_by(toward(math.exp(middle))) >= _LEG_ESS
            low, high = (middle, high) if enough else (low, middle)
        end = toward(math.exp(low))
        self.lengths.append(math.sqrt(max(-math.log(max(self._kept_by(end), _LEAST_ESS)), 0.0)))
        self.legs.append(self.leg(end, self.num_stages))
        self._follow(self.legs[-1])

    def _follow(self, leg: Leg) -> None:
        packed, frame = leg.packed(self.dtype, len(self.legs)), self.frames[leg.frame]
        self.potential = leg.end

        def move(i: int) -> tuple[Population, Any]:
            island, *rest = advance(self._on_device, frame, packed, self._islands[i], self._keys[i])
            return island, (*jax.device_get(rest), self._survey(island))

        moved = devices.map_here(move, range(_NUM_ISLANDS))
        self._islands = [island for island, _ in moved]
        log_ratios, rates, surveys = zip(*(rest for _, rest in moved), strict=True)
        self._log_masses += np.array(log_ratios, np.float64)
        self._read(surveys)
        wanted = _ACCEPTANCE if self.steer is None else _STEERED_ACCEPTANCE
        rate = float(np.mean(rates))
        growth = math.exp(_GAIN * (rate - wanted)) * (0.5 if rate < _STUCK else 1)
        self.step_size = min(max(self.step_size * growth, 1e-12), MAX_STEP_SIZE)
        self.legs[-1] = leg._replace(step_size=min(leg.step_size, self.step_size))
        self._refit()
        self.tick()

    def _survey(self, island: Population) -> Survey:
        steer = np.array(self.steer or self.potential, self.dtype)
        steer[1] = self.potential.sharpness
        return jax.device_get(survey(self._on_device, steer, island))

    def _read(self, surveys: Any) -> None:
        seen = Survey(*map(np.concatenate, zip(*surveys, strict=True)))
        alive = np.isfinite(seen.log_weights) & np.isfinite(seen.energy)
        if self.terrain.loss is None:
            alive &= np.isfinite(seen.smooth)
        seen = Survey(*(part[alive] for part in seen))
        self.seen = Survey(*seen[:2], *(part.astype(np.float64) for part in seen[2:]))
        self.weights = special.softmax(self.seen.log_weights) if alive.any() else np.zeros(0)
        self.least_loss = min(self.least_loss, self.seen.total_loss.min(initial=math.inf))

    def _refit(self) -> None:
        self._samples.append((self.seen.z[:, self._smooth], self.seen.forces[:, self._smooth]))
        enough = frames.num_samples_wanted(self._num_dims)
        if self._num_dims and sum(len(z) for z, _ in self._samples) >= enough:
            positions, forces = map(np.concatenate, zip(*self._samples, strict=True))
            self.frames.append(frames.fit_frame(self.frames[-1], positions, forces))
            self._samples.clear()
