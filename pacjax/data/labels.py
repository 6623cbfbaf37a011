"""The user's labels, and their positions in the list of classes."""

from typing import Any

import numpy as np


def check_labels(y: Any, name: str = "y") -> np.ndarray:
    """``y`` as a one-dimensional array with no missing value."""
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(
            f"{name} must hold one label per row, but has shape {labels.shape}. "
            f"For one-hot labels pass {name}.argmax(axis=1)."
        )
    if labels.dtype == object:
        missing = np.array([not isinstance(v, str) and not _is_number(v) for v in labels], bool)
    else:
        missing = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), bool)
    if missing.any():
        row = int(missing.argmax())
        raise ValueError(
            f"{name} is {labels[row]} in row {row}. Labels must be finite numbers, booleans or "
            "strings; drop the rows that have none."
        )
    return np.array(labels.tolist()) if labels.dtype == object else labels.copy()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) and bool(np.isfinite(value))


def encode_labels(y: Any, classes: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The classes in order, and each row's position among them."""
    labels = check_labels(y)
    if classes is None:
        known = np.unique(labels)
        if len(known) == 1:
            known = _usual_pair(known)
    else:
        known = check_labels(classes, "classes")
        if len(known) < 2 or len(np.unique(known)) < len(known):
            raise ValueError(
                f"classes must list two or more distinct labels, but is {known.tolist()}."
            )
    index = positions(labels, known)
    if (index < 0).any():
        row = int(index.argmin())
        raise ValueError(
            f"y is {labels[row].item()!r} in row {row}, which is not in classes={known.tolist()}. "
            "List every label in classes."
        )
    return known, index


def positions(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's position in ``classes``, or −1 where it has none."""
    place = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([place.get(label, -1) for label in labels.tolist()], np.int32)


def is_usual_pair(classes: np.ndarray) -> bool:
    """Whether a sample that lacked one of these classes would be read in the same way."""
    return classes.dtype.kind in "biuf" and classes.tolist() in ([0, 1], [-1, 1])


def _usual_pair(seen: np.ndarray) -> np.ndarray:
    """The two classes that a sample of one class is read as."""
    if seen.dtype.kind in "biuf" and seen[0] in (0, 1):
        return np.array([0, 1]).astype(seen.dtype)
    if seen.dtype.kind in "if" and seen[0] == -1:
        return np.array([-1, 1], seen.dtype)
    raise ValueError(
        f"Every label is {seen[0].item()!r}, so the other class is unknown. "
        "Pass classes=[negative, positive]."
    )
