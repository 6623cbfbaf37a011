"""Turn the target column into labels."""

import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pandas as pd

from pacjax.data.cells import MISSING, NO_VALUE, each, is_among, tidy
from pacjax.data.columns import CONVENTIONS, Rule
from pacjax.data.readers._records import Source


def make_labels(
    source: Source, decimal: str | None, kept: Collection[str], like: np.ndarray | None
) -> np.ndarray:
    """Integers, floats, booleans or strings. ``kept`` words are never placeholders."""
    name, cells, places = source.label, source.columns[source.label], source.places
    codes, spelled = pd.factorize(each(tidy, cells, "", object))
    firsts, kind = np.unique(codes, return_index=True)[1], like is not None and like.dtype.kind
    values = Rule("number", (decimal or ".", ",", ".")).read(cells[firsts])
    is_word = np.isnan(values) & ~is_among(spelled, NO_VALUE.difference(kept))
    is_text = is_word.any() or np.isnan(values).all()
    if (missing := is_among(spelled, (MISSING if is_text else NO_VALUE).difference(kept))).any():
        word = spelled[missing.argmax()]
        raise ValueError(
            f"Column {name!r} has no label in {missing[codes].sum():,} of {len(codes):,} rows, "
            f"first at {places.name} {places[firsts[missing.argmax()]]}. Fill them in or delete "
            f"those rows.{f' If {word!r} is a class, give --not-missing={word}' * bool(word)}"
        )
    if not np.isnan(Rule("date", CONVENTIONS["date"]).read(cells[firsts])).any():
        raise ValueError(f"Column {name!r} holds dates. --target must name a column of classes.")
    keys = np.array([_key(label) for label in spelled])
    is_truth = np.isin(keys, ["true", "false"])
    unfit = np.isnan(values) if kind in ("i", "f") else (kind == "b") & ~is_truth
    if unfit.any():
        what = "true and false" if kind == "b" else "numbers"
        raise ValueError(
            f"{source.holds(name, firsts[unfit][0])}, but the training table has {what}."
        )
    # 1 and 1.0 are one class, but 1.1 and 1.10 are two.
    is_whole = (values == np.round(values)) & (np.abs(values) < 2**53)
    merges = len(set(values[~is_whole])) < (~is_whole).sum()
    if kind in ("i", "f") or not (kind or is_text or merges):
        return (values.astype(np.int64) if is_whole.all() else values)[codes]
    if kind in (False, "b") and is_truth.all():
        return (keys == "true")[codes]
    known = [] if like is None else np.unique(like).tolist()
    known += [label for _, label in sorted(zip(-np.bincount(codes), spelled, strict=True))]
    usual = {_key(label): label for label in reversed(known)}
    chosen = {label: usual[key] for label, key in zip(spelled, keys, strict=True)}
    source.notes.extend(
        [f"Label {a!r} was read as {b!r}." for a, b in chosen.items() if a != b][:10]
    )
    return np.array(list(chosen.values()))[codes]


def _key(label: str) -> str:
    """'Yes' and 'yes.' are one class, but 'A' and 'a', or 'Aa' and 'AA', may well be two."""
    label = re.sub(r"(?<=[^\W\d]{2})[.,;]\Z", "", unicodedata.normalize("NFKC", label))
    return label.casefold() if len(label) > 2 or label.casefold() == "no" else label
