"""A Bloom filter of the training rows, by which a loaded result knows them when they come back.

It is coarse on purpose. One new row in eight or nine passes for a training row, so it gives no
value away and cannot show that one row was used. Only many rows together show as training rows.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from scipy import stats

from pacjax.data.repeats import MATCHES_FACTOR, match_rate

# Each distinct row sets one of this many bits a row. Files hold whole bytes of them.
_BITS_PER_ROW = 8
# The chance that new rows are refused.
_FALSE_ALARM = 1e-6
# With a larger share of repeated rows, new ones often equal them, so there is nothing to tell. And
# the rows that are possible may be so few that trying each would show which ones occur.
_MOST_REPEATED = 0.25


def _places(keys: np.ndarray, num_bits: int) -> np.ndarray:
    """Of each distinct key. Keys are linear in a row's bits, so like rows would share places."""
    hashes = (hashlib.sha256(key.to_bytes(8)).digest() for key in np.unique(keys).tolist())
    return np.array([int.from_bytes(own[:8]) % num_bits for own in hashes], np.int64)


class RowSketch(NamedTuple):
    bits: str = ""
    """In hexadecimal; empty if there is no sketch."""
    match_rate: float = 0.0
    """About how often a new row truly equals a training row."""

    @classmethod
    def of(cls, keys: np.ndarray) -> "RowSketch":
        """``keys`` has a hash for each training row."""
        counts = np.unique(keys, return_counts=True)[1]
        rate = match_rate(counts)
        if rate > _MOST_REPEATED:
            return cls()
        bits = np.zeros(_BITS_PER_ROW * len(counts), bool)
        bits[_places(keys, len(bits))] = True
        return cls(np.packbits(bits).tobytes().hex(), rate)

    def check_new(self, keys: np.ndarray) -> None:
        """Refuse rows of which more are in the sketch than chance would put there."""
        if not self.bits:
            return
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8))
        hits = bits[_places(keys, len(bits))]
        fill = bits.mean()
        by_chance = fill + (1 - fill) * MATCHES_FACTOR * self.match_rate
        if stats.binom.sf(int(hits.sum()) - 1, len(hits), by_chance) < _FALSE_ALARM:
            share = (hits.mean() - fill) / (1 - fill)
            raise ValueError(
                f"About {share:.0%} of the rows in x are training rows, so they are not held out, "
                "and their loss would flatter the classifier. Pass rows that played no part in "
                "training."
            )
