"""What every engine is asked, and what it returns. docs/code.md says how to add one.

Particles h_k with weights ω_k are properly weighted when E Σ ω_k g(h_k) ≤ ∫ g dP for every
g ≥ 0. docs/guarantee.md proves that this is enough for a certificate.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal, NamedTuple

import jax
import numpy as np

from pacjax.bounds.events import Events
from pacjax.data.arrays import Rows
from pacjax.data.balance import row_weights
from pacjax.data.options import Options
from pacjax.data.randomness import Key
from pacjax.errors import RETRY
from pacjax.families.base import Family
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.process.latent import Latent
from pacjax.progress.bar import Tick

# The looseness from which an engine counts as rough.
_ROUGH = 0.25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """What the prior is conditioned on, or tilted by."""

    kind: Literal["version space", "tolerance set", "gibbs", "probit", "variational"] = (
        dataclasses.field(metadata={"static": True})
    )
    value: float = 0.0
    """A set's largest total training loss; Gibbs's nats per unit of loss; probit's noise scale."""

    @property
    def is_set(self) -> bool:
        return self.kind in ("version space", "tolerance set")

    @classmethod
    def within(cls, limit: float) -> "Target":
        return cls("tolerance set" if limit > 0 else "version space", limit)


class Run(NamedTuple):
    """One independent run. Ẑ = Σ ω·φ. A dead run has every ω zero, and still counts."""

    particles: np.ndarray
    """(draws, noise); relatives are neighbours, so that ArviZ can see their correlation."""
    log_weights: np.ndarray
    """ln ω."""
    log_potential: np.ndarray
    """ln φ, the target's density against the prior, up to its constant."""
    path: np.ndarray
    """ln Ẑ along the way."""


class LeftOut(NamedTuple):
    """For each certified row, what would be had it been left out. No bound may use it."""

    losses: np.ndarray
    """Of the target that never saw the row."""
    nats: np.ndarray
    """ln Z without the row, less ln Z."""
    gaps: np.ndarray | None = None
    """How far ``losses`` exceed the training losses of the very same stand-in for the ensemble.

    If given, the estimate is the ensemble's own training loss plus the mean gap. That cancels
    most of what the stand-in gets wrong.
    """
    nats_replicates: np.ndarray | None = None
    loss_replicates: np.ndarray | None = None
    """(1 or 2, rows): where there is Monte Carlo error, versions whose errors are independent."""


@dataclasses.dataclass(frozen=True)
class Problem:
    family: Family | Latent
    """The latter, a bare Gaussian vector, comes from `orthant`."""
    rows: Rows
    options: Options
    copies: np.ndarray | None = None
    """As in a `Study`."""

    @functools.cached_property
    def model(self) -> tuple[ModelClassifiers, Rows]:
        return self.family.as_model(self.rows)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """What each row's loss counts in a total loss. They add up to the events' rows."""
        is_balanced = self.options.is_balanced
        return row_weights(self.rows.index) if is_balanced else np.ones(len(self.rows.index))

    @property
    def groups(self) -> np.ndarray:
        """For each row, a number from 0 that it shares with those that are left out with it."""
        return np.arange(len(self.rows.index)) if self.copies is None else self.copies

    @property
    def group_weights(self) -> np.ndarray:
        """For each row, the weight of its whole group."""
        return np.bincount(self.groups, self.weights)[self.groups]


class Plan(NamedTuple):
    """Frozen choices. Nothing in it may depend on the runs that it makes."""

    target: Target
    run: Callable[[Key, Tick], Run]
    """A pure function of the key, safe on any thread."""
    num_runs: int
    num_steps: int = 0
    """The steps that a run, or a batch of them, ticks off."""
    run_together: Callable[[Sequence[Key], Tick], list[Run]] | None = None
    """Several runs at once, which it splits among all devices and processes by itself."""
    family: Family | None = None
    num_choices: int = 1
    """If the pilot chose its prior: that one, and among how many. δ is divided by that number."""
    sampled: float = 0.0
    """The share of δ that its family spends on a training loss which has to be sampled."""
    method: str = ""
    """The driver fills it in."""
    lacks: str = ""
    """What the runs have too few of, if the pilot expects them to disagree."""
    notes: tuple[str, ...] = ()
    forgone: str = ""
    """The driver's warning, if an exact engine might have done better."""
    left_out: Callable[[float], LeftOut] | None = None
    """Takes the target's nats for a unit of loss. Without it there is no estimate.

    It may be called long after the analysis, and by one process alone.
    """
    refits: bool = False
    """Whether ``left_out`` fits again, and so takes a while."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return (
            f"Poor mixing: the runs have too few {self.lacks}, so ln Z is likely too low, by "
            f"more than its error, and the bound loose. Raise effort. {RETRY}",
        ) * bool(self.lacks)


class Glimpse(NamedTuple):
    """A rough idea of the best soft target, had on the way to the version space."""

    bound: float = math.inf
    train_loss: float = 0.5


class Goal(NamedTuple):
    limit: float | None
    """The set with at most this total training loss; None for the tightest soft target."""
    patience: float = math.inf
    """The set may be given up once its bound must be this many times a soft target's."""
    soft: Glimpse | None = None
    rival: float = math.inf
    """The bound of a fitted engine that was asked first."""


class Forecast(NamedTuple):
    bound: float
    """Infinite if the goal was missed."""
    soft: Glimpse = Glimpse()
    least_loss: float = math.inf
    """The least total training loss seen."""
    assured: bool = False
    """Whether this prior fits any labels, so that its version space is always within reach."""
    doubtful: bool = False
    """Whether to leave the problem to the engines further down the table."""
    conclusive: bool = False
    """Of a rival: whether no other engine is worth asking."""


class Candidate(NamedTuple):
    forecast: Forecast
    freeze: Callable[[], Plan]
    """Called for the chosen candidate alone."""
    advice: str = ""
    """For the user, if the goal was missed."""


@dataclasses.dataclass
class Engine(abc.ABC):
    """Made anew for each plan, so one pilot may leave what it found to the next."""

    problem: Problem
    events: Events
    tick: Tick

    soft_only: ClassVar[bool] = False
    """If so, it is never asked for a set, and all of δ goes to Maurer's event."""
    refusal: ClassVar[str] = ""
    """The error for a problem that it does not support."""
    looseness: ClassVar[float] = 0.0
    """Of a fitted engine: the share of its bound that an exact one is likely to take off."""

    @classmethod
    def is_rough(cls) -> bool:
        """Whether its bound says more about the engine than about the prior."""
        return cls.looseness >= _ROUGH

    @staticmethod
    def supports(problem: Problem) -> bool:
        """Like the five that follow, it decides how δ is spent, so may read no row's content."""
        return True

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Whether ``method="auto"`` may take it."""
        return True

    @staticmethod
    def seconds(problem: Problem) -> float | None:
        """A forecast at effort 1, for one core or accelerator; None for that of the next engine."""
        return None

    @staticmethod
    def is_needed(problem: Problem) -> bool:
        """Of a fitted engine: whether the prior is one that is made for it."""
        return False

    @staticmethod
    def rivals(problem: Problem) -> bool:
        """Of a fitted engine: whether its forecast may be set against an exact engine's."""
        return True

    @staticmethod
    def needs_rival(problem: Problem) -> bool:
        """Of an exact engine: whether under ``"auto"`` it leaves soft targets to a fitted one."""
        return False

    @abc.abstractmethod
    def pilot(self, goal: Goal) -> Candidate | None:
        """None leaves this goal to the engines further down. It must not draw on `RUNS`.

        The rows may decide that, so an engine that is left a goal must keep the very same prior.
        """
