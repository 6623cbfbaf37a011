"""Excel workbooks."""

import contextlib
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import openpyxl

from pacjax.data.columns import listed
from pacjax.data.readers import _limits
from pacjax.data.readers._layout import HEAD, arrange, mentions
from pacjax.data.readers._names import find, tidy
from pacjax.data.readers._records import Cell, Row, Source


def read_workbook(path: Path, target: str, *, sheet: str | None) -> Source:
    try:
        _limits.check_archive(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with contextlib.closing(book):
                sheets = {tidy(page.title): page for page in book.worksheets}
                name = _choose(sheets, target, sheet)
                rows = list(_rows(sheets[name]))
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError) as error:
        raise ValueError(
            f"It is damaged, protected by a password or not an xlsx workbook ({error}). "
            "Save it again as xlsx or CSV."
        ) from error
    source = arrange(rows, target, separator=None)
    return source._replace(notes=[f"Read sheet {name!r}."] * (len(sheets) > 1) + source.notes)


def _choose(sheets: dict[str, Any], target: str, sheet: str | None) -> str:
    if sheet is not None:
        return find(str(sheet), list(sheets), noun="sheet")
    heads = {
        name: list(itertools.islice(_rows(page), HEAD))
        for name, page in sheets.items()
        if page.sheet_state == "visible"
    }
    found = [name for name, head in heads.items() if mentions(head, target)]
    found = found or [name for name, head in heads.items() if head] or list(sheets)[:1]
    if len(found) != 1:
        raise ValueError(
            f"The table with column {target!r} could be on any of the sheets {listed(found)}. "
            "Choose one with --sheet."
        )
    return found[0]


def _rows(page: Any) -> Iterator[Row]:
    page.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    num_rows = width = 0
    for number, values in enumerate(page.iter_rows(values_only=True), start=1):
        cells = [_cell(value) for value in values]
        while cells and cells[-1] == "":
            cells.pop()
        if cells:
            num_rows, width = num_rows + 1, max(width, len(cells))
            if num_rows * width > _limits.MAX_WORKBOOK_CELLS:
                raise ValueError(
                    f"The sheet has over {_limits.MAX_WORKBOOK_CELLS:,} cells, the limit for a "
                    "workbook. Save it as CSV."
                )
            yield Row(number, tuple(cells))


def _cell(value: Any) -> Cell:
    if value is None:
        return ""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    return str(value).strip()
