"""Turn the target column into labels."""

import re
import unicodedata

import numpy as np
import pandas as pd

from pacjax.data.cells import MISSING, NO_VALUE, each, is_among, tidy
from pacjax.data.columns import CONVENTIONS, Rule, holds
from pacjax.data.readers._records import Request


def make_labels(column: pd.Series, request: Request) -> np.ndarray:
    """Integers, floats, booleans or strings."""
    codes, spelled = pd.factorize(each(tidy, column, "", object))
    firsts = column.iloc[np.unique(codes, return_index=True)[1]]
    values = Rule("number", (request.decimal or ".", ",", ".")).read(firsts)
    kept, is_unread = request.kept, np.isnan(values)
    is_text = is_unread.all() or (is_unread & ~is_among(spelled, NO_VALUE - kept)).any()
    if (missing := is_among(spelled, (MISSING if is_text else NO_VALUE) - kept)).any():
        word, places = spelled[missing][0], firsts.index[missing]
        raise ValueError(
            f"Column {column.name!r} has no label in {missing[codes].sum():,} of {len(codes):,} "
            f"rows, first at {places.name} {places[0]}. Fill them in or delete those rows."
            + f" If {word!r} is a class, give --not-missing={word}"
            * bool(word)
        )
    if not np.isnan(Rule("date", CONVENTIONS["date"]).read(firsts)).any():
        raise ValueError(f"Column {column.name!r} holds dates. --target must name the classes.")
    keys, kind = (
        np.array([*map(_key, spelled)]),
        request.like.y.dtype.kind if request.like else None,
    )
    is_truth = np.isin(keys, ["true", "false"])
    if (unfit := is_unread if kind in ("i", "f") else (kind == "b") & ~is_truth).any():
        what = "true and false" if kind == "b" else "numbers"
        where = holds(firsts, unfit.argmax())
        raise ValueError(f"{where}, but the training table has {what}. Write both alike.")
    # 1 and 1.0 are one class, but 1.1 and 1.10 are two.
    is_whole = (values == np.round(values)) & (np.abs(values) < 2**53)
    merges = len(set(values[~is_whole])) < (~is_whole).sum()
    if kind in ("i", "f") or not (kind or is_text or merges):
        return (values.astype(np.int64) if is_whole.all() else values)[codes]
    if kind in (None, "b") and is_truth.all():
        return (keys == "true")[codes]
    known = np.unique(request.like.y).tolist() if request.like else []
    known += [label for _, label in sorted(zip(-np.bincount(codes), spelled, strict=True))]
    usual = {_key(label): label for label in reversed(known)}
    chosen = {label: usual[_key(label)] for label in spelled}
    request.notes += [f"Label {a!r} was read as {b!r}." for a, b in chosen.items() if a != b][:10]
    return np.array(list(chosen.values()))[codes]


def _key(label: str) -> str:
    """'Yes' and 'yes.' are one class, but 'A' and 'a', or 'Aa' and 'AA', may well be two."""
    label = re.sub(r"(?<=[^\W\d]{2})[.,;]\Z", "", unicodedata.normalize("NFKC", label))
    return label.casefold() if len(label) > 2 or label.casefold() == "no" else label
