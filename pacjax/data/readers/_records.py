"""What the stages of the reader hand to each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

Cell = str | float  # a float is a number that the file stored as one, so no locale applies to it
Cells = Sequence[Cell] | np.ndarray  # an array is already numbers or dates


class Table(NamedTuple):
    """Features, labels, and sentences on whatever was skipped or decided."""

    x: pd.DataFrame | np.ndarray
    y: np.ndarray
    notes: tuple[str, ...]


class Row(NamedTuple):
    number: int
    cells: Sequence[Cell]


class Source(NamedTuple):
    """Named columns of equal length, not yet interpreted."""

    columns: dict[str, Cells]
    numbers: Sequence[int]  # where each row is in the file
    unit: str  # what those numbers count: "line" or "row"
    notes: list[str]
    separator: str | None = None
    array: np.ndarray | None = None  # features that have no names

    def place(self, position: int) -> str:
        return f"{self.unit} {self.numbers[position]}"
