"""Rows that are mostly zeros, held as SciPy holds them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from pacjax.data import limits

# With more columns than this, a draw of a linear prior's weights is larger than its scores.
_MANY_COLUMNS = 4096
# Fewer columns stay sparse only if they would fill this many cells,
_MANY_CELLS = 1 << 26
# and never if they are this few.
_FEW_COLUMNS = 256
# Dense rows are held as given, in the working precision, and on the device.
_DENSE_COPIES = 3
_KEPT_SPARSE = (
    "priors.linear, rbf and nngp keep them sparse. For another prior, use fewer columns or rows."
)


class SparseRows:
    """It is cut into rows as an array is, but NumPy cannot make it dense by accident."""

    ndim = 2
    dtype = np.dtype(np.float64)

    def __init__(self, matrix: sparse.csr_array) -> None:
        """``matrix`` is in float64, with sorted indices and no stored zero."""
        self.matrix = matrix

    @classmethod
    def of(cls, x: Any) -> "SparseRows":
        """A copy of a SciPy matrix or an array, in which equal rows are stored alike."""
        matrix = sparse.csr_array(x, dtype=np.float64, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return cls(matrix)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray | Sequence[int]) -> "SparseRows":
        return SparseRows(self.matrix[rows])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("Sparse rows were about to be made dense. This is a fault in pacjax.")

    def stored(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each row's columns and their values."""
        for start, stop in itertools.pairwise(self.matrix.indptr.tolist()):
            yield self.matrix.indices[start:stop], self.matrix.data[start:stop]

    @functools.cached_property
    def _transposed(self) -> sparse.csr_array:
        return self.matrix.T.tocsr()

    def products(self, other: "SparseRows") -> np.ndarray:
        """(these rows, the others): their dot products."""
        return (self.matrix @ other._transposed).toarray()

    @functools.cached_property
    def squares(self) -> np.ndarray:
        """Each row's dot product with itself."""
        return self.matrix.power(2).sum(axis=1)

    @property
    def is_worth_keeping(self) -> bool:
        """Whether they should stay sparse. Their shape alone decides, and so no row's content."""
        num_rows, num_columns = self.shape
        is_large = num_columns > _FEW_COLUMNS and num_rows * num_columns > _MANY_CELLS
        return num_columns > _MANY_COLUMNS or is_large

    def dense(self, name: str, dtype: Any) -> np.ndarray:
        """It is refused if it would not fit. ``name`` is the user's word for these rows."""
        num_cells = self.shape[0] * self.shape[1]
        what = f"As an array, {name} would have {{}} cells"
        limits.check_count(num_cells, limits.MAX_CELLS, what, _KEPT_SPARSE)
        num_bytes = _DENSE_COPIES * num_cells * np.dtype(dtype).itemsize
        limits.check_memory(num_bytes, f"Making the rows of {name} dense", _KEPT_SPARSE)
        return self.matrix.astype(dtype).toarray()

    def to_arrays(self) -> dict[str, np.ndarray]:
        matrix = self.matrix
        return {
            "values": matrix.data,
            "columns": matrix.indices,
            "starts": matrix.indptr,
            "shape": np.array(matrix.shape, np.int64),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> "SparseRows":
        parts = arrays["values"], arrays["columns"], arrays["starts"]
        matrix = sparse.csr_array(parts, tuple(arrays["shape"].tolist()))
        matrix.check_format(full_check=True)  # SciPy's products trust the indices
        return cls(matrix)


def is_sparse(x: Any) -> bool:
    """Whether it is a sparse matrix of SciPy's, of JAX's or of ours."""
    is_jaxs = type(x).__module__.startswith("jax.experimental.sparse")
    return is_jaxs or isinstance(x, SparseRows) or sparse.issparse(x)


def as_scipy(x: Any) -> Any:
    """A sparse matrix in the form from which SciPy can take rows. Anything else is left alone."""
    if isinstance(x, SparseRows):
        return x.matrix
    if sparse.issparse(x):
        return x.tocsr() if x.ndim == 2 else x.toarray()
    if not is_sparse(x):
        return x
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    if getattr(x, "n_sparse", None) != 2 or x.ndim != 2:
        return np.asarray(x.todense())
    places = np.asarray(x.indices)
    is_real = (places < x.shape).all(axis=1)  # JAX pads with places outside the matrix
    return sparse.csr_array((np.asarray(x.data)[is_real], places[is_real].T), x.shape)


def are_equal(first: Any, second: Any) -> bool:
    """Of two arrays, or of two `SparseRows`."""
    if isinstance(first, SparseRows):
        return first.shape == second.shape and (first.matrix != second.matrix).nnz == 0
    return np.array_equal(first, second)


def stacked(parts: Sequence[Any]) -> Any:
    """The rows of several arrays, or of several `SparseRows`, one under the other."""
    if isinstance(parts[0], SparseRows):
        return SparseRows(sparse.vstack([part.matrix for part in parts], format="csr"))
    return np.concatenate(parts)
