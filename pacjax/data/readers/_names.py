"""Tidy text, and match column names whatever their letter case and spacing."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from pacjax.data.columns import listed

_INVISIBLE = re.compile("[\x00\u200b\u200e\u200f\ufeff]")


def tidy(cell: object) -> str:
    text = str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def fold(name: object) -> str:
    return re.sub(r"[ _]", "", tidy(name).casefold())


def match(wanted: str, names: Sequence[str]) -> str | None:
    if tidy(wanted) in names:
        return tidy(wanted)
    key = fold(wanted)
    found = [name for name in names if fold(name) == key]
    if len(found) > 1:
        raise ValueError(f"{wanted!r} could mean any of {listed(found)}. Spell it exactly.")
    return found[0] if found else None


def find(wanted: str, names: Sequence[str], *, noun: str = "column", advice: str = "") -> str:
    if (name := match(wanted, names)) is not None:
        return name
    folded = {fold(name): name for name in names}
    close = difflib.get_close_matches(fold(wanted), folded, n=1)
    hint = f"Did you mean {folded[close[0]]!r}?" if close else advice
    raise ValueError(
        f"There is no {noun} named {wanted!r}. The {noun}s are {listed(names)}. {hint}".strip()
    )
