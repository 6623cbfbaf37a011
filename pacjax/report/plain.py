"""Results as strict JSON data, keyed by their attribute names."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pacjax.certificate.baselines import Baselines
from pacjax.certificate.record import Record


def _convert(value: Any) -> Any:
    if isinstance(value, Baselines):
        return value.known()
    if isinstance(value, pd.DataFrame):
        return {str(name): row for name, row in value.to_dict("index").items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    return json.loads(json.dumps(value, default=_convert), parse_constant=lambda _: None)


def result_data(record: Record) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(Record)]
    given = {name: getattr(record, name) for name in [*names, "num_runs"]}
    by_class = record.class_bounds and {str(name): b for name, b in record.class_bounds.items()}
    return _plain(given | {"class_bounds": by_class})


def comparison_data(
    table: pd.DataFrame, results: Mapping[Any, Record], delta: float
) -> dict[str, Any]:
    each = {str(name): result_data(result) for name, result in results.items()}
    best = next(iter(each.values()), None)
    return {"table": _plain(table), "best": best, "results": each, "delta": delta}
