"""Parquet and npz, whose columns come with names and types."""

from pathlib import Path

import numpy as np
import pandas as pd

from pacjax.data.arrays import check_inputs
from pacjax.data.cells import tidy
from pacjax.data.columns import check_distinct, listed
from pacjax.data.readers._limits import check_archive, check_bytes, check_shape
from pacjax.data.readers._names import find, match
from pacjax.data.readers._records import Request


def read_parquet(path: Path, request: Request) -> tuple:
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
    index, columns = (table.schema.pandas_metadata or {}).get("index_columns", []), {}
    # A position counts the columns of lists too, as any other program would.
    named = [n for n in table.column_names if n not in index or match(request.target, [n])]
    target = named[find(request.target, list(map(tidy, named)))]
    if types.is_nested(table[target].type):
        raise ValueError(f"Column {target!r} holds lists. --target must name the classes.")
    for name, column in zip(table.column_names, table.columns, strict=True):
        if types.is_nested(column.type) or name not in named:
            request.notes.append(f"Skipped {name!r}, a saved index or a column of lists.")
        else:
            columns[tidy(name)] = column.to_pandas().array
    x = pd.DataFrame(columns, pd.RangeIndex(1, table.num_rows + 1, name="row"))
    return x, x.pop(tidy(target))


def read_npz(path: Path, request: Request) -> tuple:
    check_archive(path)
    with np.load(path, allow_pickle=False) as archive:
        try:
            arrays = {tidy(name): np.asarray(archive[name]) for name in archive.files}
        except (ValueError, MemoryError) as error:
            raise ValueError(
                "An array is damaged, or holds Python objects, which pacjax does not unpickle. "
                "Save it with .astype(float) or .astype(str)."
            ) from error
    y = arrays.pop(label := list(arrays)[find(request.target, list(arrays), "array")])
    fitting = {name: array for name, array in arrays.items() if array.shape[:1] == y.shape[:1]}
    blocks = [name for name, array in fitting.items() if array.ndim > 1]
    if y.shape not in ((y.size,), (y.size, 1)) or not fitting or len(blocks) > 1:
        shapes = listed(f"{name} {array.shape}" for name, array in ({label: y} | arrays).items())
        raise ValueError(
            f"It needs one label a row (for one-hot labels, save their argmax), and one array of "
            f"{y.size} rows or one for each column, but has {shapes}. Use numpy.savez(x=x, y=y)."
        )
    if unused := listed(name for name in arrays if name not in (blocks or fitting)):
        request.notes.append(f"Skipped {unused}, which cannot be the features.")
    vectors = {label: y.ravel()} | ({} if blocks else fitting)
    vectors = {n: a.astype(a.dtype.newbyteorder("=")) for n, a in vectors.items()}
    frame = pd.DataFrame(vectors).rename_axis("index")
    labels = frame.pop(label)
    if not blocks:
        return frame, labels
    x = check_inputs(fitting[blocks[0]], f"Array {blocks[0]!r}", "Replace it, or save as CSV.")
    check_bytes(x.size * (dtype := np.result_type(x.dtype, np.float32)).itemsize)
    return x.astype(dtype, copy=False), labels
