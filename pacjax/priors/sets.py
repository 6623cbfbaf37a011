"""Sets of data-free priors, to hand to `compare`."""

from collections.abc import Sequence
from typing import Any

from pacjax.priors._images import checked_shape
from pacjax.priors._oriented import Oriented
from pacjax.priors._tables import Additive, Smooth, Sparse
from pacjax.priors.networks import linear
from pacjax.priors.process import GaussianProcess


def images(image_shape: Sequence[int]) -> dict[str, Any]:
    """Priors for images of shape (height, width) or (height, width, channels), flat or not.

    "shapes" suits one figure on a plain ground, such as a character. "textures" suits pictures
    of things. "linear" is `linear` on the pixels.
    """
    shape = checked_shape(image_shape)
    shapes = Oriented(
        shape,
        ((1.0, 4),),
        1.5,
        1.0,
        straighten=True,
        tuning=0.4,
        contrast=0.5,
        opposite=0.3,
        turns=(-0.35, 0.0, 0.35),
    )
    layers = (0.7, 9), (1.0, 4), (1.5, 4)
    textures = Oriented(shape, layers, 0.6, 0.7, power=0.3, overlap=1.3, mirror=0.5)
    return {
        "linear": linear(),
        "shapes": GaussianProcess(shapes, {"lengthscale": 4.0}),
        "textures": GaussianProcess(textures, {"lengthscale": 4.0}),
    }


def tables() -> dict[str, Any]:
    """Priors for rows of numbers and encoded categories.

    "additive" adds up a curve for each column, "sparse" weighs a few columns, and "smooth" lets
    all interact. These place each value by its rank among a few rows that are set aside, from an
    array as from a DataFrame. "linear" is `linear`.
    """
    return {
        "linear": linear(),
        "additive": GaussianProcess(Additive(), {}),
        "sparse": GaussianProcess(Sparse(), {}),
        "smooth": GaussianProcess(Smooth(), {"lengthscale": 1.0}),
    }
