"""What files and frames have in common: when a column counts as numbers or dates, and names."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Iterable

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# Measurements with a few stray cells: this share can be read, with more values than codes have.
_MOST, FEW_VALUES = 0.9, 10


def is_measured(readable_share: float, num_values: int) -> bool:
    return readable_share == 1 or (readable_share >= _MOST and num_values > FEW_VALUES)


def iso_date(text: str) -> dt.datetime | None:
    """In UTC, without a zone."""
    try:
        moment = dt.datetime.fromisoformat(text) if _ISO_DATE.match(text) else None
        return moment and moment.replace(tzinfo=None) - (moment.utcoffset() or dt.timedelta())
    except (ValueError, OverflowError):
        return None


def listed(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:12]) + (f" and {len(shown) - 12} more" if len(shown) > 12 else "")


def check_distinct(names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"More than one column is named {listed(twice)}. Rename or delete them.")
