"""Whether a regression's labels lie where its prior puts the scores."""

import numpy as np

from pacjax.data.arrays import Rows
from pacjax.errors import RETRY
from pacjax.families.losses import Loss

NUM_ROWS = 4096
# Far is a typical label this many times as far from the prior's centre as a typical score.
_FAR = 6


def check_labels_in_reach(scores: np.ndarray, rows: Rows, loss: Loss | None) -> list[str]:
    """``scores`` are those of draws from the prior, as (draws, rows)."""
    if loss is None or scores.ndim != 2 or rows.y.ndim != 1 or not np.isfinite(scores).all():
        return []
    centres = np.median(scores, axis=0)
    reach, distance = (float(np.median(np.abs(each - centres))) for each in (scores, rows.y))
    if distance <= _FAR * reach:
        return []
    # A loss may put the scores on the labels' scale itself, and then does not want them equal.
    try:
        losses = loss.on_host(np.vstack([rows.y, scores]), rows, loss.dtype_for(rows)).mean(axis=1)
    except ValueError:  # it is not even defined there
        return []
    if losses[0] >= losses[1:].min():
        return []
    return [
        f"The labels lie far outside the prior's scale: typically {distance:.3g} from its centre, "
        f"where its scores lie within {reach:.3g}. The bound holds, but is likely loose. Shift and "
        f"scale y by constants that were fixed without these rows, or widen the prior. {RETRY}"
    ]
