"""The kinds of prior that there are."""

from typing import Any

from pacjax.families.base import Classifiers, Family, Held, mismatch
from pacjax.families.model.family import ModelFamily
from pacjax.families.process.family import ProcessFamily
from pacjax.families.process.induced_family import InducedFamily

FAMILIES: tuple[type[Family], ...] = (ProcessFamily, InducedFamily, ModelFamily)


def family_of(prior: Any) -> type[Family]:
    for family in FAMILIES:
        if family.takes(prior):
            return family
    raise TypeError(f"prior must be a NumPyro model or come from pacjax.priors, but is {prior!r}.")


def family_of_kind(kind: str) -> type[Family]:
    return next(family for family in FAMILIES if family.kind == kind)


def restore(held: Held, prior: Any) -> Classifiers | None:
    """None if it takes the user's own prior, and ``prior`` is None."""
    family = family_of_kind(held.state.kind)
    if prior is not None and not family.takes(prior):
        raise mismatch(f"the saved one is a {family.noun}")
    if prior is None and held.state.ready is None:
        return None
    return family.restore(held, prior)
