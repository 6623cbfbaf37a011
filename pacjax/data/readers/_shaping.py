"""Hold the typing of columns to what the rows set aside for the prior show.

How a column is read is part of the prior. So those rows choose its kind and its convention, and
every other cell is then read by itself. The other rows can stop the reading, but not steer it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pacjax.data.readers._cells import MISSING, NO_VALUE, is_among
from pacjax.data.readers._columns import KINDS, as_cells, as_text, holds, kind_of, two_readings
from pacjax.data.readers._records import Cell, Source


class Rule(NamedTuple):
    """How to read one cell: under the first convention that can, or else as missing."""

    kind: str
    conventions: tuple[str, ...]

    def read(self, cells: Sequence[Cell] | np.ndarray) -> np.ndarray:
        kind, cells = KINDS[self.kind], as_cells(cells)
        table = {}
        for cell in set(cells):
            values = (kind.read(cell, convention) for convention in self.conventions)
            table[cell] = next((value for value in values if value is not None), None)
        return np.array([table[cell] for cell in cells], kind.dtype)


class Shaped(NamedTuple):
    columns: dict[str, np.ndarray]
    mixed: dict[str, Rule]
    """For the columns that hold other cells too, so that a test file can be read alike."""
    notes: list[str]


def _allowed(kind: str, decimal: str | None) -> tuple[str, ...]:
    return (decimal,) if decimal and kind == "number" else KINDS[kind].conventions


def _judge(cells: list[Cell], decimal: str | None) -> Rule | None:
    """The kind and the conventions that read all of these cells; None for text."""
    filled = {cell for cell in cells if not is_among(cell, NO_VALUE)}
    for key, kind in KINDS.items() if filled else ():
        fitting = [
            convention
            for convention in _allowed(key, decimal)
            if all(kind.read(cell, convention) is not None for cell in filled)
        ]
        if fitting:
            return Rule(key, tuple(fitting))
    return None


def _complete(own: Rule, found: list[Rule], decimal: str | None, separator: str | None) -> Rule:
    """Put first what the column shows, else what the other columns do, else what is usual."""
    shown = {r.conventions[0] for r in found if (r.kind, len(r.conventions)) == (own.kind, 1)}
    first = {"number": "," if separator == ";" else ".", "date": "day"}[own.kind]
    if len(own.conventions) == 1 or len(shown) == 1:
        first = own.conventions[0] if len(own.conventions) == 1 else shown.pop()
    return Rule(own.kind, tuple(sorted(_allowed(own.kind, decimal), key=first.__ne__)))


def shape_by(
    rows: np.ndarray, source: Source, columns: dict[str, np.ndarray], decimal: str | None
) -> Shaped:
    """``columns`` are the features as the whole file suggests them; ``rows`` are set aside."""
    samples = {
        name: [cells[row] for row in rows]
        for name, cells in source.columns.items()
        if not isinstance(cells, np.ndarray)  # those have their type from the file's format
    }
    rules = {name: _judge(cells, decimal) for name, cells in samples.items()}
    found = [rule for rule in rules.values() if rule is not None]
    shaped = Shaped(dict(columns), {}, [])
    for name in [name for name in columns if name in samples]:
        cells, rule, whole = source.columns[name], rules[name], columns[name]
        if all(is_among(cell, MISSING) for cell in samples[name]):  # the encoder will drop it
            if name.startswith("Unnamed: ") and not any(cell != "" for cell in samples[name]):
                # Only another row made it a column, and ready priors go by the number of columns.
                del shaped.columns[name]
                shaped.notes.append(f"Skipped {name!r}, which is empty on the rows set aside.")
        elif rule is None:
            shaped.columns[name] = whole if whole.dtype == object else as_text(as_cells(cells))
        elif kind_of(whole.dtype) != rule.kind:
            shaped.mixed[name] = rule = _complete(rule, found, decimal, source.separator)
            shaped.columns[name] = rule.read(cells)
            shaped.notes.append(
                f"Column {name!r} holds {rule.kind}s on the rows set aside, so its other cells "
                "count as missing."
            )
        elif len(rule.conventions) > 1:
            alone = _complete(rule, found, decimal, source.separator).read(cells)
            if (differs := (alone != whole) & ~np.isnan(whole)).any():
                place = int(differs.argmax())
                raise ValueError(
                    f"{holds(source, name, place)}, {two_readings(alone[place], whole[place])}. "
                    "The rows set aside for the prior do not show which, and the others may not "
                    f"decide it. {KINDS[rule.kind].remedy}"
                )
    return shaped
