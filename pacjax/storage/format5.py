"""Format 5: what it adds to a result's header, and the way to it from format 4."""

import math
from typing import Any

import pandas as pd

from pacjax.storage import format4

_REAL = float | int
_MAYBE = _REAL | None
_EARLIER: Any = format4.RECORD

RECORD = format4.RECORD | {
    "test_loss_se": _MAYBE,
    # Both in the order of the classes; empty if there are none.
    "class_test_losses": [_REAL],
    "class_vote_test_losses": [_REAL],
    "baselines": _EARLIER["baselines"] | {"constant_loss": _MAYBE},
    "settings": _EARLIER["settings"] | {"class_weight": str | None, "ready_loss": dict | None},
}

HEADER = format4.HEADER | {
    "record": RECORD,
    "estimate": [_REAL],  # in the order of ESTIMATE; empty if there is none
    "sketch": {"bits": str, "match_rate": _REAL},  # of the training inputs, as in data/sketch.py
}

ESTIMATE = ("loss", "loss_se")
# In the group pacjax_left_out, with an entry for each certified row, or none after rows=False.
LEFT_OUT = (
    "rows",
    "losses",
    "nats",
    "loss_influences",
    "nats_influences",
    "loss_noise",
    "nats_noise",
)
# In the group pacjax_draws, if class_weight is "balanced".
BALANCED_DRAWS = ("class_sizes", "class_losses")

# What it adds to a comparison's table.
COLUMNS = ("estimated_loss", "estimated_loss_se", "test_loss_se", "behind", "behind_se")


def from_format4(header: dict[str, Any]) -> dict[str, Any]:
    record = header["record"]
    baselines = record["baselines"]
    added = {
        "test_loss_se": None,
        "class_test_losses": [],
        "class_vote_test_losses": [],
        "baselines": baselines | {"constant_loss": baselines["commonest_class_error"]},
        "settings": record["settings"] | {"class_weight": None, "ready_loss": None},
    }
    no_sketch = {"bits": "", "match_rate": 0.0}
    return header | {"record": record | added, "estimate": [], "sketch": no_sketch}


def table_from_format4(table: pd.DataFrame) -> pd.DataFrame:
    """Of a comparison, whose header is otherwise that of format 3."""
    table = table.assign(**dict.fromkeys(COLUMNS, math.nan))
    behind = table["bound"] - table["bound"].min()
    # Without left-out rows, only the best prior's distance from itself has a known error.
    is_best = (behind == 0) & ~behind.duplicated()
    return table.assign(
        behind=behind,
        behind_se=behind.where(is_best),
        constant_loss=table["commonest_class_error"],
    )
