"""Fitting a diagonal Gaussian with optax, for learned priors and the variational engine."""
