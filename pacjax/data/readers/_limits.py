"""Size limits, checked before the work that they guard."""

import zipfile
from pathlib import Path

MAX_ROWS = 1_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 20_000_000
MAX_WORKBOOK_CELLS = 5_000_000
MAX_MEGABYTES = 400


def check_bytes(size: int) -> None:
    if size > MAX_MEGABYTES * 10**6:
        raise ValueError(
            f"It holds {size / 1e6:,.0f} MB of data, and the limit is {MAX_MEGABYTES} MB. "
            "Use a random sample of the rows."
        )


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()))


def check_shape(num_rows: int, num_columns: int) -> None:
    if num_rows > MAX_ROWS or num_columns > MAX_COLUMNS or num_rows * num_columns > MAX_CELLS:
        raise ValueError(
            f"It has {num_rows:,} rows and {num_columns:,} columns; the limits are {MAX_ROWS:,} "
            f"rows, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Use a random sample of the "
            "rows, or fewer columns."
        )
