"""Results as strict JSON data, keyed by their attribute names."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pacjax.certificate.record import Record


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, pd.DataFrame):
        return _plain(value.to_dict("index"))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def result_data(record: Record) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Record)]
    return {name: _plain(getattr(record, name)) for name in [*names, "num_runs"]}


def comparison_data(
    table: pd.DataFrame, results: Mapping[Any, Record], delta: float
) -> dict[str, Any]:
    each = {str(name): result_data(result) for name, result in results.items()}
    best = next(iter(each.values()), None)
    return {"table": _plain(table), "best": best, "results": each, "delta": delta}
