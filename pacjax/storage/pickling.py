"""A user's own prior inside a pickled result. Files never hold one."""

import pickle
import warnings
from typing import Any

import cloudpickle

_REMEDY = "To predict, save the result, and load it with pacjax.load(path, prior=your_prior)."


def pack(prior: Any) -> bytes | None:
    """By value where need be, so that a lambda or a notebook's model reaches another process."""
    if prior is None or isinstance(prior, bytes):
        return prior
    try:
        return cloudpickle.dumps(prior)
    except Exception as error:  # whatever the prior closes over may raise anything
        warnings.warn(
            f"The prior cannot be pickled ({error}), and is left out. {_REMEDY}", stacklevel=3
        )
        return None


def unpack(prior: Any) -> Any:
    try:
        return pickle.loads(prior) if isinstance(prior, bytes) else prior
    except Exception as error:  # such as a module that this process lacks
        raise ValueError(
            f"The result's prior cannot be unpickled ({error!r}). {_REMEDY}"
        ) from error
