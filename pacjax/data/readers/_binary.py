"""Parquet and npz, whose columns come with names and types."""

import zipfile
import zlib
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd

from pacjax.data.columns import check_distinct, listed
from pacjax.data.readers._limits import check_archive, check_bytes, check_shape
from pacjax.data.readers._names import find, tidy
from pacjax.data.readers._records import Cell, Cells, Source


def read_parquet(path: Path, target: str) -> Source:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ValueError(
            'Reading Parquet needs pyarrow. In your clone of pacjax, run: pip install ".[parquet]"'
        ) from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            check_shape(about.num_rows, about.num_columns)
            groups = map(about.row_group, range(about.num_row_groups))
            check_bytes(sum(group.total_byte_size for group in groups))
            check_distinct(map(tidy, file.schema_arrow.names))
            table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"It is damaged or not Parquet ({error}). Export it again.") from error
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    label = find(target, [tidy(name) for name in table.column_names])
    columns, notes = {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in index and tidy(name) != label:
            notes.append(f"Skipped {name!r}, the index that pandas saved.")
        elif pyarrow.types.is_nested(column.type):
            notes.append(f"Skipped column {name!r}, whose cells are lists or records.")
        else:
            columns[tidy(name)] = _cells(column.to_pandas())
    return Source(columns, range(1, table.num_rows + 1), "row", notes)


def read_npz(path: Path, target: str) -> Source:
    arrays = _load(path)
    label = find(target, list(arrays), noun="array")
    y = arrays.pop(label)
    if y.ndim != 1 and y.shape[1:] != (1,):
        raise ValueError(
            f"Array {label!r} has shape {y.shape}, but must hold one label a row. "
            "For one-hot labels, save their argmax."
        )
    check_shape(len(y), 1)
    fitting = {name: array for name, array in arrays.items() if array.shape[:1] == y.shape[:1]}
    blocks = [name for name, array in fitting.items() if array.ndim > 1]
    if not fitting or len(blocks) > 1:
        shapes = listed(f"{name} {array.shape}" for name, array in arrays.items()) or "none"
        raise ValueError(
            f"Beside {label!r}, it needs one array of {len(y)} rows, or one for each column; "
            f"the others are {shapes}. Save it with numpy.savez(file, x=x, {label}=y)."
        )
    used = blocks or list(fitting)
    unused = [name for name in arrays if name not in used]
    notes = [f"Used {listed(used)} as features and skipped {listed(unused)}."] * bool(unused)
    vectors = {label: y.reshape(-1)} | ({} if blocks else fitting)
    columns = {name: _cells(pd.Series(vector)) for name, vector in vectors.items()}
    array = _features(blocks[0], fitting[blocks[0]]) if blocks else None
    return Source(columns, range(len(y)), "index", notes, array=array)


def _load(path: Path) -> dict[str, np.ndarray]:
    damage = (zipfile.BadZipFile, zlib.error, EOFError, MemoryError)
    try:
        check_archive(path)
        with np.load(path, allow_pickle=False) as archive:
            arrays = {}
            for name in archive.files:
                try:
                    array = np.asarray(archive[name])
                except ValueError as error:
                    raise ValueError(
                        f"Array {name!r} is damaged, or holds Python objects, which pacjax does "
                        "not unpickle. Save it with .astype(float) or .astype(str)."
                    ) from error
                arrays[tidy(name)] = array.astype(array.dtype.newbyteorder("="), copy=False)
            return arrays
    except damage as error:
        raise ValueError(f"It is damaged or not npz ({error}). Use numpy.savez.") from error


def _features(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf" or 0 in array.shape[1:]:
        raise ValueError(
            f"Array {name!r} must hold real numbers, but is {array.dtype} of shape {array.shape}. "
            "Save a table with text as CSV."
        )
    dtype = np.result_type(array.dtype, np.float32)
    check_bytes(array.size * dtype.itemsize)
    if not (finite := np.isfinite(array)).all():
        index = tuple(map(int, np.unravel_index(finite.argmin(), array.shape)))
        raise ValueError(
            f"Array {name!r} holds {array[index]} at index {index}. Replace it, or save the "
            "table as CSV, where missing cells are imputed."
        )
    return array.astype(dtype, copy=False)


def _cells(column: pd.Series) -> Cells:
    if column.dtype.kind in "iuf":
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    return ["" if absent else _cell(value) for value, absent in pairs]


def _cell(value: object) -> Cell:
    if isinstance(value, float | Decimal):
        return float(value)
    return (
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    ).strip()
