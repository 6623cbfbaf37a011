"""Two engines for Gaussian scores cut by the labels' walls, on one EP and one sampler."""
