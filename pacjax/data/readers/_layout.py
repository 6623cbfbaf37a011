"""Find the table among the rows of a text file or a sheet: its header, its body and its end."""

import re
import statistics
from collections.abc import Sequence

from pacjax.data.columns import check_distinct
from pacjax.data.readers._cells import NO_VALUE, is_among, is_value
from pacjax.data.readers._names import find, fold, tidy
from pacjax.data.readers._records import Cell, Cells, Row, Source

HEAD = 100  # the header is looked for among this many rows

_TOTAL = re.compile(
    r"(?i)((grand |sub)?total[es]?|sum|summe|gesamt|totaal|average|mean|合计|合計|итого):?"
)


def mentions(rows: Sequence[Row], target: str) -> bool:
    key = fold(target)
    return any(key in map(fold, row.cells) and len(_filled(row)) > 1 for row in rows[:HEAD])


def arrange(rows: list[Row], target: str, *, separator: str | None) -> Source:
    """Make columns of non-empty rows. With no separator they are a sheet's, and may end early."""
    if not rows:
        raise ValueError("It is empty. Export the table again.")
    unit = "line" if separator else "row"
    start = _header_position(rows[:HEAD], target)
    header, body = rows[start], rows[start + 1 :]
    names = [tidy(cell) for cell in header.cells]
    check_distinct(filter(None, names))
    advice = "The table needs a header row, and --target must name the column of labels."
    if separator and len(names) == 1 and fold(names[0]) != fold(target):
        raise ValueError(
            f"Line {header.number}, {names[0][:60]!r}, reads as a single column. "
            "Give the character between its cells with --separator."
        )
    label = names.index(find(target, list(filter(None, names)), advice=advice))

    notes = [f"The header is {unit} {header.number}; what is above it was skipped."] * (start > 0)
    size = len(body)
    body = [row for row in body if row.cells != header.cells]
    if len(body) < size:
        notes.append(f"Skipped {size - len(body)} repeats of the header.")
    if body and _is_units(body[0], body[1:HEAD], label):
        notes.append(f"Skipped {unit} {body.pop(0).number}, which looks like units.")
    for _ in range(min(HEAD, len(body) - 1)):
        if not _is_footer(body, label, len(names)):
            break
        row = body.pop()
        notes.append(f"Skipped {unit} {row.number}, {tidy(_filled(row)[0])[:40]!r}, as a footer.")
    if not body:
        raise ValueError("It has a header but no rows of data. Export the table again.")

    if separator:
        _check_widths(header, body, separator)
    width = len(names) if separator else max(len(row.cells) for row in (header, *body))
    names += [""] * (width - len(names))
    grid = (r.cells if len(r.cells) == width else [*r.cells, *[""] * width][:width] for r in body)
    columns: dict[str, Cells] = {}
    for position, cells in enumerate(zip(*grid, strict=True)):
        if names[position] or any(cell != "" for cell in cells):
            name = names[position] or f"Unnamed: {position}"
            check_distinct([name, *columns.keys() & {name}])
            columns[name] = cells
    return Source(columns, [row.number for row in body], unit, notes, separator)


def _filled(row: Row) -> list[Cell]:
    return [cell for cell in row.cells if cell != ""]


def _at(row: Row, position: int) -> Cell:
    return row.cells[position] if position < len(row.cells) else ""


def _header_position(head: list[Row], target: str) -> int:
    """The fullest row that names the target, unless it is a row of data that happens to."""
    sizes = [len(_filled(row)) for row in head]
    # A header may lack one name, that of an index.
    enough = min(max(2, statistics.median_high(sizes) - 1), max(sizes))
    first_full = next(position for position, size in enumerate(sizes) if size >= enough)
    key, candidates = fold(target), []
    for position, row in enumerate(head):
        if position > first_full and any(map(is_value, _filled(row))):
            continue
        keys = [fold(cell) for cell in row.cells]
        if key in keys and sizes[position] >= min(2, enough):
            column = [fold(_at(other, keys.index(key))) for other in head]
            if position <= first_full or column.count(key) == 1:
                candidates.append(position)
    return max(candidates, key=sizes.__getitem__, default=first_full)


def _is_units(row: Row, below: list[Row], label: int) -> bool:
    """Words above columns of numbers, in a row that has no label."""
    labels = [_at(other, label) for other in below]
    unlabelled = is_among(_at(row, label), NO_VALUE)
    if any(map(is_value, _filled(row))) or _at(row, label) in labels:
        return False
    for position, cell in enumerate(row.cells):
        if cell != "" and (unlabelled or not is_among(cell, NO_VALUE)):
            column = [c for other in below if not is_among(c := _at(other, position), NO_VALUE)]
            if column and all(map(is_value, column)):
                return True
    return False


def _is_footer(body: list[Row], label: int, width: int) -> bool:
    """Whether the last row is a row of totals or a remark."""
    last = body[-1]
    first, *others = _filled(last)
    position = last.cells.index(first)
    if is_value(first) or any(_at(row, position) == first for row in body[:-1]):
        return False
    if _TOTAL.fullmatch(str(first)):
        return all(is_value(cell) or is_among(cell, NO_VALUE) for cell in others)
    has_label = position == label and len(last.cells) >= width
    return not others and not has_label and (width > 2 or len(last.cells) == 1)


def _check_widths(header: Row, body: list[Row], separator: str) -> None:
    """Refuse rows whose cells may have slipped under the wrong names."""
    width = len(header.cells)
    named = max(position for position, cell in enumerate(header.cells) if cell != "") + 1
    usual = statistics.mode(len(row.cells) for row in body)
    for row in body:
        size = len(row.cells)
        # A separator at the end of every row is a habit; at the end of one it may be a slip.
        if size < named or (size > width and (size != usual or any(row.cells[width:]))):
            remedy = (
                f"Put quotes around values that contain {separator!r}, and name every column."
                if size > width
                else "Complete or delete the line; a missing value still needs its separator."
            )
            raise ValueError(
                f"Line {row.number} has {size} cells, but the header on line {header.number} "
                f"has {width}. {remedy}"
            )
