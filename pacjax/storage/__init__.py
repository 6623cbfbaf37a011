"""Saved results. docs/results.md describes the format."""
