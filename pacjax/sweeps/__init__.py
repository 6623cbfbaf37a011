"""Several analyses that share one δ."""
