"""Our one public exception, and words that several messages share."""

# For whenever advice amounts to a second attempt.
RETRY = (
    "A second analysis of these rows is a retry, and the deltas of all attempts add up: "
    "give each of two half of delta."
)
CHEAPER = "Cheaper engine"
"""How the warning begins that an exact engine was passed over."""


class NoAgreementError(ValueError):
    """No hypothesis within the tolerance was found, or none can exist."""
