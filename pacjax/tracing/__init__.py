"""Users' functions, traced once and frozen. Models, losses and kernels all rest on this."""
