"""The formats that can be read, and the way from each to the next."""

from collections.abc import Callable
from typing import Any

from pacjax.data.arrays import Arrays
from pacjax.storage import format1, format3, format4, format5

Document = tuple[dict[str, Any], dict[str, Arrays]]
"""A file's header, and the arrays of each group."""


def _with_blanks(document: Document) -> Document:
    header, groups = document
    return header | format3.BLANK | {"record": header["record"] | format3.BLANK_RECORD}, groups


# Format 2 adds a kind of predictor and a ready prior, and no field.
SCHEMAS: dict[int, Any] = {
    1: format1.HEADER,
    2: format1.HEADER,
    3: format3.HEADER,
    4: format4.HEADER,
    5: format5.HEADER,
}
# From each format but the newest to the next.
MIGRATIONS: dict[int, Callable[[Document], Document]] = {
    1: lambda document: document,
    2: _with_blanks,
    3: lambda document: (format4.from_format3(document[0]), document[1]),
    4: lambda document: (format5.from_format4(document[0]), document[1]),
}


def conform(schema: Any, value: Any, name: str = "its header") -> Any:
    """``value`` with nothing but what the schema names. Raises ValueError where it does not fit."""
    if not isinstance(value, {dict: dict, list: list | tuple}.get(type(schema), schema)):
        raise ValueError(f"{name} is {value!r:.40}")
    if isinstance(schema, list):
        return [conform(schema[0], item, f"an item of {name}") for item in value]
    if not isinstance(schema, dict):
        return value
    if absent := schema.keys() - value.keys():
        raise ValueError(f"{name} lacks {min(absent)}")
    return {key: conform(schema[key], item, key) for key, item in value.items() if key in schema}


def upgrade(version: int, document: Document) -> Document:
    for step in range(version, max(SCHEMAS) + 1):
        document = conform(SCHEMAS[step], document[0]), document[1]
        document = MIGRATIONS[step](document) if step < max(SCHEMAS) else document
    return document
