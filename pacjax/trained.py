"""The bound for a classifier that was trained elsewhere, from rows that it never saw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from pacjax import bounds
from pacjax.bounds.checks import open_unit
from pacjax.data.arrays import check_lengths, evenly_spaced
from pacjax.data.labels import check_labels, positions
from pacjax.data.named import is_named, take_rows
from pacjax.report import text
from pacjax.single import Single

# These many rows are also predicted one at a time.
_NUM_ALONE = 16
_AS_LABELS = (
    "Pass a function that gives labels, such as lambda x: model.predict(x).argmax(axis=1) for "
    "class scores, or lambda x: model.predict(x) > 0.5 for chances."
)


@dataclasses.dataclass(frozen=True, repr=False)
class HeldOutBound:
    """With probability 1 − ``delta`` over the rows, the true error is at most ``bound``."""

    bound: float
    delta: float
    num_errors: int
    num_test: int
    class_bounds: dict[Any, float]
    baselines: dict[str, float]

    @property
    def test_loss(self) -> float:
        return self.num_errors / self.num_test

    def __float__(self) -> float:
        return self.bound

    def __repr__(self) -> str:
        counts = self.num_errors, self.num_test, self.baselines["commonest_class_error"]
        return text.trained_report(self.bound, self.delta, *counts)


def _predicted(predict: Callable[[Any], Any], x: Any, num_rows: int) -> np.ndarray:
    found = np.asarray(predict(x))
    if found.size != num_rows or found.shape[:1] not in ((), (num_rows,)):
        raise ValueError(
            f"For {num_rows} rows the model gave an array of shape {found.shape}, and not one "
            f"label for each. {_AS_LABELS}"
        )
    return check_labels(found.reshape(num_rows), "The model's prediction")


def _read_as_labels(found: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Positions in ``classes``. A class that these rows happen to lack is −1, and so an error."""
    index = positions(found, classes)
    strays = found[index < 0]
    fractions = strays.dtype.kind == "f" and (strays != np.round(strays)).any()
    if fractions or (len(strays) == len(found) and len(classes) > 1):
        raise ValueError(
            f"The model gave {strays[:1].tolist()[0]!r}, which is none of the labels in y "
            f"({classes.tolist()!r:.80}). {_AS_LABELS}"
        )
    return index


def certify(model: Any, x: Any, y: Any, *, delta: float = 0.05) -> HeldOutBound:
    """Bound a trained classifier's true error, exactly, by Clopper and Pearson's interval.

    Args:
        model: Anything with ``predict(x)``, or a function of ``x``, that gives a label per row.
        x: Rows that played no part in training it or in choosing it, which pacjax cannot check.
            They go to the model as they are.
        y: Their labels.
        delta: The chance that the bound is wrong. To pick among K models, pass δ/K.

    >>> x = np.linspace(-1, 1, 100)
    >>> round(certify(lambda x: x > 0, x, x > 0).bound, 4)
    0.0295
    """
    delta, labels = open_unit("delta", delta), check_labels(y)
    predict = getattr(model, "predict", model)
    if not callable(predict):
        raise TypeError(f"model must have a predict method or be a function, but is {model!r:.80}.")
    for name, part in x.items() if is_named(x) else [(None, x)]:
        size = part.shape[0] if getattr(part, "shape", ()) else len(part)
        check_lengths(range(size), labels, ("x" if name is None else f"x[{name!r}]", "y"))
    if (n := len(labels)) == 0:
        raise ValueError("x has no rows. Pass rows that the model never saw.")
    classes, index = np.unique(labels, return_inverse=True)
    found = _predicted(predict, x, n)
    wrong = _read_as_labels(found, classes) != index
    rows = x.tocsr() if hasattr(x, "tocsr") else x
    # A process's draw is random, but afresh for each row, so its errors are still independent.
    for row in () if isinstance(model, Single) else np.unique(evenly_spaced(n, _NUM_ALONE)):
        if _predicted(predict, take_rows(rows, np.array([row])), 1)[0] != found[row]:
            raise ValueError(
                f"The model gives row {row} another label alone than among the others. So it "
                "depends on other rows, as batch normalisation does, or draws random numbers, as "
                "dropout does, and no bound holds. Put it in its mode for evaluation."
            )
    counts, errors = np.bincount(index), np.bincount(index, wrong).astype(int)
    each = {
        name: bounds.clopper_pearson(int(own), int(count), delta / len(classes))
        for name, own, count in zip(classes.tolist(), errors, counts, strict=True)
    }
    baselines = {"commonest_class_error": float(1 - counts.max() / n)}
    total = int(errors.sum())
    return HeldOutBound(bounds.clopper_pearson(total, n, delta), delta, total, n, each, baselines)
