"""Turn a DataFrame into a matrix, by rules fitted on the rows set aside for the prior.

The encoder is part of the prior, so nothing about it may come from a certified row. Hence
`transform` maps each cell by itself, and a column's kind is judged from its fitted values, not
from its dtype, which pandas infers from every row. Only a Categorical dtype is believed, as a
declaration; its list of categories is never read.
"""

import dataclasses
import datetime as dt
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pacjax.data.columns import check_distinct, is_measured, iso_date, listed

MAX_CATEGORIES = 30
MAX_DEVIATIONS = 10.0
# Fewer values than this could be in order by chance.
_FEWEST_IN_ORDER = 10

_MISSING = ""  # the category of an empty cell
_EPOCH = dt.datetime(1970, 1, 1)
_ID_WORD = re.compile(r"(?i:(?<![a-z])(id|uuid|guid)(?![a-z]))|[a-z](Id|ID)$")
_INDEX_NAME = re.compile(r"(?i)|#|index|idx|key|n[or]\.?|row[ _]?(n\w*)?|unnamed: \d+|level_0")


@dataclasses.dataclass(frozen=True)
class _Scaled:
    """Numbers, or dates as days since 1970: (value - center) / scale, clipped to ±limit."""

    name: str
    kind: str  # "number" or "date"
    center: float
    scale: float
    limit: float
    flag_missing: bool
    text_is_missing: bool

    @property
    def feature_names(self) -> list[str]:
        return [self.name, f"{self.name} is missing"] if self.flag_missing else [self.name]

    def encode(self, cells: pd.Series) -> np.ndarray:
        values = _MEASURES[self.kind](cells)
        missing = np.isnan(values)
        _refuse(cells, np.isinf(values), self.name, "a finite number")
        if not self.text_is_missing:
            _refuse(cells[missing], ~_blank(cells[missing]), self.name, f"a {self.kind}")
        with np.errstate(over="ignore"):  # an overflow is clipped like any other outlier
            scaled = np.clip((values - self.center) / self.scale, -self.limit, self.limit)
        scaled[missing] = 0.0
        return np.column_stack([scaled, missing] if self.flag_missing else [scaled])


