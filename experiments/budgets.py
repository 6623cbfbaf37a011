"""Whether each engine keeps a time budget, or refuses it early with a time that would do.

Each call has a new process and no cache on disk. A refused call is made again with the time that
its message names, if that is at most --longest.
"""

import functools
import os
import re
import time
from collections.abc import Callable
from typing import Any

import common
import numpy as np

import pacjax
from pacjax import priors

_BUDGETS = (10, 60)


def rows(num_rows: int, num_columns: int, num_classes: int, noise: float) -> tuple[Any, Any]:
    """A linear teacher, whose scores are blurred by ``noise``."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(num_rows, num_columns)).astype(np.float32)
    scores = x @ rng.normal(size=(num_columns, num_classes)) / np.sqrt(num_columns)
    return x, (scores + noise * rng.normal(size=scores.shape)).argmax(axis=1)


def _case(prior: Any, *shape: Any, **options: Any) -> Callable[..., Any]:
    verb = pacjax.compare if isinstance(prior, dict) else pacjax.analyze
    return functools.partial(verb, prior, *rows(*shape), progress=False, **options)


CASES: dict[str, Callable[[], Callable[..., Any]]] = {
    "direct, effort 1e5": lambda: _case(priors.linear(), 200, 10, 2, 0, effort=1e5),
    "twisted, effort 1e5": lambda: _case(priors.rbf(3.0), 500, 10, 2, 0, effort=1e5, tolerance=0),
    "twisted, 6,000 rows": lambda: _case(priors.rbf(3.0), 6000, 10, 2, 0.2, method="gp"),
    "annealed network": lambda: _case(priors.mlp(), 1000, 20, 2, 0.2, method="smc"),
    "annealed, to a set": lambda: _case(priors.mlp(), 1000, 20, 2, 0, tolerance=0),
    "annealed, large": lambda: _case(priors.mlp((256, 256)), 5000, 200, 10, 0.2, method="smc"),
    "Gaussian, linear": lambda: _case(priors.linear(), 50_000, 400, 10, 0.2, effort=100),
    "Gaussian, wide": lambda: _case(priors.linear(), 6000, 4096, 2, 0.2),
    "Gaussian, process": lambda: _case(priors.rbf(5.0), 60_000, 20, 10, 0.2),
    "diagonal, large": lambda: _case(priors.mlp((256, 256)), 20_000, 200, 10, 0.2, effort=100),
    "learned process": lambda: _case(priors.rbf(3.0), 8000, 10, 2, 0.2, prior_fraction=0.5),
    "learned network": lambda: _case(priors.mlp(128), 8000, 50, 4, 0.2, prior_fraction=0.5),
    "compare, tables": lambda: _case(priors.tables(), 3000, 20, 2, 0.2),
    "compare, with a network": lambda: _case(
        {"linear": priors.linear(), "mlp": priors.mlp()}, 500, 10, 2, 0.2
    ),
}


def budgeted(case: str, seconds: float) -> dict[str, Any]:
    call = CASES[case]()
    row: dict[str, Any] = {"case": case, "budget": seconds}
    began = time.perf_counter()
    try:
        found = call(max_seconds=seconds)
        row["bound"] = getattr(found, "best", found).bound
    except ValueError as error:  # a comparison in which all priors ran out of time is one too
        row["advised"] = float(re.findall(r"Pass max_seconds=(\d+)", str(error))[-1])
    return row | {"seconds": time.perf_counter() - began}


def main() -> None:
    os.environ["PACJAX_CACHE"] = "off"
    options = common.parser(__doc__)
    options.add_argument("--case", action="append", choices=CASES, help="by default, all")
    options.add_argument("--budget", action="append", type=float, help="by default, 10 and 60")
    options.add_argument("--longest", type=float, default=120, help="advice that is still tried")
    arguments = options.parse_args()
    experiment = common.Experiment("budgets", arguments, isolated=True)

    def step(case: str, seconds: float) -> dict[str, Any]:
        return experiment.step(f"{case}, {seconds:g} s", functools.partial(budgeted, case, seconds))

    found = []
    for case in arguments.case or CASES:
        for seconds in arguments.budget or _BUDGETS:
            found.append(step(case, seconds))
            if found[-1].get("advised", np.inf) <= arguments.longest:
                found.append(step(case, found[-1]["advised"]))
    experiment.show("budgets", found)


if __name__ == "__main__":
    main()
