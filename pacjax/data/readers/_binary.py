"""Parquet and npz, whose columns come with names and types."""

from pathlib import Path

import numpy as np
import pandas as pd

from pacjax.data.arrays import check_inputs
from pacjax.data.cells import each, tidy
from pacjax.data.columns import check_distinct, listed
from pacjax.data.readers._limits import check_archive, check_bytes, check_shape
from pacjax.data.readers._names import find, match
from pacjax.data.readers._records import Source


def read_parquet(path: Path, target: str) -> Source:
    try:
        from pyarrow import ArrowException, parquet, types
    except ImportError as error:
        raise ValueError(
            'It needs pyarrow. In your clone, run: pip install ".[parquet]"'
        ) from error
    try:
        about = parquet.read_metadata(path)
        check_shape(about.num_rows, about.num_columns - 1)
        check_bytes(sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups)))
        table = parquet.ParquetFile(path).read()
    except (ArrowException, OSError) as error:
        raise ValueError(f"It is damaged or not Parquet ({error}). Export it again.") from error
    check_distinct(map(tidy, table.column_names))
    index, columns, notes = (table.schema.pandas_metadata or {}).get("index_columns", []), {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if types.is_nested(column.type) or (name in index and not match(target, [name])):
            notes.append(f"Skipped {name!r}, which is a saved index or holds lists or records.")
        else:
            columns[tidy(name)] = _cells(column.to_pandas().to_numpy())
    places = pd.RangeIndex(1, table.num_rows + 1, name="row")
    return Source(columns, list(columns)[find(target, list(columns))], places, notes)


def read_npz(path: Path, target: str) -> Source:
    check_archive(path)
    with np.load(path, allow_pickle=False) as archive:
        try:
            arrays = {tidy(name): np.asarray(archive[name]) for name in archive.files}
        except (ValueError, MemoryError) as error:
            raise ValueError(
                "An array is damaged, or holds Python objects, which pacjax does not unpickle. "
                "Save it with .astype(float) or .astype(str)."
            ) from error
    y = arrays.pop(label := list(arrays)[find(target, list(arrays), "array")])
    fitting = {name: array for name, array in arrays.items() if array.shape[:1] == y.shape[:1]}
    blocks = [name for name, array in fitting.items() if array.ndim > 1]
    if y.shape not in ((y.size,), (y.size, 1)) or not fitting or len(blocks) > 1:
        shapes = listed(f"{name} {array.shape}" for name, array in ({label: y} | arrays).items())
        raise ValueError(
            f"It needs one label a row (for one-hot labels, save their argmax), and one array of "
            f"{y.size} rows or one for each column, but has {shapes}. Use numpy.savez(x=x, y=y)."
        )
    unused = [name for name in arrays if name not in (blocks or fitting)]
    notes, x = [f"Skipped {listed(unused)}, which cannot be the features."] * bool(unused), None
    if blocks:
        x = check_inputs(fitting[blocks[0]], f"Array {blocks[0]!r}", "Replace it, or save as CSV.")
        check_bytes(x.size * (dtype := np.result_type(x.dtype, np.float32)).itemsize)
        x, fitting = x.astype(dtype, copy=False), {}
    columns = {name: _cells(array.ravel()) for name, array in ({label: y} | fitting).items()}
    return Source(columns, label, pd.RangeIndex(len(y), name="index"), notes, array=x)


def _cells(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "SU" or pd.api.types.infer_dtype(column) == "bytes":
        return each(tidy, column, "", object)
    if column.dtype.kind == "m":
        return column / np.timedelta64(1, "s")
    return column.astype("M8[us]" if column.dtype.kind == "M" else column.dtype.newbyteorder("="))
