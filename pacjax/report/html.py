"""Results for a notebook. Every piece of text is escaped here, since some is the user's."""

import html
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from pacjax.certificate.record import Record
from pacjax.report import text
from pacjax.report.tables import Parts


def _tag(name: str, words: str) -> str:
    return f"<{name}>{html.escape(words)}</{name}>"


def _table(cells: pd.DataFrame, **options: Any) -> str:
    with pd.option_context("display.max_colwidth", None):
        return cells.to_html(border=0, **options)


def _section(title: str, *parts: str) -> str:
    return "\n".join([f"<p>{_tag('strong', title)}</p>", *parts])


def _list(sentences: Sequence[str]) -> str:
    return "<ul>" + "".join(_tag("li", sentence) for sentence in sentences) + "</ul>"


def _box(*sections: str) -> str:
    # A notebook would typeset whatever lies between two dollar signs of one element.
    content = "\n".join(sections).replace("$", "<span>$</span>")
    return f'<div class="tex2jax_ignore mathjax_ignore">\n{content}\n</div>'


def report(record: Record, kind: str) -> str:
    facts = _table(pd.Series(dict(text.facts(record, kind))).to_frame(), header=False)
    facts = re.sub("<(t[hd])>", r'<\1 style="text-align: left">', facts)
    remarks = {"Notes": record.notes, "Warnings": record.warnings}
    return _box(
        _section(text.headline(record), _tag("p", text.scope(record)), facts),
        _section(text.DIAGNOSTICS_TITLE, _table(text.diagnostics_cells(record))),
        *(_section(title, _list(sentences)) for title, sentences in remarks.items() if sentences),
    )


def comparison_report(parts: Parts) -> str:
    sections = [_section(parts.headline, _table(parts.cells) if len(parts.cells) else "")]
    if len(parts.differences):
        sections.append(_section(parts.differences_title, _table(parts.differences)))
    return _box(*sections, _list(parts.remarks))
