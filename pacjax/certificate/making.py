"""Adding counted runs to an analysis, for as long as a number, a clock or Ctrl-C allows.

What counts is always runs 1 to R. So stopping costs no δ, whatever decided it.
"""

import math
import time
from typing import Any, NamedTuple

from pacjax import devices
from pacjax.certificate.certify import Certificate, Origin, certify
from pacjax.engines import driver
from pacjax.engines.contract import Run
from pacjax.progress import bar
from pacjax.progress.clock import Clock

# Time that is left goes into more runs: at most so many times, so many runs and so many bytes of
# draws in all, and only while another seed would move the bound by that share of itself.
_MAX_TOP_UPS, _MAX_RUNS, _MAX_BYTES, _SETTLED = 4, 1024, 2e8, 2e-4
# Runs may fill this share of the time. Certifying them is not yet timed at first, and gets that.
_FILLED, _FIRST_RESERVE = 0.9, 0.05


def check_alone(clock: Clock) -> None:
    if clock.is_set and not devices.is_alone():
        raise ValueError(
            "max_seconds cannot be used with jax.distributed, whose processes must all follow one "
            "plan. Size the work with effort."
        )


class Making(NamedTuple):
    """An analysis, and its runs so far."""

    origin: Origin
    runs: list[Run]
    settings: dict[str, Any]
    warnings: tuple[str, ...]
    run_seconds: float = 0.0
    """For as many runs as go side by side."""
    certify_seconds: float = 0.0
    """For each run."""
    interrupted: bool = False

    def affordable(self, clock: Clock) -> int:
        """How many more runs fit, if all are then certified."""
        width, count = driver.runs_at_once(self.origin.plan), len(self.runs)
        spare = _FILLED * clock.left - count * self.certify_seconds
        fitting = width * math.floor(spare / (self.run_seconds + width * self.certify_seconds))
        room = min(_MAX_BYTES // self.runs[0].particles.nbytes, _MAX_RUNS) - count
        return int(min(fitting, max(room, width)))

    def seconds_for_more(self) -> int:
        total = len(self.runs) + driver.runs_at_once(self.origin.plan)
        return math.ceil((self.run_seconds + total * self.certify_seconds) / _FILLED**2)

    def extended(
        self, num_runs: int, show: bool, clock: Clock
    ) -> tuple["Making", Certificate | None]:
        """With that many more runs; under a clock, as many as it allows. None if all are dead."""
        making, runs = self._replace(interrupted=False), list(self.runs)
        with bar.keeping():
            try:
                for _ in range(_MAX_TOP_UPS):
                    making, found = making._with(runs, num_runs, show, clock)
                    if not (clock.is_set and found and _would_gain(found, len(runs))):
                        break
                    if (num_runs := making.affordable(clock)) < 1:
                        break
            except KeyboardInterrupt:
                if len(runs) == len(self.runs) or not devices.is_alone():
                    raise
                making = making._replace(runs=runs, interrupted=True)
                if (found := certify(self.origin, runs)) is None:
                    raise
        return making, found

    def _with(
        self, runs: list[Run], num_runs: int, show: bool, clock: Clock
    ) -> tuple["Making", Certificate | None]:
        """``runs`` grows in place, so that an interrupt loses none that was finished."""
        plan, options, began = self.origin.plan, self.origin.options, time.perf_counter()
        reserve = self.certify_seconds * (len(runs) + num_runs) / max(clock.left, 1e-9)
        own = clock.part(max(1 - (reserve or _FIRST_RESERVE), 0.0))
        numbers = range(len(runs), len(runs) + num_runs)
        driver.make_runs(plan, options.seed, numbers, show, own, runs)
        middle, found = time.perf_counter(), certify(self.origin, runs)
        waves = math.ceil(max(len(runs) - numbers.start, 1) / driver.runs_at_once(plan))
        times = (middle - began) / waves, (time.perf_counter() - middle) / len(runs)
        return self._replace(runs=list(runs), run_seconds=times[0], certify_seconds=times[1]), found


def _would_gain(found: Certificate, num_runs: int) -> bool:
    full = num_runs >= _MAX_RUNS or found.draws.particles.nbytes >= _MAX_BYTES
    # A fitted Gaussian's draws all count alike, so more of them leave its bound where it is.
    fitted = found.draws.kind == "variational"
    return not (full or fitted) and found.draws.bound_se > _SETTLED * found.figures.bound
