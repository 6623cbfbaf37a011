"""NumPyro's distributions as functions of standard normal noise."""
