"""How many stages the counted runs get, and where along the path they spend them.

Seconds here are forecasts for one core or one accelerator. No clock is read.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pacjax.engines.anneal.path import Leg, Path
from pacjax.engines.anneal.pilot import NUM_ISLANDS, Pilot
from pacjax.engines.anneal.work import FEWEST_PASSES, Work

# At effort 1, the seconds that it is worth to take 1% off the bound.
_WORTH = 5.0
# A set's mass is wanted for itself too. Up to each time, work goes on down to that variance.
_FOR_MASS = {3.0: 2e-4, 5.0: 1e-2, 60.0: 0.5}
# A soft target gets at least this many seconds, unless its ln Ẑ is that well known sooner.
_LEAST_SECONDS = 0.25
# For all runs together, at effort 1.
_MOST_SECONDS = 600.0
_FEWEST_RUNS = 4
_MOST_RUNS = 12
# There are more than the fewest while each keeps its ln Ẑ within this variance.
_RUN_VARIANCE = 0.2
# A run whose ln Ẑ has more variance than this lags behind its path.
_LAGGING_VARIANCE = 2.0
# One that takes this long may have a program of its own.
_LONG_RUN_SECONDS = 5.0
# The least length that a leg is credited with.
_SHORTEST_LEG = 0.15
# A leg's figures are smoothed with its neighbours'.
_WINDOW = np.array([1, 2, 1]) / 4
# The passes' least share of the stages.
_FINAL_SHARE = 0.06


def paying_stages(friction: float, gain: float, seconds: float) -> float:
    """The stages of all runs together, of that many seconds each, past which more would not pay.

    A nat is the share ``gain`` of the bound. KL̂ exceeds its limit by about half of the variance
    of one run's ln Ẑ, which is ``friction`` over that run's stages.
    """
    return math.sqrt(100 * gain * _WORTH * _FEWEST_RUNS * friction / 2 / seconds)


class Spacing(NamedTuple):
    """Where a path needs its stages."""

    shares: np.ndarray
    """For each leg, and last for the passes at the end."""
    friction: float
    """The variance of a run's ln Ẑ, times its stages."""
    num_passes: int

    @classmethod
    def of(cls, pilot: Pilot, work: Work, last_ess: float) -> "Spacing":
        """``last_ess``: the share of the particles that the last reweighting keeps."""
        lengths = np.array([0.0, *pilot.lengths])
        lengths = np.maximum(ndimage.convolve1d(lengths, _WINDOW, mode="nearest"), _SHORTEST_LEG)
        lengths = np.append(lengths[1:], max(math.sqrt(1 / last_ess - 1), _SHORTEST_LEG))
        memories = np.array([1.0, *pilot.memories])
        memories = ndimage.median_filter(memories, len(_WINDOW), mode="nearest")
        memories = np.append(memories[1:], memories[-1])
        shares = lengths * np.sqrt(memories + 1)
        shares[-1] = max(shares[-1], _FINAL_SHARE * shares.sum())
        shares /= shares.sum()
        friction = np.sum(lengths**2 * (memories + work.hidden_memory) / shares)
        num_passes = math.ceil(work.num_draws / work.num_particles / min(2 * last_ess, 1))
        return cls(shares, friction / work.num_particles, max(num_passes, FEWEST_PASSES))

    def worthwhile(self, work: Work, gain: float, is_set: bool) -> float:
        """The stages of all runs together, at effort 1, if a nat is that share of the bound."""
        each = work.run_seconds
        paying = paying_stages(self.friction, gain, each)
        tiers = _FOR_MASS if is_set else {_LEAST_SECONDS: min(_FOR_MASS.values())}
        wanted = [min(most / each, self.friction / goal) for most, goal in tiers.items()]
        # Runs that go much faster than the pilot did fall behind its steps, and get stuck.
        piloted = NUM_ISLANDS * work.num_pilot_stages * (len(self.shares) - 1)
        return max(min(max(paying, *wanted), _MOST_SECONDS / each), piloted)

    @property
    def ample(self) -> float:
        """Stages past which more would show in no figure."""
        return self.friction / min(_FOR_MASS.values())

    def num_runs(self, num_stages: float) -> int:
        affordable = _RUN_VARIANCE * num_stages / self.friction // _FEWEST_RUNS * _FEWEST_RUNS
        return int(np.clip(affordable, _FEWEST_RUNS, _MOST_RUNS))

    def needs_length(self, work: Work, num_stages: float) -> bool:
        """Whether runs of that many stages would do better twice as long, with half the particles.

        They would if they lag behind their path, and last long enough to pay for compiling again.
        """
        lags = self.friction > _LAGGING_VARIANCE * num_stages
        return lags and num_stages * work.stage_seconds > _LONG_RUN_SECONDS

    def path(self, pilot: Pilot, num_stages: float) -> Path:
        """For runs of about that many stages."""
        wanted = num_stages * self.shares
        wanted[-1] /= self.num_passes
        # A leg is as long as one reweighting can bear, so no effort is too low to give it a stage.
        *counts, each = (max(round(count), 1) for count in wanted)
        # A basin that the pilot found late is worth proposing while particles can still reach it.
        last = pilot.histograms()
        legs = []
        for leg, count in zip(pilot.legs, counts, strict=True):
            frame = leg.frame._replace(guide=np.stack([leg.frame.guide[0], last]))
            legs.append(leg._replace(frame=frame, num_stages=count))
        here = pilot.potential
        legs += [Leg(here, here, pilot.steer, pilot.frame, each)] * self.num_passes
        return Path.of([Leg.first(legs[0].frame), *legs])
