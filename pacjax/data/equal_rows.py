"""Which rows of a table are equal, and whether chance could have made so many so.

Equal rows are independent draws that coincide, or copies from a join or from oversampling. Taking
them for copies only ever raises a bound, so the rule here is free to look at every row.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from pacjax.data.arrays import Rows, evenly_spaced
from pacjax.data.sparse import SparseRows

# Cells that are hashed at once, so that memory does not grow with the table.
_BLOCK_CELLS = 1 << 18
# Columns that are copied out of a table at once.
_GATHERED = 16
# A column with at most this many values is a category. A table with so few distinct rows is too
# small for their counts to show anything.
_FEW = 16
# Copies are suspected at this many times the repeated rows that chance gives. Honest columns
# depend on each other, so a lower factor would loosen the bounds of ordinary tables.
_REPEATS_FACTOR = 3
# The same for equal pairs and for distinct rows, which dependent columns move much further.
_WIDE_FACTOR = 10
# A column in which more than this share of the values are new is a key, a time or a measurement.
_UNIQUE_SHARE = 0.9
# Wider rows are images or embeddings, which come from no join, and looking for one would be slow.
_MOST_JOINED_COLUMNS = 256
# Pairs of measurements that are tried as the mark of one original row, and the ties read for each.
_NUM_PAIRS = 3
_NUM_TIES = 1000
# A measurement belongs to the original row if it is equal in this share of those ties. Others are
# between two originals whose rounded measurements coincide.
_AGREEMENT = 0.8


def _rounded(values: np.ndarray) -> np.ndarray:
    """In float32, so that a row still equals itself after a trip through a file or a device."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32) + np.float32(0)  # adding zero makes −0.0 and 0.0 one


def _bits(values: np.ndarray) -> np.ndarray:
    bits = _rounded(values).view(np.uint32)
    # Small whole numbers differ only in their high bits, which a product would push out.
    bits ^= bits >> np.uint32(16)
    return bits


