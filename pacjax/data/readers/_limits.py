"""Size limits, checked before the work that they guard."""

import zipfile
from pathlib import Path

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 1_000_000, 20_000, 20_000_000
MAX_WORKBOOK_CELLS, MAX_MEGABYTES = 5_000_000, 400


def check_bytes(size: int) -> None:
    if size > MAX_MEGABYTES * 10**6:
        raise ValueError(f"It is over the limit of {MAX_MEGABYTES} MB. Use a sample of the rows.")


def check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()))


def check_shape(num_rows: int, num_columns: int, slack: float = 1) -> None:
    """``slack`` leaves room for what may yet be skipped, such as titles and empty columns."""
    sizes = (num_rows, MAX_ROWS), (num_columns, MAX_COLUMNS), (num_rows * num_columns, MAX_CELLS)
    if any(size > slack * limit for size, limit in sizes):
        raise ValueError(
            f"It has {num_rows:,} rows and {num_columns:,} features; the limits are {MAX_ROWS:,}, "
            f"{MAX_COLUMNS:,} and {MAX_CELLS:,} cells. Use a random sample, or fewer columns."
        )
