"""Columns that only count the rows, and tables whose order gives their labels away."""

import math
import re

import numpy as np
import pandas as pd

# Fewer values than this could be in order by chance.
_FEWEST_IN_ORDER = 10
# A counter may skip the numbers of deleted rows, and so run up to this many times as fast as they.
_MOST_STRIDE = 1.5
# Labels follow the order if they change this many standard deviations less often than by chance.
_DEVIATIONS = 3.5
# A column that numbers the rows from the start needs no question if its name says so, or if it has
# none. Rows that are held out or set aside may have taken this many of the first numbers.
_LATEST_START = 10
_NUMBERING = re.compile(
    r"(?i)\d+|column \d+|[ikn]|(counter|seq|serial|rec|obs|line|row|sample|case|visit|entry|item"
    r"|patient|subject|num|order|pos|running)\w*( \w+)?\.?"
)


def _steps(values: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """How far the values, and the places, move between rows. None unless they move one way."""
    order = np.argsort(places, kind="stable")
    order = order[~np.isnan(values[order])]
    with np.errstate(over="ignore"):
        steps = np.diff(values[order])
    if len(order) < _FEWEST_IN_ORDER or not ((steps > 0).all() or (steps < 0).all()):
        return None
    return np.abs(steps), np.diff(places[order].astype(np.float64))


def is_in_order(values: np.ndarray, places: np.ndarray) -> bool:
    """Whether the values rise or fall strictly with the rows' places."""
    return _steps(values, places) is not None


def counts_rows(values: np.ndarray, places: np.ndarray) -> bool:
    """Whether whole numbers keep step with the rows' places, as sorted measurements do not."""
    if (found := _steps(values, places)) is None:
        return False
    steps, gaps = found
    is_even = np.array_equal(steps * gaps[0], gaps * steps[0])
    is_dense = (steps >= gaps).all() and steps.sum() <= _MOST_STRIDE * gaps.sum()
    return bool(is_even or is_dense)


def _come_in_runs(labels: np.ndarray) -> bool:
    """Wald and Wolfowitz's test, for any number of classes."""
    codes = pd.factorize(labels)[0]
    if (n := float(len(codes))) < 2:
        return False
    sizes = np.bincount(codes).astype(np.float64)
    squares = (sizes**2).sum()
    mean = n + 1 - squares / n
    variance = (squares * (squares + n * (n + 1)) - 2 * n * (sizes**3).sum() - n**3) / (n**3 - n**2)
    num_runs = 1 + np.count_nonzero(np.diff(codes))
    return bool(variance > 0 and mean - num_runs > _DEVIATIONS * math.sqrt(variance))


def check_counter(name: str, values: np.ndarray, labels: np.ndarray) -> None:
    """Refuse to drop a column as a counter if the labels follow it."""
    if _NUMBERING.fullmatch(name.strip()) and 0 <= np.nanmin(values) <= _LATEST_START:
        return
    if _come_in_runs(labels[np.argsort(values, kind="stable")]):
        raise ValueError(
            f"Column {name!r} keeps step with the rows, as a counter does, and the labels follow "
            "it. If it is a counter, it would predict no new row: delete it. If it is a "
            "measurement by which the table is sorted, shuffle the rows and number them afresh."
        )
