"""Rows that no rule took for a total or a header, and that would add a class if they were one."""

import numpy as np
import pandas as pd

from pacjax.data.cells import each, is_among, is_value
from pacjax.data.columns import holds
from pacjax.data.labels import EDGE, RARE
from pacjax.data.readers._records import Request

# The classes with this share of the rows show what a label looks like.
_COMMON = 0.05


def _is_unlike(classes: np.ndarray, is_common: np.ndarray) -> np.ndarray:
    """For each class: is it a word among numbers, a fraction among whole ones, or far larger?"""
    if classes.dtype.kind == "b":
        return np.zeros(len(classes), bool)
    if classes.dtype.kind not in "if":
        is_number = each(is_value, classes, False)
        is_uniform = len(set(is_number[is_common])) == 1
        return is_uniform & (is_number != is_number[is_common][0])
    is_whole = classes == np.round(classes)
    is_large = np.abs(classes) > 2 * np.abs(classes[is_common]).max() + len(classes)
    return is_large | (is_whole[is_common].all() & ~is_whole)


def check_strays(column: pd.Series, labels: np.ndarray, request: Request) -> None:
    """Refuse a class that has two of these: a row or two, rows only at the ends, another form."""
    classes, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_rare = counts <= RARE
    if 2 * counts[is_rare].sum() >= len(labels):  # where most are rare, that says nothing
        return
    edge = min(EDGE, max(len(labels) // 8, 1))
    is_inside = np.bincount(index[edge:-edge], minlength=len(classes)) > 0
    is_common = is_inside & (counts >= _COMMON * len(labels))
    is_unlike = _is_unlike(classes, is_common) if is_common.any() else False
    # A total may be repeated for each group, so one of another form counts wherever it lies.
    is_stray = is_unlike & (is_rare | ~is_inside)
    if len(classes) > 2:  # a table needs its second class, however rare
        is_stray |= is_rare & ~is_inside
    is_stray &= ~is_among(classes, request.kept)
    if request.like:
        is_stray &= ~np.isin(classes, request.like.y)
    if is_stray.any():
        row = int(is_stray[index].argmax())
        raise ValueError(
            f"{holds(column, row)}, a label that only {counts[index[row]]} of {len(labels):,} rows "
            "have. If that row is a total, a header or a remark, delete it: it would add a class. "
            "If it is data, name each class with --class."
        )
