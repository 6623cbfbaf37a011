"""The limits of docs/limits.md, and the memory that work may take. Check before the work."""

import contextlib
import math
import os
from pathlib import Path

MAX_ROWS = 20_000_000
MAX_COLUMNS = 1 << 24
"""Of an array or a sparse matrix."""
MAX_TABLE_FEATURES = 20_000
"""A table's columns, and also the features that they become."""
MAX_CELLS = 2_000_000_000
"""Of a sparse matrix, only those that are stored count."""
MAX_CLASSES = 30_000
MAX_WEIGHTS = 100_000_000

MAX_TEXT_ROWS = 5_000_000
MAX_TEXT_LINES = 10_000_000
"""Empty ones included."""
MAX_TEXT_CELLS = 100_000_000
MAX_WORKBOOK_CELLS = 5_000_000
MAX_TEXT_MEGABYTES = 1_000
"""Of a text file or a workbook, and of the text in a Parquet file, once unpacked."""
MAX_BINARY_MEGABYTES = 16_000

# What Python, JAX and compiled code hold before any large array is made.
_OVERHEAD = 7e8
# JAX reserves about this many more addresses than it fills, which count under `ulimit -v`.
_RESERVED = 1.9e9
FEWER_ROWS = "Use a random sample of the rows."


def check_count(count: float, limit: float, what: str, remedy: str) -> None:
    """``what`` has a place for the count, as in "x has {} rows"."""
    if count > limit:
        found = what.replace("{}", f"{count:,.0f}")
        raise ValueError(f"{found}, over the limit of {limit:,}. {remedy}")


def host_memory() -> float:
    """Bytes that this process may use: the machine's, its container's, or its own limit.

    It is never what happens to be free, which would let other programs steer an analysis.
    """
    found = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        found.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            found.append(int(Path("/sys/fs/cgroup", name).read_text()))
    with contextlib.suppress(ImportError):  # Windows has no such limits
        import resource

        for kind, unused in ((resource.RLIMIT_AS, _RESERVED), (resource.RLIMIT_DATA, 0)):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                found.append(limit - unused)
    return min(found)


def check_memory(num_bytes: float, work: str, remedy: str) -> None:
    """Refuse ``work``, such as "Reading it", if its forecast does not fit the host's memory."""
    needed = num_bytes + _OVERHEAD
    if num_bytes > _OVERHEAD and needed > host_memory():
        raise ValueError(
            f"{work} needs about {needed / 1e9:,.1f} GB of memory, but this process has room for "
            f"{host_memory() / 1e9:,.1f} GB. {remedy}"
        )
