"""What an analysis found, as plain numbers and arrays that reports and files can hold."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pacjax.bounds.events import Event
from pacjax.certificate.baselines import Baselines


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Figures:
    """The numbers of a result. docs/api.md says what each one means."""

    bound: float
    bounds: dict[str, float]
    delta: float
    delta_budget: dict[str, float]
    vote_bound: float | None
    class_bounds: dict[Any, float] | None
    whole_set_bound: float | None
    prior_bound: float | None
    log_mass: float
    log_mass_se: float
    log_normalizer: float
    log_normalizer_se: float
    run_log_masses: np.ndarray
    kl: float
    train_loss: float
    test_loss: float | None
    test_bound: float | None
    vote_test_loss: float | None
    num_certified: int
    num_distinct: int | None
    num_test: int
    num_draws: int

    @property
    def num_runs(self) -> int:
        return len(self.run_log_masses)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Record(Figures):
    """With all that is said about them."""

    target: str
    classes: np.ndarray | None
    baselines: Baselines
    diagnostics: pd.DataFrame
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    settings: dict[str, Any]
    seconds: float


class Counted(NamedTuple):
    """Rows that may be the independent ones: all that are certified, or the distinct among them."""

    event: Event
    losses: np.ndarray
    """Each particle's mean loss on them."""


class Draws(NamedTuple):
    """Every counted particle, run after run, with what was measured on it."""

    particles: np.ndarray
    """(particles, noise)."""
    counts: np.ndarray
    """How many times each particle is in the certified ensemble."""
    log_weights: np.ndarray
    """ln ω, already divided by the number of runs."""
    chains: np.ndarray
    """The ensemble in the order of the runs, cut into as many equal chains as runs are alive."""
    stats: dict[str, np.ndarray]
    """Per particle: train_loss, mean_margin, noise_norm, and where they apply test_loss and
    distinct_train_loss."""
    paths: np.ndarray
    """(runs, steps): ln Ẑ on the way from the prior to the target."""
    event: Event
    max_log_ratio: float
    bound_se: float
    """The bound's Monte Carlo error: how far another seed would move it."""
    kind: str
    """Of the `Target`."""
    num_distinct: int | None = None
    """The rows that count if equal rows are copies; None if they are taken to be none."""

    @property
    def counted(self) -> list[Counted]:
        """Every bound must be the largest that these give."""
        found = [Counted(self.event, self.stats["train_loss"])]
        if self.num_distinct is not None:
            event = self.event._replace(num_rows=self.num_distinct)
            found.append(Counted(event, self.stats["distinct_train_loss"]))
        return found
