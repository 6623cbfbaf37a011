"""From properly weighted runs to bounds, whichever engine made the runs."""
