"""Frames of polars, Arrow and the like, and NumPy's record arrays, as pandas frames."""

from collections.abc import Iterator
from typing import Any

import narwhals.stable.v2 as narwhals
import numpy as np
import pandas as pd

from pacjax.data.columns import check_distinct

_Column = tuple[str, Any]


def as_pandas(x: Any) -> Any:
    """Whatever is no frame comes back as it is. Each field of a record becomes a column."""
    if isinstance(x, pd.DataFrame):
        return x
    if isinstance(x, np.ndarray) and x.dtype.names and x.ndim == 1:
        return _frame(list(_of_records(x, "")))
    frame = narwhals.from_native(x, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise TypeError("The frame is lazy, so its rows are not known yet. Pass frame.collect().")
    if not isinstance(frame, narwhals.DataFrame):
        return x
    # Column by column, since polars needs pyarrow to convert a whole frame.
    return _frame([own for each in frame.iter_columns() for own in _of_series(each, each.name)])


def _frame(columns: list[_Column]) -> pd.DataFrame:
    check_distinct(name for name, _ in columns)
    return pd.DataFrame(dict(columns), copy=False)


def _as_cells(values: np.ndarray) -> Any:
    """A row of numbers becomes one cell."""
    return values if values.ndim == 1 else np.fromiter(values, object, len(values))


def _of_records(records: np.ndarray, prefix: str) -> Iterator[_Column]:
    for name in records.dtype.names or ():
        values = records[name]
        if values.dtype.names:
            yield from _of_records(values, f"{prefix}{name}.")
        else:
            yield prefix + name, _as_cells(values.astype(values.dtype.newbyteorder("=")))


def _of_series(column: Any, name: str) -> Iterator[_Column]:
    if isinstance(column.dtype, narwhals.Struct):
        for field in column.dtype.fields:
            yield from _of_series(column.struct.field(field.name), f"{name}.{field.name}")
    elif column.dtype in (narwhals.Categorical, narwhals.Enum):
        yield name, pd.Categorical(column.to_list())
    elif column.dtype in (narwhals.Int128, narwhals.UInt128):  # NumPy has no such type
        yield name, np.array(column.to_list(), object)
    else:
        yield name, _as_cells(column.to_numpy())
