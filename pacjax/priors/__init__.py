"""Ready priors. Any NumPyro model that returns scores is a prior too: see docs/priors.md."""

from pacjax.priors.networks import cnn, linear, mlp
from pacjax.priors.process import cnn_gp, conv_gp, gp, manifold, nngp, rbf
from pacjax.priors.sets import images, tables
from pacjax.priors.trees import tree

__all__ = [
    "cnn",
    "cnn_gp",
    "conv_gp",
    "gp",
    "images",
    "linear",
    "manifold",
    "mlp",
    "nngp",
    "rbf",
    "tables",
    "tree",
]
