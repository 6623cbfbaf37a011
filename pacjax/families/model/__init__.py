"""Priors written as NumPyro models."""
