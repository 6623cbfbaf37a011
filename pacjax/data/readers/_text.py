"""CSV, TSV and the like: from bytes to lines, and from lines to cells."""

import contextlib
import csv
import io
import itertools
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit
from pandas.io.common import get_handle

from pacjax.data.readers import _limits
from pacjax.data.readers._layout import HEAD, arrange, mentions
from pacjax.data.readers._libsvm import is_libsvm, read_libsvm
from pacjax.data.readers._records import Request

_SEPARATORS = ",;\t| "
_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_WHOLE_CELL = re.compile(r"[^,;\t|]*|[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_END = "\x1e"  # pandas pads a short row without a word, so each line gets this as a last cell
_OPEN_QUOTE = (
    "Line {} has a quotation mark that does not close at the end of its cell. Mend it; a quotation "
    "mark inside quotes is written twice."
)


def read_text(path: Path, request: Request) -> tuple:
    lines = _lines(path, request.encoding, request.notes)
    if is_libsvm(lines):
        return read_libsvm(lines, request)
    return arrange(*_split(lines, request), request)


def _lines(path: Path, encoding: str | None, notes: list[str]) -> list[str]:
    with get_handle(path, "rb", compression="infer", is_text=False) as unpacked:
        data = unpacked.handle.read(int(_limits.MAX_MEGABYTES * 1e6) + 1)
    _limits.check_bytes(len(data))
    if encoding is None:
        found = UnicodeDammit(data or b"\n", user_encodings=["utf-8", "cp1252", "latin-1"])
        text, name = found.unicode_markup or "", str(found.original_encoding)
        notes += [f"Read as {name}; if letters look wrong, give --encoding."] * ("utf" not in name)
    else:
        try:
            text = data.decode(encoding).removeprefix("\ufeff")
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"--encoding {encoding} fails ({error}). Name another.") from error
    for old, new in (("\r\n", "\n"), ("\r", "\n"), ("\0", ""), ("\x1a", ""), (_END, " ")):
        text = text.replace(old, new) if old[0] in text else text
    return text.split("\n")


def _head(lines: list[str], separator: str) -> list[list[str]]:
    start, rows = [line.strip(" ") for line in lines[:HEAD]], list[list[str]]()
    with contextlib.suppress(csv.Error):  # an enormous cell; the rows before it will do
        rows.extend(csv.reader(start, delimiter=separator, skipinitialspace=True))
    return rows or [[]]


def _fit(rows: list[list[str]], target: str) -> tuple[bool, float]:
    """A separator should give the target's name, and even rows with no other separator in them."""
    width = statistics.mode([len(row) for row in reversed(rows) if len(row) > 1] or [-1])
    whole = sum(bool(_WHOLE_CELL.fullmatch(c)) for row in rows if len(row) == width for c in row)
    return mentions(rows, target), whole / width / len(rows)


def _split(lines: list[str], request: Request) -> tuple[np.ndarray, pd.Index, np.ndarray]:
    """Cells, and each row's line and size. It uses up ``lines``, and sets the separator."""
    target, separator = request.target, request.separator
    if hint := re.fullmatch(r'"?sep=(.)"? *', lines[0]):  # Excel's
        separator, lines[0] = separator or hint[1], ""
    start = [*itertools.islice((line for line in lines if line.strip(_SEPARATORS)), HEAD)]
    separator = separator or max(_SEPARATORS, key=lambda mark: _fit(_head(start, mark), target))
    request.separator = separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(f"--separator must be one character, or 'tab', but is {separator!r}.")
    if not separator.isascii():  # pandas needs one byte
        lines[:], separator = [line.replace(separator, "\t") for line in lines], "\t"
    is_empty = re.compile(rf'(""|[\s{re.escape(separator)}])*+').fullmatch
    places = pd.Index(np.flatnonzero([not is_empty(line) for line in lines]) + 1, name="line")
    lines[:] = [lines[place - 1] for place in places.tolist()]
    width, ending = max(map(len, _head(lines, separator))) + 2, f"{separator}{_END}\n"
    _limits.check_shape(len(lines), width - 3, slack=1.5)
    data = ending.join([separator.join(map(str, range(width))), *lines, ""]).encode()
    counts = [line.count(separator) for line in lines] if b'"' in data else []
    unpaired = places[np.flatnonzero([line.count('"') % 2 for line in lines if counts])]
    lines.clear()  # they take as much memory as the file
    options: Any = {"sep": separator, "dtype": object, "usecols": range(width), "na_filter": False}
    try:
        cells = pd.read_csv(io.BytesIO(data), skipinitialspace=True, **options).to_numpy(copy=True)
    except pd.errors.ParserError as error:
        raise ValueError(_OPEN_QUOTE.format(*unpaired, 1)) from error
    if len(cells) < len(places):  # some quoted cells go on over several lines
        spans = np.array(["".join(row).count("\n") + 1 for row in cells])
        starts, known = np.cumsum(spans) - spans, set(cells[:HEAD].flat) - {"", _END}
        usual, places = statistics.mode(counts), places[starts]
        for row in np.flatnonzero(spans > 1):
            inside = "".join(cell for cell in cells[row] if "\n" in cell).replace(ending, separator)
            are_rows = 2 * counts[starts[row] : starts[row] + spans[row]].count(usual) > spans[row]
            if are_rows and known.intersection(inside.split(separator)):
                raise ValueError(_OPEN_QUOTE.format(places[row]))
            cells[row] = [cell.replace(ending, "\n") for cell in cells[row]]
    is_end = cells == _END
    cells[is_end], sizes = "", np.where(is_end.any(axis=1), is_end.argmax(axis=1), width)
    return cells, places, sizes
