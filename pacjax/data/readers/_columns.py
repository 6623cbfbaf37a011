"""Decide whether each column holds numbers, dates or text, and under which convention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pacjax.data.columns import FEW_VALUES, is_measured
from pacjax.data.readers._cells import (
    CURRENCY,
    MISSING,
    NO_VALUE,
    SPREADSHEET_ERRORS,
    date,
    is_among,
    number,
)
from pacjax.data.readers._names import tidy
from pacjax.data.readers._records import Cell, Cells, Source

_SAMPLE_SIZE = 500


class _Kind(NamedTuple):
    read: Callable[[Cell, str], Any]
    conventions: tuple[str, ...]
    dtype: str
    remedy: str


KINDS = {
    "number": _Kind(
        number, (".", ","), "float64", "Give the decimal mark with --decimal . or --decimal ,"
    ),
    "date": _Kind(
        date, ("day", "month"), "datetime64[us]", "Write the dates year first, as in 2024-01-31."
    ),
}


class _Parsed(NamedTuple):
    """A column's values under each convention that can read all of it."""

    kind: str
    values: dict[str, np.ndarray]


class Interpreted(NamedTuple):
    columns: dict[str, np.ndarray]  # float64, datetime64, or objects: str and NaN
    conventions: dict[str, str]  # by kind, where the file shows which it follows
    notes: list[str]


def kind_of(dtype: Any) -> str:
    return {"f": "number", "i": "number", "M": "date"}.get(dtype.kind, "text")


def interpret(
    source: Source, *, decimal: str | None, kinds: Mapping[str, str], usual: Mapping[str, str]
) -> Interpreted:
    """Type the columns. `kinds` and `usual` conventions are the training table's, if any."""
    notes: list[str] = []
    found = {
        name: _readings(source, name, decimal, kinds.get(name), notes) for name in source.columns
    }
    shown = {
        kind: {next(iter(r.values)) for r in found.values() if (r.kind, len(r.values)) == (kind, 1)}
        for kind in KINDS
    }
    conventions = {kind: seen.pop() for kind, seen in shown.items() if len(seen) == 1}
    columns = {}
    for name, readings in found.items():
        convention = conventions.get(readings.kind, usual.get(readings.kind))
        columns[name] = values = _settle(source, name, readings, convention)
        if values.dtype.kind == "f" and (infinite := np.isinf(values)).any():
            raise ValueError(
                f"{holds(source, name, int(infinite.argmax()))}, which is not finite. "
                "Correct the cell, or leave it empty to have it imputed."
            )
    if any((r.kind, *r.values) == ("number", ",") for r in found.values()) and not decimal:
        notes.append("Commas in numbers were read as decimal marks.")
    return Interpreted(columns, conventions, notes)


def _readings(
    source: Source, name: str, decimal: str | None, wanted: str | None, notes: list[str]
) -> _Parsed:
    cells: Cells = source.columns[name]
    if isinstance(cells, np.ndarray):
        if wanted in (None, kind_of(cells.dtype)):
            return _Parsed("stored", {"": cells})
        cells = as_cells(cells)
        source = source._replace(columns={name: cells})
    distinct = dict.fromkeys(cells)
    blanks = {cell for cell in distinct if isinstance(cell, str) and cell.lower() in NO_VALUE}
    filled = [cell for cell in distinct if cell not in blanks]
    if errors := sorted(cell for cell in blanks if is_among(cell, SPREADSHEET_ERRORS)):
        notes.append(f"In column {name!r}, the spreadsheet error {errors[0]} counts as missing.")
    if wanted == "text" or not (filled or wanted or all(is_among(c, MISSING) for c in blanks)):
        return _Parsed("text", {"": as_text(cells)})

    kinds = {key: kind for key, kind in KINDS.items() if wanted in (None, key)}
    if decimal and "number" in kinds:
        kinds["number"] = kinds["number"]._replace(conventions=(decimal,))
    for key, kind in kinds.items():
        values = {}
        for convention in kind.conventions:
            if (table := _read_all(kind, filled, convention)) is not None:
                values[convention] = np.array(list(map(table.get, cells)), dtype=kind.dtype)
        if values:
            signs = set(CURRENCY.findall("".join(c for c in filled if isinstance(c, str))))
            if len(signs) > 1:
                raise ValueError(f"Column {name!r} mixes {' and '.join(sorted(signs))}. Use one.")
            return _Parsed(key, values)
    present = [cell for cell in cells if cell not in blanks]
    for key in kinds:
        _refuse_strays(source, name, present, key, decimal, required=wanted is not None)
    return _Parsed("text", {"": as_text(cells)})


def _read_all(kind: _Kind, cells: list[Cell], convention: str) -> dict[Cell, Any] | None:
    table, read = {}, kind.read
    for cell in cells:
        if (value := read(cell, convention)) is None:
            return None
        table[cell] = value
    return table


def _refuse_strays(
    source: Source, name: str, present: list[Cell], key: str, decimal: str | None, *, required: bool
) -> None:
    """Refuse a column of measurements with a few other cells, rather than call it text."""
    kind = KINDS[key]
    sample = present[:: max(1, len(present) // _SAMPLE_SIZE)]
    readable = {c: [x for x in sample if kind.read(x, c) is not None] for c in kind.conventions}
    either = set().union(*readable.values())
    share = sum(cell in either for cell in sample) / len(sample)
    if not (required or is_measured(share, len(either))):
        return
    best = decimal if decimal and key == "number" else max(readable, key=lambda c: len(readable[c]))
    stray = next(cell for cell in present if kind.read(cell, best) is None)
    if any(kind.read(stray, convention) is not None for convention in kind.conventions):
        problem = f"which is not written like the other {key}s. Write them all one way"
        if decimal and key == "number":
            problem = f"which does not fit --decimal {decimal} as given. Change one or the other"
    elif not required and len(either) <= FEW_VALUES:
        return
    else:
        where = "the training table has" if required else "the column otherwise holds"
        problem = f"but {where} {key}s. Correct the cell, or leave it empty"
    position = list(source.columns[name]).index(stray)
    raise ValueError(f"{holds(source, name, position)}, {problem}.")


def as_cells(cells: Cells) -> Sequence[Cell]:
    if not isinstance(cells, np.ndarray):
        return cells
    return ["" if cell is None or cell != cell else tidy(cell) for cell in cells.tolist()]


def as_text(cells: Sequence[Cell]) -> np.ndarray:
    table = {c: np.nan if is_among(c, MISSING) else tidy(c) or np.nan for c in set(cells)}
    return np.array([table[cell] for cell in cells], dtype=object)


def _settle(source: Source, name: str, readings: _Parsed, convention: str | None) -> np.ndarray:
    first, *others = readings.values.values()
    if not others or not (differs := (first != others[0]) & ~np.isnan(first)).any():
        return first
    if convention is not None:
        return readings.values[convention]
    position = int(differs.argmax())
    # Where the decimal mark is a comma, spreadsheets separate cells by semicolons.
    points = "." in str(source.columns[name][position]) and source.separator != ";"
    if readings.kind == "number" and points:
        return readings.values["."]
    choice = two_readings(first[position], others[0][position])
    raise ValueError(f"{holds(source, name, position)}, {choice}. {KINDS[readings.kind].remedy}")


def two_readings(*values: Any) -> str:
    return "which could be " + " or ".join(tidy(value).partition("T")[0] for value in values)


def holds(source: Source, name: str, position: int) -> str:
    cell = tidy(source.columns[name][position])[:60]
    return f"Column {name!r} holds {cell!r} at {source.place(position)}"
