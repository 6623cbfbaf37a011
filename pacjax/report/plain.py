"""Results as strict JSON data, keyed by their attribute names."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pacjax.certificate.baselines import Baselines
from pacjax.certificate.record import BY_CLASS, Record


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
    names = [field.name for field in dataclasses.fields(Record) if field.name[0] != "_"]
    names += ["num_runs", "estimated_loss", "estimated_loss_se"]
    given = {name: getattr(record, name) for name in names}
    for name in BY_CLASS:  # JSON's keys are text
        given[name] = given[name] and {str(label): loss for label, loss in given[name].items()}
    return _plain(given)


def comparison_data(
    table: pd.DataFrame, results: Mapping[Any, Record], delta: float, differences: pd.DataFrame
) -> dict[str, Any]:
    each = {str(name): result_data(result) for name, result in results.items()}
    return {
        "table": _plain(table),
        "best": next(iter(each.values()), None),
        "results": each,
        "delta": delta,
        "differences": _plain(differences),
    }
