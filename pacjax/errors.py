"""Our one public exception, and what to say whenever advice amounts to a second attempt."""

RETRY = (
    "A second analysis of these rows is a retry, and the deltas of all attempts add up: "
    "give each of two half of delta."
)


class NoAgreementError(ValueError):
    """No hypothesis within the tolerance was found, or none can exist."""
