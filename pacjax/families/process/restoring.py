"""Matching the process that a user hands to `load` with the one that was certified."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pacjax.data.arrays import Arrays
from pacjax.families.base import mismatch
from pacjax.families.process import probes
from pacjax.priors.mean import means_agree
from pacjax.priors.process import GaussianProcess

# What another machine's rounding may move a covariance by: of their spread, and of their size.
_SLACK_OF_SPREAD = 1e-4
_SLACK_OF_SIZE = 1e-7
_NOT_ALIKE = (
    "This prior's means or covariances are not those of the saved result. Pass the prior "
    "that was certified, with the same kernel, noise and mean."
)


def as_certified(
    prior: GaussianProcess, ready: GaussianProcess | None, learned: Arrays
) -> GaussianProcess:
    """With what the analysis gave it. ``learned`` is that of a user's own kernel."""
    if ready is None:
        if prior.kernel.needs_reference:
            raise mismatch("the saved kernel is a user's own")
        return prior.with_learned(learned) if prior.describe() is None else prior
    if prior.mean is not None:
        raise mismatch("the saved prior has no mean")
    if ready.anchors is None and not prior.kernel.needs_reference:
        return prior
    if type(prior.kernel) is not type(ready.kernel):
        raise mismatch(f"the saved kernel is {ready.name}")
    if prior.kernel.needs_reference:
        prior = dataclasses.replace(prior, kernel=ready.kernel)
    return prior if ready.anchors is None else prior.with_learned(ready.learned())


def saved_probes(arrays: Arrays) -> list[np.ndarray | None]:
    """Of a prior that holds a user's function. None stands for one that the file predates."""
    return [
        arrays.get("probe"),
        arrays.get("wide_probe"),
        arrays.get("mean_probe", np.zeros((1, 0))),
    ]


def check_alike(found: Sequence[np.ndarray], saved: Sequence[np.ndarray | None]) -> None:
    pairs = zip(found, saved, strict=True)
    if not all(old is None or probes.alike(new, old) for new, old in pairs):
        raise ValueError(_NOT_ALIKE)


def _vary_alike(found: np.ndarray, saved: np.ndarray) -> bool:
    """Whether covariances agree to within a share of their spread, whatever their size."""
    slack = _SLACK_OF_SPREAD * np.ptp(saved) + _SLACK_OF_SIZE * np.abs(saved).max()
    return not (np.abs(found - saved) > slack).any()


def check_probes(found: Sequence[np.ndarray], saved: Sequence[np.ndarray | None]) -> None:
    """Both are in the order of `saved_probes`, with the mean last."""
    check_alike(found, saved)
    # That allows a share of the largest value, which a huge constant in a kernel would make huge.
    if saved[0] is not None and not _vary_alike(found[0], saved[0]):
        raise ValueError(_NOT_ALIKE)
    # So would a class that the mean masks at -1e9.
    if saved[-1] is not None and not means_agree(saved[-1], found[-1]):
        raise ValueError(_NOT_ALIKE)
