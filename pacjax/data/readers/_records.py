"""What the stages of the reader hand to each other."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pacjax.data.cells import tidy
from pacjax.data.columns import Rule


class Source(NamedTuple):
    """Columns of equal length. A cell that is no text was stored so, and follows no convention."""

    columns: dict[str, np.ndarray]
    label: str
    places: pd.Index  # where each row is in the file; its name is "line", "row" or "index"
    notes: list[str]
    separator: str | None = None
    array: np.ndarray | None = None  # features that have no names

    def holds(self, name: str, row: Any) -> str:
        cell = tidy(self.columns[name][row])[:60]
        return f"Column {name!r} holds {cell!r} at {self.places.name} {self.places[row]}"


class Table(NamedTuple):
    x: Any
    y: np.ndarray
    notes: tuple[str, ...]  # on whatever was skipped or decided
    places: pd.Index
    rules: dict[str, Rule | None]
    mixed: set[str]  # the columns whose stray cells count as missing
