"""The rows that count if equal rows are copies, and held-out rows that are not held out.

docs/guarantee.md says why the larger of two bounds holds under either reading.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pacjax.data.arrays import Rows, evenly_spaced
from pacjax.data.equal_rows import Stack, first_of_each, group_rows
from pacjax.data.sparse import SparseRows

REPEATS = ("auto", "independent")
# Two independent samples with no more distinct rows than this may well hold the same ones.
FEW_DISTINCT = 4
# Held-out rows are the training rows at this many times the matches that a new sample would have.
MATCHES_FACTOR = 3
# A copy of a file may have fewer digits, so its values are also compared in steps of this share of
# their column's range, as that many rows show it.
_COARSE_STEP = 1e-3
_NUM_FOR_RANGE = 1024


class Distinct(NamedTuple):
    """The places of the rows that count if equal rows are copies; None if they are no copies."""

    certified: np.ndarray | None = None
    """Each distinct row once, less any that equal a set-aside row."""
    test: np.ndarray | None = None
    """Each distinct held-out row once, less any that equal a training row."""


NO_COPIES = Distinct()


def check_repeats(repeats: object) -> str:
    if not isinstance(repeats, str) or repeats not in REPEATS:
        raise ValueError(f'repeats must be "auto" or "independent", but is {repeats!r}.')
    return repeats


def new_rows(groups: np.ndarray, earlier: np.ndarray) -> np.ndarray | None:
    """The place of the first row of each group that is not ``earlier``; None if that is all."""
    is_earlier = np.zeros(max(groups.max(), earlier.max(initial=0)) + 1, bool)
    is_earlier[earlier] = True
    firsts = first_of_each(groups)
    places = firsts[~is_earlier[groups[firsts]]]
    return None if len(places) == len(groups) else places


def distinct_rows(
    rows: Rows, earlier: Sequence[Rows] = (), columns: np.ndarray | None = None
) -> np.ndarray | None:
    """The places of ``rows`` that count if equal rows are copies, or None if all do.

    Args:
        rows: Those that are to give a bound.
        earlier: Rows that shaped the classifier.
        columns: The places in a flattened row that it reads; by default all.
    """
    groups = Stack([*earlier, rows], columns).copies()
    size = len(rows.x)
    return None if groups is None else new_rows(groups[-size:], groups[:-size])


def _coarse_steps(x: np.ndarray) -> np.ndarray:
    some = x[evenly_spaced(len(x), min(len(x), _NUM_FOR_RANGE))]
    if isinstance(some, SparseRows):  # most of its columns show no range on so few rows
        return np.full(x.shape[1], _COARSE_STEP * np.abs(some.matrix.data).max(initial=0))
    return np.ptp(_COARSE_STEP * some.astype(np.float64).reshape(len(some), -1), axis=0)


def check_held_out(
    training: Sequence[Rows], test: Rows, columns: np.ndarray | None, repeats: str, name: str
) -> None:
    """Refuse held-out rows that are the training rows, or mostly so. ``name`` is their argument."""
    parts = [*training, test]
    steps = _coarse_steps(training[-1].x)
    for rounding in (np.where(steps > 0, steps, 1), None):
        with np.errstate(over="ignore"):
            trained, held = np.split(group_rows(parts, columns, rounding)[1], [-len(test.x)])
        if _are_the_same(trained, held):
            raise same_rows(name)
        if repeats == "auto" and _is_mostly_among(held, trained):
            raise _shared_rows(trained, held, name)
    # A test on every point of a small grid holds the training rows too, and rightly so.
    is_superset = repeats == "auto" and _is_mostly_among(trained, held)
    if is_superset and Stack(parts, columns).copies() is not None:
        raise _shared_rows(trained, held, name)


def _are_the_same(trained: np.ndarray, held: np.ndarray) -> bool:
    """Of two sets of rows, each given by the numbers that equal rows share."""
    if len(trained) != len(held) or trained.max() == 0:
        return False
    in_any_order = np.array_equal(np.bincount(trained), np.bincount(held))
    return np.array_equal(trained, held) or (in_any_order and trained.max() >= FEW_DISTINCT)


def match_rate(counts: np.ndarray) -> float:
    """About how often a new row equals one of a sample, given how often each of those occurs."""
    return float((counts[counts > 1].sum() + 1) / counts.sum())


def _is_mostly_among(rows: np.ndarray, others: np.ndarray) -> bool:
    """Beyond chance: a new row meets one of the others about as often as they meet each other."""
    counts = np.bincount(others, minlength=rows.max() + 1)
    by_chance = len(rows) * match_rate(counts)
    num_shared = (counts[rows] > 0).sum()
    return bool(num_shared > max(len(rows) / 2, MATCHES_FACTOR * by_chance + 1))


def _shared_rows(trained: np.ndarray, held: np.ndarray, name: str) -> ValueError:
    return ValueError(
        f"{np.isin(held, trained).sum():,} of the {len(held):,} rows in {name} are training rows, "
        "so they are not held out, and their loss would flatter the classifier. Pass rows that "
        "played no part in training. If they are new draws that coincide, pass "
        'repeats="independent" to the call that makes the certificate.'
    )


def same_rows(name: str) -> ValueError:
    return ValueError(
        f"The rows in {name} are the training rows, so nothing is held out, and their loss would "
        "flatter the classifier. Pass rows that played no part in training."
    )


def describe_certified(num_distinct: int, num_certified: int, has_aside: bool) -> str:
    others = " and from those set aside" if has_aside else ""
    return (
        f"Only {num_distinct:,} of the {num_certified:,} certified rows differ from each "
        f"other{others}, far fewer than chance would leave. They may be copies, as after "
        "oversampling or a join, whose added columns are not compared. So each bound is the "
        "larger of that from all rows and that from the distinct ones. If equal rows are "
        'independent draws, pass repeats="independent".'
    )


def describe_test(num_distinct: int, num_test: int) -> str:
    if num_distinct == 0:
        return (
            f"Each of the {num_test:,} held-out rows equals a training row, so there is no "
            "held-out loss. Split the rows before they are copied."
        )
    return (
        f"The held-out loss is that of {num_distinct:,} of the {num_test:,} held-out rows. The "
        "others equal a training row or each other, and may be copies."
    )