def row_keys(
    x: np.ndarray, columns: np.ndarray | None = None, steps: np.ndarray | None = None
) -> np.ndarray:
    """A 64-bit hash of each row.

    Args:
        x: The rows.
        columns: The places in a flattened row that count; by default all.
        steps: For every place, what its values are rounded to first.
    """
    places = slice(None) if columns is None else columns
    factors = np.random.PCG64(0).random_raw(math.prod(x.shape[1:]))[places] | np.uint64(1)
    if isinstance(x, SparseRows):  # a zero adds nothing to a key
        stored = x.matrix
        values = stored.data if steps is None else np.rint(stored.data / steps[stored.indices])
        sums = np.cumsum(np.r_[np.uint64(0), _bits(values) * factors[stored.indices]])
        return np.diff(sums[stored.indptr])
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    keys = np.empty(len(flat), np.uint64)
    size = max(_BLOCK_CELLS // flat.shape[1], 1)
    for start in range(0, len(flat), size):
        block = flat[start : start + size, places]
        block = block if steps is None else np.rint(block / steps[places])
        keys[start : start + size] = np.einsum("ij,j->i", _bits(block), factors, dtype=np.uint64)
    return keys


def digest(keys: np.ndarray) -> str:
    """Of all the rows with these keys, in any order. It tells nothing of any one of them."""
    return hashlib.sha256(np.sort(keys).astype("<u8").tobytes()).hexdigest()


def _codes(values: np.ndarray) -> np.ndarray:
    """Numbers from 0, in the order of first appearance."""
    return pd.factorize(values, use_na_sentinel=False)[0]


def _refined(groups: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return _codes(groups * (codes.max() + 1) + codes)


def group_rows(
    parts: Sequence[Rows], columns: np.ndarray | None, steps: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers that equal inputs share, and numbers that equal inputs with equal labels share."""
    by_input = _codes(np.concatenate([row_keys(part.x, columns, steps) for part in parts]))
    labels = np.concatenate([part.y for part in parts])
    return by_input, _refined(by_input, _codes(labels if labels.ndim == 1 else row_keys(labels)))


def first_of_each(groups: np.ndarray) -> np.ndarray:
    """The places at which a group appears for the first time."""
    return np.flatnonzero(~pd.Series(groups).duplicated().to_numpy())


class Stack:
    """Several sets of labelled rows as one table, without a copy of their inputs."""

    def __init__(self, parts: Sequence[Rows], columns: np.ndarray | None = None) -> None:
        """``columns`` are the places in a flattened row that count; by default all."""
        self._parts = parts
        self._is_sparse = isinstance(parts[0].x, SparseRows)
        self._inputs = [] if self._is_sparse else [p.x.reshape(len(p.x), -1) for p in parts]
        width = math.prod(parts[0].x.shape[1:])
        self._columns = np.arange(width) if columns is None else columns
        self._input_groups, self.groups = group_rows(parts, columns)
        """A number for each row. Rows with equal inputs and equal labels share one."""

    def copies(self) -> np.ndarray | None:
        """Like ``groups``, if equal rows far outnumber what chance gives; otherwise None."""
        joined = [Stack(self._parts, columns) for columns in self._joined_columns()]
        guesses = [stack for stack in joined if stack._fixes_labels()]
        # The fewest distinct rows give the largest bound, and so the safest.
        for stack in [*sorted(guesses, key=lambda stack: stack.groups.max()), self]:
            if stack._is_beyond_chance():
                return stack.groups
        return None

    def _each_column(self) -> Iterator[np.ndarray]:
        """A few are gathered at once, since reading one down a long table misses the cache."""
        for start in range(0, len(self._columns), _GATHERED):
            places = self._columns[start : start + _GATHERED]
            size = _BLOCK_CELLS // _GATHERED
            blocks = [
                _rounded(x[first : first + size, places].T)
                for x in self._inputs
                for first in range(0, len(x), size)
            ]
            yield from np.ascontiguousarray(np.hstack(blocks))

    def _joined_columns(self) -> Iterator[np.ndarray]:
        """Guesses at the columns that a join has copied, beside others that it has added."""
        if self._is_sparse or len(self._columns) > _MOST_JOINED_COLUMNS:
            return
        sizes = np.array([_num_values(column) for column in self._each_column()])
        repeats = sizes <= _UNIQUE_SHARE * len(self.groups)
        # A join keeps each table's columns side by side.
        is_measured = repeats & (sizes > _FEW)
        pairs = list(itertools.pairwise(self._columns[is_measured]))
        picks = set(evenly_spaced(len(pairs), _NUM_PAIRS)) if pairs else set()
        guesses = {tuple(self._equal_along_with(pairs[pick], is_measured)) for pick in picks}
        for columns in sorted(guesses | {tuple(self._columns[repeats])}):
            if 0 < len(columns) < len(self._columns):
                yield np.array(columns)

    def _equal_along_with(self, pair: tuple[int, int], is_measured: np.ndarray) -> np.ndarray:
        """The columns that are equal in two rows whenever these two, and their like, are."""
        groups = _codes(np.concatenate([row_keys(x, np.array(pair)) for x in self._inputs]))
        firsts = first_of_each(groups)[groups]
        later = np.flatnonzero(firsts != np.arange(len(groups)))
        if len(later) < (1 - _UNIQUE_SHARE) * len(groups):
            return self._columns
        later = later[evenly_spaced(len(later), _NUM_TIES)]
        is_equal = self._cells(later) == self._cells(firsts[later])
        go_along = is_measured & (is_equal.mean(axis=0) >= _AGREEMENT)
        are_copies = is_equal[:, go_along].all(axis=1)
        return self._columns[is_equal[are_copies].all(axis=0)]

    def _cells(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), len(self._columns)), np.float32)
        start = 0
        for x in self._inputs:
            is_own = (start <= rows) & (rows < start + len(x))
            found[is_own] = _rounded(x[rows[is_own] - start][:, self._columns])
            start += len(x)
        return found

    def _fixes_labels(self) -> bool:
        """Rows that merely share a town, and all that goes with it, differ in their labels."""
        num_distinct = self.groups.max() + 1
        is_fixed = num_distinct == self._input_groups.max() + 1
        return bool(is_fixed and num_distinct <= _UNIQUE_SHARE * len(self.groups))

    def _is_beyond_chance(self) -> bool:
        counts = np.bincount(self.groups)
        num_rows = len(self.groups)
        num_repeats = num_rows - len(counts)
        if num_repeats <= _REPEATS_FACTOR:
            return False
        # Shuffling so many columns apart would take as long as making them dense.
        if self._is_sparse:
            return True
        is_varied = len(counts) > _FEW
        # Independent draws do not all come in pairs, or in fives.
        if is_varied and np.gcd.reduce(counts) > 1:
            return True
        if self._is_a_grid():
            return False
        by_chance, has_measurements = self._counts_by_chance()
        if num_repeats > _REPEATS_FACTOR * (num_rows - len(by_chance) + 1):
            return True
        # Where chance repeats a third of the rows that test is blind, and these two still see.
        too_few_distinct = _WIDE_FACTOR * len(counts) < len(by_chance)
        too_many_pairs = _num_pairs(counts) > _WIDE_FACTOR * (_num_pairs(by_chance) + 1)
        return is_varied and (too_few_distinct or (has_measurements and too_many_pairs))

    def _is_a_grid(self) -> bool:
        """Whether a few categories, most of whose combinations occur, fix all the other columns."""
        num_inputs = self._input_groups.max() + 1
        groups = np.zeros(len(self.groups), np.int64)
        sizes: list[int] = []
        for codes in self._variables():
            finer = _refined(groups, codes)
            if finer.max() > groups.max():
                groups = finer
                sizes.append(int(codes.max()) + 1)
                if sizes[-1] > _FEW or math.prod(sizes) > 2 * num_inputs:
                    return False
        # One column that fixes the others may be the key of a join.
        return len(sizes) > 1 and num_inputs > max(sizes)

    def _counts_by_chance(self) -> tuple[np.ndarray, bool]:
        """How often each input occurs once the columns are shuffled apart.

        Categories stay with their class, since honest ones depend on each other through it. Also
        returns whether any column has more than a few values.
        """
        rng = np.random.default_rng(0)
        classes = _codes(np.concatenate([part.index for part in self._parts]))
        sizes = np.bincount(classes)
        by_class = np.argsort(classes, kind="stable")
        starts = (np.cumsum(sizes) - sizes)[classes]
        groups = np.zeros(len(classes), np.int64)
        has_measurements = False
        for codes in self._variables():
            if codes.max() < _FEW:
                donors = by_class[starts + rng.integers(sizes[classes])]
            else:
                donors = rng.permutation(len(codes))
                has_measurements = True
            groups = _refined(groups, codes[donors])
            if groups.max() + 1 == len(groups):
                break
        return np.bincount(groups), has_measurements

    def _variables(self) -> Iterator[np.ndarray]:
        """Each column as codes, but for those that rise with an earlier one, as its square does.

        Neighbouring indicators that exclude each other are one column.
        """
        rankings: set[int] = set()
        category = np.zeros(len(self.groups), np.int64)
        for values in self._each_column():
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
            if codes.max() > 1:
                ranking = hash((codes.tobytes(), np.argsort(distinct).tobytes()))
                if ranking not in rankings:
                    rankings.add(ranking)
                    yield codes
            elif codes.max() == 1:
                is_on = values == values.max()
                if category[is_on].any():
                    yield category
                    category = np.zeros_like(category)
                category[is_on] = category.max() + 1
        yield category


def _num_values(column: np.ndarray) -> int:
    """Sorting float32 is several times as fast as hashing them."""
    ordered = np.sort(column)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _num_pairs(counts: np.ndarray) -> int:
    return int(counts @ (counts - 1)) // 2
