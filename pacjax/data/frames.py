"""Frames of polars, Arrow and the like, as pandas ones."""

from typing import Any

import narwhals.stable.v2 as narwhals
import pandas as pd


def as_pandas(x: Any) -> Any:
    """Whatever is no frame comes back as it is."""
    if isinstance(x, pd.DataFrame):
        return x
    frame = narwhals.from_native(x, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        raise TypeError("The frame is lazy, so its rows are not known yet. Pass frame.collect().")
    if not isinstance(frame, narwhals.DataFrame):
        return x
    # Column by column, since polars needs pyarrow to convert a whole frame.
    columns = {
        column.name: pd.Categorical(column.to_list())
        if column.dtype in (narwhals.Categorical, narwhals.Enum)
        else column.to_numpy()
        for column in frame.iter_columns()
    }
    return pd.DataFrame(columns, copy=False)
