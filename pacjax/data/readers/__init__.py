"""Read a table from a file, as people really save it. docs/tables.md gives the rules."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from pacjax.data.columns import listed
from pacjax.data.readers._binary import read_npz, read_parquet
from pacjax.data.readers._columns import interpret, kind_of
from pacjax.data.readers._delimited import read_delimited
from pacjax.data.readers._labels import make_labels
from pacjax.data.readers._limits import check_bytes
from pacjax.data.readers._names import find, fold, match
from pacjax.data.readers._records import Source, Table
from pacjax.data.readers._shaping import shape_by
from pacjax.data.readers._workbook import read_workbook

_TEXT = ("", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
# In DataFrame.attrs, so that a test file can follow them.
_CONVENTIONS, _MIXED = "pacjax_conventions", "pacjax_mixed"


def read_table(
    path: str | os.PathLike[str],
    target: str,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    like: Table | None = None,
    set_aside: Callable[[int], np.ndarray] | None = None,
) -> Table:
    """Read features, and the labels in column `target`, from CSV, TSV, xlsx, Parquet or npz.

    Options left at None are worked out from the file, and those that its format has no use for
    are ignored. With `like`, the training table, columns get its names, order and kinds, and
    labels its spelling. `set_aside` takes the number of rows, and gives those that alone may decide
    how features are typed. Whatever is wrong or ambiguous raises a ValueError that names the file,
    the cause and the remedy.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', but is {decimal!r}.")
    try:
        source = _open(Path(path), target, separator, encoding, sheet)
        return _build(source, target, decimal, like, set_aside)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror or error}.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def _open(
    path: Path, target: str, separator: str | None, encoding: str | None, sheet: str | None
) -> Source:
    check_bytes(path.stat().st_size)
    if not path.is_file():
        raise ValueError("It is a folder or a stream. Name a file.")
    suffix = path.suffix.lower()
    if suffix in _TEXT:
        return read_delimited(path, target, separator=separator, encoding=encoding)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path, target, sheet=sheet)
    if suffix in (".parquet", ".pq"):
        return read_parquet(path, target)
    if suffix == ".npz":
        return read_npz(path, target)
    raise ValueError(f"{suffix} is not a known format. Use .csv, .tsv, .xlsx, .parquet or .npz.")


def _build(
    source: Source,
    target: str,
    decimal: str | None,
    like: Table | None,
    set_aside: Callable[[int], np.ndarray] | None,
) -> Table:
    label = find(target, list(source.columns))
    if not source.numbers:
        raise ValueError("It has no rows of data. Export the table again.")
    if len(source.columns) == 1 and source.array is None:
        raise ValueError(f"It has no column but {label!r}. At least one feature is needed.")
    kinds, usual, mixed = {}, {}, {}
    if like is not None:
        source = _align(source, label, like)
        kinds[label] = kind_of(like.y.dtype)
        if isinstance(like.x, pd.DataFrame):
            kinds |= {name: kind_of(c.dtype) for name, c in like.x.items() if c.notna().any()}
            usual = like.x.attrs.get(_CONVENTIONS, {})
            mixed = like.x.attrs.get(_MIXED, {})
            kinds |= dict.fromkeys(mixed, "text")
    columns, conventions, notes = interpret(source, decimal=decimal, kinds=kinds, usual=usual)
    y, label_notes = make_labels(source, label, columns.pop(label), like.y if like else None)
    x = source.array
    if x is None:
        columns |= {name: rule.read(source.columns[name]) for name, rule in mixed.items()}
        if set_aside is not None:
            columns, mixed, more = shape_by(set_aside(len(y)), source, columns, decimal)
            notes += more
        x = pd.DataFrame(columns)
        x.attrs |= {_CONVENTIONS: conventions, _MIXED: mixed}
        if like is not None:
            notes += _unseen(x, like.x)
    return Table(x, y, (*source.notes, *notes, *label_notes))


def _align(source: Source, label: str, like: Table) -> Source:
    """Give a test file the training table's columns."""
    if source.array is not None or not isinstance(like.x, pd.DataFrame):
        here, there = (
            "named columns" if x is None or isinstance(x, pd.DataFrame) else f"shape {x.shape[1:]}"
            for x in (source.array, like.x)
        )
        if here != there:
            raise ValueError(
                f"Its rows have {here}, but the training rows have {there}. Save both the same way."
            )
        return source
    names = [name for name in source.columns if name != label]
    spare = [name for name in names if name not in like.x]
    found = {name: name if name in source.columns else match(name, spare) for name in like.x}
    if absent := [name for name, own in found.items() if own in (None, label)]:
        raise ValueError(
            f"It lacks columns that the training table has: {listed(absent)}. "
            f"Its columns are {listed(names)}. Add or rename them."
        )
    extra = [name for name in spare if name not in found.values()]
    notes = [f"Skipped {listed(extra)}, which the training table lacks."] * bool(extra)
    columns = {name: source.columns[own] for name, own in found.items() if own is not None}
    columns[label] = source.columns[label]
    return source._replace(columns=columns, notes=source.notes + notes)


def _unseen(x: pd.DataFrame, training: pd.DataFrame) -> list[str]:
    """New categories are often old ones, spelled or encoded another way."""
    notes = []
    for name, cells in training.items():
        known = cells.dropna()
        if kind_of(cells.dtype) == "text" and 2 * known.nunique() <= len(known):
            seen = {fold(cell) for cell in known.unique()}
            if new := [cell for cell in x[name].dropna().unique() if fold(cell) not in seen]:
                notes.append(f"Column {name!r} has values new to the test file: {listed(new)}.")
    return notes
