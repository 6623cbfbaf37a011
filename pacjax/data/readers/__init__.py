"""Read a table from a file, as people really save it. docs/tables.md gives the rules."""

from pacjax.data.readers._read import read_table
from pacjax.data.readers._records import Table

__all__ = ["Table", "read_table"]
