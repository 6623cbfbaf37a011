"""One analysis after another, and the table of what each gave."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from pacjax import devices
from pacjax.analysis import analyze_study
from pacjax.certificate.baselines import COMMONEST
from pacjax.data.options import Options
from pacjax.data.study import Study
from pacjax.errors import CHEAPER
from pacjax.progress.bar import keeping, naming, worth_keeping
from pacjax.result import Result
from pacjax.storage import comparisons

_FIGURES = ["bound", "target", "log_mass", "log_mass_se", "kl", "train_loss", "test_loss"]
_NORMALIZER = ["log_normalizer", "log_normalizer_se"]
_COLUMNS = [*_FIGURES, "gap", "diagnostics", "seconds", "tied_with", "error"]
_COLUMNS += ["kl_per_row", COMMONEST, *_NORMALIZER]
_WORDS = {"target": "", "diagnostics": "failed", "tied_with": "", "error": ""}
INTERRUPTED = "Interrupted before it was done."
Failures = dict[Any, dict[str, Any]]


def analyze_each(
    jobs: Mapping[Any, tuple[Any, Callable[[], Study]]],
    options: Options,
    done: tuple[dict[Any, Result], Failures] | None = None,
    keep: Callable[[Any, dict[Any, Result], Failures], None] = lambda *_: None,
) -> tuple[dict[Any, Result], Failures]:
    """The results, with δ divided among all jobs, and a row for each job that has none.

    Jobs that are ``done`` are not run again. ``keep`` is called after each of the others.
    """
    results, settled = done or ({}, {})
    waiting = [name for name in jobs if name not in results and name not in settled]
    not_run = _WORDS | {"error": INTERRUPTED, "seconds": 0.0}
    failed = {name: settled.get(name, not_run) for name in jobs if name not in results}
    with keeping():
        for place, name in enumerate(waiting):
            if results:
                worth_keeping.set()
            began, clock = time.perf_counter(), options.clock.part(1 / (len(waiting) - place))
            own = dataclasses.replace(options, num_priors=len(jobs), clock=clock)
            prior, study = jobs[name]
            try:
                with naming(name):
                    results[name] = analyze_study(prior, study(), own)
            except KeyboardInterrupt:
                if not (results and devices.is_alone()):
                    raise
                break
            except Exception as error:  # the user's own model may raise anything
                why = f"{type(error).__name__}: {error}"
                failed[name] = not_run | {"error": why, "seconds": time.perf_counter() - began}
            else:
                del failed[name]
            keep(name, results, failed)
            if name in results and results[name]._interrupted:
                break
    return results, failed


def ranked(results: dict[Any, Result]) -> dict[Any, Result]:
    return dict(sorted(results.items(), key=lambda item: item[1].bound))


def tabulate(results: dict[Any, Result], failed: Failures) -> pd.DataFrame:
    rows = {name: _row(name, results) for name in results} | failed
    return pd.DataFrame(list(rows.values()), comparisons.prior_index(rows), _COLUMNS)


def _verdict(result: Result) -> str:
    if any(warning.startswith(CHEAPER) for warning in result.warnings):
        return CHEAPER.lower()
    if result._poor_mixing:
        return "poor mixing"
    return "see warnings" if result.warnings else "ok"


def _row(name: Any, results: dict[Any, Result]) -> dict[str, Any]:
    result = results[name]
    test_loss = math.nan if result.test_loss is None else result.test_loss

    def is_tied(other: Result) -> bool:
        error = math.hypot(result._draws.bound_se, other._draws.bound_se)
        return other is not result and abs(other.bound - result.bound) <= 2 * error

    figures = {figure: getattr(result, figure) for figure in _FIGURES + _NORMALIZER}
    return figures | {
        "test_loss": test_loss,
        "gap": result.bound - test_loss,
        "diagnostics": _verdict(result),
        "seconds": result.seconds,
        "tied_with": ", ".join(str(key) for key, other in results.items() if is_tied(other)),
        "error": "",
        "kl_per_row": result.kl / result.num_certified,
        COMMONEST: math.nan if (baseline := result.baselines[COMMONEST]) is None else baseline,
    }
