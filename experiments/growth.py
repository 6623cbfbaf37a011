"""How time and memory grow with the classes, the sparse columns and the size of an embedding.

Each size has a new process, so its time includes compilation. The peer is scikit-learn's logistic
regression on the same rows, which fits one classifier and certifies nothing.
"""

import functools
import os
import time
import warnings
from collections.abc import Callable
from typing import Any

import common
import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import pacjax
from pacjax import priors

_NUM_ROWS = 10_000
_NUM_TEST = 2000
_NUM_WORDS = 60


def clusters(num_classes: int, num_columns: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unit length around a centre for each class, as embeddings are."""
    rng = np.random.default_rng(0)
    y = rng.integers(num_classes, size=_NUM_ROWS + _NUM_TEST)
    x = rng.standard_normal((len(y), num_columns), np.float32)
    x += rng.standard_normal((num_classes, num_columns), np.float32)[y] / spread
    return x / np.linalg.norm(x, axis=1, keepdims=True), y


def words(num_columns: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Counts by Zipf's law. A fifth of a row's words come from those that its class favours."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=_NUM_ROWS + _NUM_TEST)
    ranks = (num_columns ** rng.random((len(y), _NUM_WORDS))).astype(int) - 1
    telling = slice(_NUM_WORDS // 5)
    ranks[:, telling] += y[:, None] - ranks[:, telling] % 2
    places = np.repeat(np.arange(len(y)), _NUM_WORDS), ranks.ravel()
    return sparse.csr_array((np.ones(ranks.size), places), (len(y), num_columns)), y


CASES: dict[str, tuple[Callable[[int], tuple[Any, np.ndarray]], tuple[int, ...]]] = {
    "classes": (lambda size: clusters(size, 64, 0.5), (100, 1000)),
    "classes, one column": (lambda size: clusters(size, 1, 1.0), (240, 2400)),
    "sparse columns": (words, (10_000, 100_000, 1_000_000)),
    "embedding": (lambda size: clusters(2, size, np.sqrt(size) / 3), (384, 4096)),
}


def measured(case: str, size: int, is_peer: bool) -> dict[str, float]:
    x, y = CASES[case][0](size)
    if x.shape[1] == 1:  # unit length would leave only a sign
        x = (y + np.random.default_rng(0).random(len(y)))[:, None] / size
    train = x[:_NUM_ROWS], y[:_NUM_ROWS]
    test = x[_NUM_ROWS:], y[_NUM_ROWS:]
    began = time.perf_counter()
    if is_peer:
        warnings.simplefilter("ignore", ConvergenceWarning)
        found = {"error": 1 - LogisticRegression().fit(*train).score(*test)}
    else:
        classes = np.arange(y.max() + 1)
        result = pacjax.analyze(priors.linear(), *train, test=test, classes=classes, progress=False)
        found = {"bound": result.bound, "error": result.vote_test_loss}
    return found | {"seconds": time.perf_counter() - began, "GB": common.peak_memory_gb()}


def main() -> None:
    os.environ["PACJAX_CACHE"] = "off"
    options = common.parser(__doc__)
    options.add_argument("--case", action="append", choices=CASES, help="by default, all")
    arguments = options.parse_args()
    experiment = common.Experiment("growth", arguments, isolated=True)
    rows = []
    for case in arguments.case or CASES:
        for size in CASES[case][1]:
            ours, peer = (
                experiment.step(
                    f"{case}, {size}, {who}", functools.partial(measured, case, size, k)
                )
                for k, who in enumerate(["pacjax", "peer"])
            )
            peer = {f"peer's {name}": value for name, value in peer.items()}
            rows.append({"case": case, "size": size} | ours | peer)
    experiment.show("growth", rows)


if __name__ == "__main__":
    main()
