"""Turn the target column into labels."""

import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from pacjax.data.columns import listed
from pacjax.data.readers._records import Source


def make_labels(
    source: Source, name: str, values: np.ndarray, like: np.ndarray | None
) -> tuple[np.ndarray, list[str]]:
    """Return integers, floats, booleans or strings, and notes."""
    if (missing := pd.isna(values)).any():
        raise ValueError(
            f"Column {name!r} has no label in {missing.sum():,} of {len(values):,} rows, first at "
            f"{source.place(int(missing.argmax()))}. Fill them in or delete those rows; "
            "placeholders such as NA and ? count as no label."
        )
    if values.dtype.kind == "f":
        whole = (values == np.round(values)).all() and np.abs(values).max() < 2**53
        return values.astype(np.int64) if whole else values, []
    if values.dtype.kind == "M":
        raise ValueError(f"Column {name!r} holds dates. --target must name a column of classes.")

    counts = Counter(values)
    if (like is None or like.dtype.kind == "b") and set(map(_key, counts)) <= {"true", "false"}:
        return np.array([_key(label) == "true" for label in values]), []
    if like is not None and like.dtype.kind == "b":
        raise ValueError(
            f"Column {name!r} holds {listed(counts)}, but the training labels are true and false. "
            "Write them the same way in both files."
        )
    spellings: dict[str, str] = {}
    known = [] if like is None else np.unique(like).tolist()
    for label in known + sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(_key(label), label)
    chosen = {label: spellings[_key(label)] for label in counts}
    notes = [f"Label {old!r} was read as {new!r}." for old, new in chosen.items() if old != new]
    return np.array([chosen[label] for label in values]), notes[:10]


def _key(label: str) -> str:
    """'Yes' and 'yes.' are one class, but 'A' and 'a', or 'Aa' and 'AA', may well be two."""
    label = re.sub(r"(?<=[^\W\d]{2})[.,;]\Z", "", unicodedata.normalize("NFKC", label))
    return label.casefold() if len(label) > 2 or label.casefold() == "no" else label