@dataclasses.dataclass(frozen=True)
class _OneHot:
    """One indicator for each category; any other value gives zeros."""

    name: str
    kind: str  # "category"
    categories: tuple[str, ...]

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}={c}" if c else f"{self.name} is missing" for c in self.categories]

    def encode(self, cells: pd.Series) -> np.ndarray:
        places = {category: place for place, category in enumerate(self.categories)}
        codes = np.array([places.get(key, -1) for key in _categories(cells)], dtype=int)
        return codes[:, None] == np.arange(len(places))


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A fixed map from one row of a table to one row of features."""

    columns: tuple[_Scaled | _OneHot, ...]
    notes: tuple[str, ...]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for column in self.columns for name in column.feature_names)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        """Return finite float64 features, shape (rows, features). Columns are matched by name."""
        given = _by_name(frame)
        if absent := [column.name for column in self.columns if column.name not in given]:
            raise ValueError(
                f"The table lacks columns that the training table had: {listed(absent)}. "
                f"Its columns are {listed(given)}. Add or rename them."
            )
        blocks = [column.encode(given[column.name]) for column in self.columns]
        return np.concatenate(blocks, axis=1, dtype=np.float64)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON data. Saved results hold it, so its keys and meaning are fixed."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Encoder":
        try:
            encoder = cls(tuple(map(_restore, data["columns"])), tuple(data["notes"]))
            if not encoder.feature_names:
                raise ValueError("no columns")
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"The saved table encoder is damaged, or comes from a newer pacjax ({error!r})."
            ) from error
        return encoder


def fit_encoder(frame: pd.DataFrame) -> Encoder:
    """Fit an encoder on rows that will not be certified.

    Row counters are recognised by their order, so keep the rows in the table's order, or keep
    their integer index.
    """
    given = _by_name(frame)
    if frame.empty:
        raise ValueError(f"The table needs at least one row and column, but is {frame.shape}.")
    fits = {name: _fit_column(name, cells) for name, cells in given.items()}
    columns = tuple(column for column, _ in fits.values() if column is not None)
    notes = tuple(f"Column {name!r} {note}." for name, (_, note) in fits.items() if note)
    if not columns:
        raise ValueError(" ".join(["No column of the table can serve as a feature.", *notes[:5]]))
    return Encoder(columns, notes)


_Fit = tuple[_Scaled | _OneHot | None, str]  # the column, None if dropped, and a note or ""


def _fit_column(name: str, cells: pd.Series) -> _Fit:
    present = ~_blank(cells)
    if not present.any():
        return None, "is dropped: it is empty on the rows set aside"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _fit_categories(name, cells)
    for kind, measure in _MEASURES.items():
        values = measure(cells)
        known = values[~np.isnan(values)]
        if not is_measured(share := len(known) / present.sum(), len(np.unique(known))):
            continue
        _refuse(cells, np.isinf(values), name, "a finite number")
        if kind == "number" and (known == np.round(known)).all():
            if _ID_WORD.search(name):
                return _fit_categories(name, cells)
            if _INDEX_NAME.fullmatch(name.strip()) and 2 * len(np.unique(known)) > len(known):
                return None, "is dropped: it is an index"
            if _counts_rows(values, cells.index):
                return None, "is dropped: it follows the row order (shuffle the rows to keep it)"
        has_text = share < 1 or any(isinstance(cell, str) for cell in cells[present])
        return _fit_scale(name, kind, known, len(cells) - len(known), has_text)
    return _fit_categories(name, cells)


def _counts_rows(values: np.ndarray, index: pd.Index) -> bool:
    """In a table sorted by class, a row counter would predict the label of no new row."""
    orders = [values]
    if pd.api.types.is_integer_dtype(index):
        orders.append(values[np.argsort(index.to_numpy(), kind="stable")])
    return any(
        len(v) >= _FEWEST_IN_ORDER and ((v[1:] > v[:-1]).all() or (v[1:] < v[:-1]).all())
        for v in (order[~np.isnan(order)] for order in orders)
    )


def _fit_scale(name: str, kind: str, known: np.ndarray, num_missing: int, has_text: bool) -> _Fit:
    size = float(np.abs(known).max()) or 1.0  # squares of raw values could overflow
    center, scale = float((known / size).mean()) * size, float((known / size).std()) * size
    limit, note = MAX_DEVIATIONS, ""
    if known.min() == known.max() or scale == 0:
        # A rare flag is often constant on a few rows, and may still matter on the rest.
        center, scale, limit = float(known[0]), size, 1.0
        note = "is constant on the rows set aside; other values are clipped to ±1"
    elif has_text:
        note = f"holds {kind}s as text; a cell that is not a {kind} counts as missing"
    return _Scaled(name, kind, center, scale, limit, num_missing >= 2, has_text), note


def _fit_categories(name: str, cells: pd.Series) -> _Fit:
    counts = Counter(_categories(cells))
    repeated = sorted((c for c in counts if counts[c] >= 2), key=lambda c: (-counts[c], c))
    num_once = sum(count == 1 for category, count in counts.items() if category != _MISSING)
    if 2 * num_once > len(cells) - counts[_MISSING]:
        return None, "is dropped: its values rarely repeat, as with an ID or free text"
    if len(counts) == 1:
        return None, "is dropped: it is constant on the rows set aside"
    note = ""
    if len(repeated) > MAX_CATEGORIES:
        note = f"keeps its {MAX_CATEGORIES} commonest values; the others are encoded as zeros"
    return _OneHot(name, "category", tuple(sorted(repeated[:MAX_CATEGORIES]))), note


def _restore(fields: Mapping[str, Any]) -> _Scaled | _OneHot:
    if fields["kind"] == "category":
        return _OneHot(**{**fields, "categories": tuple(fields["categories"])})
    column = _Scaled(**fields)
    in_range = 0 < column.scale < math.inf and 0 < column.limit < math.inf
    if column.kind not in _MEASURES or not in_range or not math.isfinite(column.center):
        raise ValueError(f"column {column.name}")
    return column


def _each(function: Callable[[Any], Any], cells: pd.Series, missing: Any) -> list[Any]:
    # Not by unique values: pandas takes True and 1 for one value, and keeps whichever comes first.
    pairs = zip(cells.tolist(), cells.isna().tolist(), strict=True)
    return [missing if absent else function(cell) for cell, absent in pairs]


def _blank(cells: pd.Series) -> np.ndarray:
    blank = _each(lambda cell: isinstance(cell, str) and not cell.strip(), cells, True)
    return np.array(blank, dtype=bool)


def _number(cell: Any) -> float:
    if isinstance(cell, dt.timedelta | np.timedelta64):
        return pd.Timedelta(cell).total_seconds()
    if isinstance(cell, bool) or not isinstance(cell, str | Real | Decimal):
        return math.nan
    if isinstance(cell, str) and "_" in cell:  # float() reads the code "1_2" as twelve
        return math.nan
    try:
        return float(cell)
    except ValueError:
        return math.nan
    except OverflowError:
        return math.inf


def _day(cell: Any) -> float:
    if isinstance(cell, pd.Period):
        cell = cell.start_time
    dated = isinstance(cell, str | dt.date | np.datetime64)
    moment = iso_date(str(cell).strip()) if dated else None
    return math.nan if moment is None else (moment - _EPOCH) / dt.timedelta(days=1)


def _category(cell: Any) -> str:
    """Spell a value one way, so that 1, 1.0 and "1" agree, as do True and " TRUE"."""
    number = _number(cell)
    if abs(number) < 2**53:
        return str(int(number)) if number.is_integer() else repr(number)
    return " ".join(unicodedata.normalize("NFKC", str(cell)).casefold().split())


def _numbers(cells: pd.Series) -> np.ndarray:
    """NaN marks both an empty cell and one that is not a number; `_blank` tells them apart."""
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.array(_each(_number, cells, math.nan), dtype=np.float64)


def _days(cells: pd.Series) -> np.ndarray:
    return np.array(_each(_day, cells, math.nan), dtype=np.float64)


def _categories(cells: pd.Series) -> list[str]:
    return _each(_category, cells, _MISSING)


_MEASURES = {"number": _numbers, "date": _days}


def _by_name(frame: pd.DataFrame) -> dict[str, pd.Series]:
    check_distinct(map(str, frame.columns))
    return {str(name): cells for name, cells in frame.items()}


def _refuse(cells: pd.Series, wrong: np.ndarray, name: str, needed: str) -> None:
    if wrong.any():
        first = int(wrong.argmax())
        raise ValueError(
            f"Column {name!r} holds '{cells.iloc[first]}' in row {cells.index[first]}, where "
            f"{needed} is needed. Correct the cell, or leave it empty to have it imputed."
        )
