"""Gaussian-process priors, in float64 on the host."""
