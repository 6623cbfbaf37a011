"""From runs to a record: pool them, measure their losses, and apply the bounds.

This is the only place where a certificate is made, whichever engine made the runs.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pacjax import bounds
from pacjax.bounds.events import Event, Events
from pacjax.certificate.ensemble import Ensemble, pool, pooled_log_weights, widening
from pacjax.certificate.record import Draws, Figures
from pacjax.data.arrays import Rows
from pacjax.data.options import Options
from pacjax.data.randomness import resample
from pacjax.data.study import Study
from pacjax.engines.contract import Plan, Run
from pacjax.families.base import Classifiers, Evaluation, Family

# Where the target is left open: the shares of δ for the realizable event and for Maurer's.
_OPEN_SHARES = (0.9, 0.1)


def spend(options: Options, num_rows: int, soft_only: bool = False) -> Events:
    """δ is spent by the options and the prior's size alone, never by the data."""
    delta, limit = options.own_delta, options.limit(num_rows)
    hard, soft = (1.0, 0.0) if limit == 0 else (0.0, 1.0)
    if isinstance(limit, str) and not soft_only:
        hard, soft = _OPEN_SHARES
    return Events(Event(True, hard * delta, num_rows), Event(False, soft * delta, num_rows))


class Origin(NamedTuple):
    """All that was fixed before the first counted run."""

    plan: Plan
    family: Family
    study: Study
    options: Options
    events: Events
    prior_bound: float | None

    @property
    def delta_budget(self) -> dict[str, float]:
        parts = {name: e.delta / self.plan.num_choices for name, e in self.events._asdict().items()}
        parts["residuals"] = self.plan.sampled * parts["maurer"]
        parts["maurer"] -= parts["residuals"]
        return {name: delta for name, delta in parts.items() if delta}

    @property
    def event(self) -> Event:
        hard = self.plan.target.kind == "version space" and self.events.realizable.delta > 0
        name = "realizable" if hard else "maurer"
        return getattr(self.events, name)._replace(delta=self.delta_budget[name])


class Certificate(NamedTuple):
    figures: Figures
    draws: Draws
    evaluation: Evaluation
    """On the certified rows, but counting the held-out rows' non-finite scores too."""
    run_chains: np.ndarray
    """(live runs, draws): each run's particles, resampled to equal weights."""


def certify(origin: Origin, runs: Sequence[Run]) -> Certificate | None:
    """None if no run has a particle in the target."""
    classifiers, study, event = origin.family.classifiers, origin.study, origin.event
    target, m, shape = origin.plan.target, event.num_rows, (len(runs), -1)
    particles = np.concatenate([run.particles for run in runs])
    trained = classifiers.evaluate(particles, study.rows, trained=True)
    # Membership is decided by the code that predicts, not taken on the sampler's word.
    admitted = (trained.totals <= (target.value if target.is_set else math.inf)).reshape(shape)
    ensemble = pool(runs, admitted)
    if ensemble is None:
        return None
    counts = ensemble.counts.ravel()
    stats = {
        "train_loss": np.minimum(trained.totals / m, 1),
        "mean_margin": trained.mean_margins,
        "noise_norm": np.sqrt(np.square(particles).sum(axis=1, dtype=np.float64)),
    }
    class_bounds = _class_bounds(event, ensemble, trained, study.rows.index, study.classes)
    distinct = study.distinct.certified
    if distinct is not None and len(distinct):
        once = classifiers.evaluate(particles, study.rows, trained=True, among=distinct)
        stats["distinct_train_loss"] = np.minimum(once.totals / len(distinct), 1)
        others = _class_bounds(event, ensemble, once, study.rows.index[distinct], study.classes)
        class_bounds = class_bounds and others and _largest([class_bounds, others])
    elif distinct is not None:
        stats["distinct_train_loss"] = np.zeros(len(particles))
        class_bounds = class_bounds and dict.fromkeys(class_bounds, 1.0)
    held_out = _held_out(origin, particles, counts)
    if held_out.losses is not None:
        stats["test_loss"] = held_out.losses
    trained = trained._replace(num_non_finite=trained.num_non_finite + held_out.num_non_finite)

    log_weights = pooled_log_weights(runs, admitted)
    log_potential = np.stack([run.log_potential for run in runs])
    chains = _equal_weight_chains(log_weights + log_potential)
    run_kls = log_potential.ravel()[chains].mean(axis=1)
    run_kls -= ensemble.run_log_masses[np.isfinite(ensemble.run_log_masses)]
    draws = Draws(
        particles=particles,
        counts=counts,
        log_weights=log_weights.ravel(),
        chains=np.repeat(np.arange(len(counts)), counts).reshape(len(chains), -1),
        stats=stats,
        paths=np.stack([run.path for run in runs]),
        event=event,
        max_log_ratio=ensemble.max_log_ratio,
        bound_se=math.inf,
        kind=target.kind,
        num_distinct=None if distinct is None else len(distinct),
    )
    counted = draws.counted
    errors = [_bound_error(own, losses[chains].mean(axis=1), run_kls) for own, losses in counted]
    draws = draws._replace(bound_se=max(errors))

    implied = _largest(
        [own.implied(min(ensemble.mean(losses), 1.0), ensemble.kl) for own, losses in counted]
    )
    bound, custom_loss = next(iter(implied.values())), origin.options.loss is not None
    whole_set_bound = None
    if target.is_set:
        nats = max(-ensemble.log_mass, 0.0)
        whole_set_bound = max(
            own.certificate(min(target.value / max(own.num_rows, 1), 1.0), nats)
            for own, _ in counted
        )
    # A fitted Gaussian's weights add up to 1 by construction, so they estimate nothing.
    is_fitted = target.kind == "variational"
    figures = Figures(
        bound=bound,
        bounds=implied,
        delta=origin.options.delta,
        delta_budget=origin.delta_budget,
        vote_bound=None if custom_loss else min(2 * bound, 1.0),
        class_bounds=class_bounds,
        whole_set_bound=whole_set_bound,
        prior_bound=origin.prior_bound,
        log_mass=ensemble.log_mass if target.is_set else math.nan,
        log_mass_se=ensemble.log_mass_se if target.is_set else math.nan,
        log_normalizer=math.nan if is_fitted else ensemble.log_mass,
        log_normalizer_se=math.nan if is_fitted else ensemble.log_mass_se,
        run_log_masses=ensemble.run_log_masses,
        kl=ensemble.kl,
        train_loss=min(ensemble.mean(stats["train_loss"]), 1.0),
        test_loss=held_out.loss,
        test_bound=held_out.bound,
        vote_test_loss=held_out.vote_loss,
        num_certified=m,
        num_distinct=draws.num_distinct,
        num_test=held_out.num_rows,
        num_draws=int(counts.sum()),
    )
    return Certificate(figures, draws, trained, chains)


