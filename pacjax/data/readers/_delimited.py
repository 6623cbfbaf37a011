"""CSV, TSV and the like."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from pacjax.data.readers._layout import HEAD, arrange, mentions
from pacjax.data.readers._limits import check_shape
from pacjax.data.readers._records import Row, Source

_SEPARATORS, _SNIFFED_CHARACTERS = ",;\t|", 4_000_000
_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def read_delimited(
    path: Path, target: str, *, separator: str | None, encoding: str | None
) -> Source:
    text, notes = _decode(path.read_bytes(), encoding)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n\x1a")
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's
        separator, text = separator or hint[1], text[hint.end() - 1 :]
    start = text[:_SNIFFED_CHARACTERS]
    if separator is None:
        separator = max(_SEPARATORS, key=lambda candidate: _fit(start, candidate, target))
    separator = _SEPARATOR_NAMES.get(separator, separator)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(f"--separator must be one character, or 'tab', but is {separator!r}.")
    width, _ = _usual_width(_head(start, separator))
    check_shape(text.count("\n"), width)
    try:
        source = arrange(list(_rows(text, separator, strict=True)), target, separator=separator)
    except ValueError as error:
        raise ValueError(" ".join([str(error), *notes])) from error
    return source._replace(notes=notes + source.notes)


def _decode(data: bytes, encoding: str | None) -> tuple[str, list[str]]:
    if encoding is not None:
        try:
            return data.decode(encoding), []
        except (LookupError, UnicodeError) as error:
            raise ValueError(
                f"It cannot be read with --encoding {encoding} ({error}). "
                "Name another, such as utf-8 or cp1252, or leave the option out."
            ) from error
    # A table holds too little prose to choose among more: valid UTF-8 gets taken for others.
    candidates = ["utf_8", "utf_16", "cp1252"]
    best = charset_normalizer.from_bytes(data, cp_isolation=candidates, threshold=1).best()
    if best is None:
        raise ValueError("It is not text in a known encoding. Give --encoding, or save it as CSV.")
    note = f"Read as {best.encoding}; if letters look wrong, give --encoding."
    return str(best), [] if best.encoding.startswith("utf") else [note]


def _rows(text: str, separator: str, *, strict: bool) -> Iterator[Row]:
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for raw in reader:
            if any(cells := tuple(map(str.strip, raw))):
                yield Row(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:  # otherwise this is a trial of a separator, judged on the rows so far
            raise ValueError(
                f"Line {number} has a quotation mark that does not close at the end of its cell, "
                f"or an enormous cell ({error}). Mend it; a quotation mark inside quotes is "
                "written twice."
            ) from error


def _head(text: str, separator: str) -> list[Row]:
    return list(itertools.islice(_rows(text, separator, strict=False), HEAD))


def _usual_width(head: list[Row]) -> tuple[int, int]:
    """The commonest number of cells in a row, and how many rows have it."""
    widths = Counter(len(row.cells) for row in head)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def _fit(text: str, separator: str, target: str) -> tuple[bool, int, int]:
    head = _head(text, separator)
    width, num_rows = _usual_width(head)
    return (mentions(head, target), num_rows, width) if width > 1 else (False, 0, 0)
