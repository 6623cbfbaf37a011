"""Read one cell as a number or a date, under a given convention. None means it is neither."""

import datetime as dt
import functools
import re
import unicodedata

from pacjax.data.columns import iso_date
from pacjax.data.readers._records import Cell

SPREADSHEET_ERRORS = frozenset(
    {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#wert!", "#valeur!", "#¡valor!"}
)
MISSING = SPREADSHEET_ERRORS | {"", "?", "na", "n/a", "#n/a", "#nv", "<na>", "nan", "null", r"\n"}
# These may be categories, so they mean "missing" only among numbers and dates.
NO_VALUE = MISSING | {"-", "--", "–", "—", ".", "none", "missing", "unknown", "n.a.", "nat", "-nan"}

CURRENCY = re.compile("[$€£¥₹₩]")
_DIGITS = {
    mark: re.compile(
        rf"(?:\d*|[1-9]\d{{0,2}}(?:(?:[{group}]\d\d)*[{group}]\d{{3}})+)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, group in ((".", ", '’"), (",", ". '’"))
}
_UNGROUP = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}

_TIME = re.compile(r",? (\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?(?:([ap])m)?$", re.IGNORECASE)
_DATE_SHAPE = re.compile(r"(\d{1,4}|[^\W\d]{3,9})[-/., ]+\w{1,9}[-/., ]+\d{1,4}")
_PLAIN_FORMATS = (
    *("%Y/%m/%d", "%Y-%m-%d", "%Y.%m.%d", "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_DATE_FORMATS = {
    "day": ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", *_PLAIN_FORMATS),
    "month": ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", *_PLAIN_FORMATS),
}


def is_among(cell: Cell, words: frozenset[str]) -> bool:
    return isinstance(cell, str) and cell.lower() in words


def is_value(cell: Cell) -> bool:
    """Whether the cell is a number or a date under any convention."""
    return any(number(cell, mark) is not None for mark in _DIGITS) or any(
        date(cell, first) for first in _DATE_FORMATS
    )


def number(cell: Cell, mark: str) -> float | None:
    """Read a number whose decimal mark is `mark`."""
    if not isinstance(cell, str):
        return cell
    if ("," if mark == "." else ".") not in cell and "_" not in cell:
        try:
            value = float(cell.replace(",", "."))
            return value if value == value else None
        except ValueError:
            pass
    return _formatted_number(cell, mark)


def _formatted_number(cell: str, mark: str) -> float | None:
    text = CURRENCY.sub("", unicodedata.normalize("NFKC", cell), count=1).strip()
    text = text.replace("−", "-").replace("–", "-")
    divisor = 1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1], -divisor
    elif text.startswith("-"):
        text, divisor = text[1:], -divisor
    elif text.endswith("-"):
        text, divisor = text[:-1], -divisor
    text = text.removeprefix("+").strip()
    if len(text) > 60 or not _DIGITS[mark].fullmatch(text):
        return None
    try:
        return float(text.translate(_UNGROUP[mark])) / divisor
    except ValueError:
        return None


def date(cell: Cell, first: str) -> dt.datetime | None:
    """Read a date; `first` says whether 01/02/2024 starts with the "day" or the "month"."""
    if not isinstance(cell, str):
        return None
    if moment := iso_date(cell):
        return moment
    time = _TIME.search(cell)
    text = cell[: time.start()] if time else cell
    day = _day(text, first) if _DATE_SHAPE.fullmatch(text) else None
    if day is None or time is None:
        return day
    hours = int(time[1]) % 12 + 12 * (time[4] in "pP") if time[4] else int(time[1])
    if hours > 23 or int(time[2]) > 59:
        return None
    return day + dt.timedelta(hours=hours, minutes=int(time[2]), seconds=float(time[3] or 0))


@functools.lru_cache(maxsize=2**16)
def _day(text: str, first: str) -> dt.datetime | None:
    for pattern in _DATE_FORMATS[first]:
        # strptime keeps few compiled formats, so trying each one on every cell is very slow.
        if pattern[2] in text and ("%b" in pattern.lower()) == any(map(str.isalpha, text)):
            try:
                return dt.datetime.strptime(text, pattern)
            except ValueError:
                continue
    return None