def _largest(each: Sequence[dict[Any, float]]) -> dict[Any, float]:
    return {name: max(bounds[name] for bounds in each) for name in each[0]}


def _class_bounds(
    event: Event,
    ensemble: Ensemble,
    trained: Evaluation,
    index: np.ndarray,
    classes: np.ndarray | None,
) -> dict[Any, float] | None:
    """Given the labels, each class's rows are a sample of their own."""
    if trained.class_totals is None or classes is None:
        return None
    sizes = np.bincount(index, minlength=len(classes)).tolist()
    found = dict.fromkeys(classes.tolist(), 1.0)
    for name, size, totals in zip(found, sizes, trained.class_totals.T, strict=True):
        if size:
            own = Event(event.realizable, event.delta / len(found), size)
            found[name] = own.certificate(min(ensemble.mean(totals) / size, 1.0), ensemble.kl)
    return found


def best_particle(draws: Draws) -> tuple[int, float, float]:
    """The particle with the least bound of its own; its KL, as a point mass; and that bound."""
    # The event holds for the first r runs, for every r at once, so later runs dilute no weight.
    num_runs, losses = len(draws.paths), draws.counted[-1].losses
    pooled = np.repeat(np.arange(1, num_runs + 1), len(losses) // num_runs)
    kls = np.maximum(np.log(pooled / num_runs) - draws.log_weights, 0)
    # Among equals, the one that is surest of the certified rows for its size.
    sureness = draws.stats["mean_margin"] / np.maximum(draws.stats["noise_norm"], 1e-30)
    order = np.lexsort((-sureness, losses, kls))
    order = order[np.isfinite(kls[order])]
    # Only a particle with less loss than all cheaper ones can be the best.
    front = order[np.unique(np.minimum.accumulate(losses[order]), return_index=True)[1]]
    each = [
        max(event.certificate(float(own[k]), float(kls[k])) for event, own in draws.counted)
        for k in front
    ]
    best = int(front[np.argmin(each)])
    return best, float(kls[best]), min(each)


class _HeldOut(NamedTuple):
    """What the held-out rows show. If equal rows may be copies, only the new ones count."""

    losses: np.ndarray | None = None
    """Of each particle."""
    loss: float | None = None
    bound: float | None = None
    vote_loss: float | None = None
    num_rows: int = 0
    num_non_finite: int = 0


def _held_out(origin: Origin, particles: np.ndarray, counts: np.ndarray) -> _HeldOut:
    test, distinct = origin.study.test, origin.study.distinct.test
    if test is None or (distinct is not None and len(distinct) == 0):
        return _HeldOut()
    classifiers, bound = origin.family.classifiers, 0.0
    for rows in [test] if distinct is None else [test, test.take(distinct)]:
        found = classifiers.evaluate(particles, rows)
        losses = np.minimum(found.totals / len(rows.x), 1)
        loss = min(float(np.average(losses, weights=counts)), 1.0)
        bound = max(bound, bounds.test_set(loss, len(rows.x), origin.options.own_delta))
    vote_loss = None
    if origin.options.loss is None:
        vote_loss = float(vote_errors(classifiers, particles, counts, rows).mean())
    return _HeldOut(losses, loss, bound, vote_loss, len(rows.x), found.num_non_finite)


def vote_errors(
    classifiers: Classifiers, particles: np.ndarray, counts: np.ndarray, rows: Rows
) -> np.ndarray:
    """For each row, whether the majority vote errs or has no answer."""
    votes = classifiers.vote(particles, counts / counts.sum(), rows.x)
    return (votes.argmax(axis=1) != rows.index) | np.isnan(votes).any(axis=1)


def _bound_error(event: Event, train_losses: np.ndarray, kls: np.ndarray) -> float:
    """The standard error of the mean of the runs' own bounds, widened by Student's t."""
    if len(kls) < 2:
        return math.inf
    each = [event.certificate(q, max(kl, 0.0)) for q, kl in zip(train_losses, kls, strict=True)]
    return float(widening(len(each)) * np.std(each, ddof=1) / math.sqrt(len(each)))


def _equal_weight_chains(log_masses: np.ndarray) -> np.ndarray:
    """Per live run, flat indices that resample it."""
    size, live = log_masses.shape[1], np.flatnonzero(np.isfinite(log_masses).any(axis=1))
    return np.array([k * size + resample(special.softmax(log_masses[k]), size) for k in live])
