"""Read a file's features by the rules of `columns`, and stop at whatever those leave in doubt."""

from collections.abc import Set
from typing import Any

import numpy as np
import pandas as pd

from pacjax.data.arrays import evenly_spaced
from pacjax.data.cells import MISSING, NO_VALUE, each, is_among, tidy
from pacjax.data.columns import Rule, find_doubt, is_measured, judge, listed
from pacjax.data.readers._names import fold, match
from pacjax.data.readers._records import Source, Table

_SAMPLE_SIZE = 500


def make_table(
    source: Source, y: Any, aside: Any, decimal: str | None, kept: Set[str], like: Table | None
) -> Table:
    notes, mixed, columns = source.notes, set(), dict[str, Any]()
    names = [name for name in source.columns if name != source.label]
    if like:
        spare = [name for name in names if name not in like.rules]
        found = {name: name if name in names else match(name, spare) or "" for name in like.rules}
    else:  # ready priors go by the number of columns, so no certified row may add one
        unnamed = [name for name in names if name.startswith("Unnamed: ")]
        blank = [name for name in unnamed if is_among(source.columns[name][aside], {""}).all()]
        found = {name: name for name in names if name not in blank}
    if absent := [name for name, own in found.items() if not own]:
        raise ValueError(
            f"It lacks columns that the training table has: {listed(absent)}. "
            f"Its columns are {listed(names)}. Add or rename them."
        )
    if extra := sorted(set(names).difference(found.values())):
        notes.append(f"Skipped {listed(extra)}, which the rows set aside for the prior lack.")
    # Where the decimal mark is a comma, spreadsheets separate cells by semicolons.
    habit, sample = ".,"[source.separator == ";"], evenly_spaced(len(y), min(len(y), _SAMPLE_SIZE))
    rows = sample if like else aside
    rules = judge({name: source.columns[own][rows] for name, own in found.items()}, decimal, habit)
    for name, own in found.items():
        cells, rule = source.columns[own], rules[name]
        if like and not (rule and rule.is_shown and rule.kind == (like.rules[name] or [""])[0]):
            rules[name] = rule = like.rules[name]
        # A column that is text on the rows set aside may yet be numbers with a stray word.
        if checked := rule or (not like and judge({name: cells[sample]}, decimal, habit)[name]):
            values, strays = _read(source, own, checked, bool(like and name not in like.mixed))
        if rule:
            columns[name] = values.astype("M8[us]") if rule.kind == "date" else values
            if len(strays):
                why = f"The rows set aside hold {rule.kind}s, so its other cells count as missing."
                notes.append(f"{source.holds(own, strays[0])}. {why}")
                mixed.add(name)
            continue
        columns[name] = pd.Series(each(_text, cells, np.nan, object, MISSING - kept), dtype=object)
        # New categories are often old ones, spelled or encoded another way.
        if like and 0 < 2 * len(seen := set(map(fold, like.x[name].dropna().unique()))) <= len(
            like.y
        ):
            new = [c for c in columns[name].dropna().unique() if fold(c) not in seen]
            notes += [f"Column {name!r} has values new to the test file: {listed(new)}."] * bool(
                new
            )
    if not decimal and Rule("number", (",",)) in rules.values():
        notes.append("Commas in numbers were read as decimal marks.")
    return Table(pd.DataFrame(columns, copy=False), y, tuple(notes), source.places, rules, mixed)


def _text(cell: Any, missing: Set[str]) -> Any:
    return np.nan if (text := tidy(cell)).lower() in missing else text


def _read(source: Source, name: str, rule: Rule, is_strict: bool) -> tuple[np.ndarray, np.ndarray]:
    """The values, and the rows whose stray cells count as missing."""
    values = rule.read(cells := source.columns[name])
    unread = np.flatnonzero(np.isnan(values))
    strays = unread[~is_among(cells[unread], NO_VALUE)]
    doubt = find_doubt(cells, rule, values)
    if np.isinf(values).any():
        doubt = int(np.isinf(values).argmax()), "which is not finite. Correct the cell."
    elif len(strays) and (is_strict or is_measured(values, len(cells) - len(unread) + len(strays))):
        where = "the training table has" if is_strict else "the column otherwise holds"
        doubt = doubt or (strays[0], f"but {where} {rule.kind}s. Correct the cell, or empty it.")
    if doubt:
        raise ValueError(f"{source.holds(name, doubt[0])}, {doubt[1]}")
    return values, strays
