"""PAC-Bayes certificates for NumPyro priors."""

import pkgutil
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pacjax import bounds, luckiness, priors
    from pacjax._orthant import orthant
    from pacjax.analysis import analyze
    from pacjax.comparison import Comparison, compare
    from pacjax.errors import NoAgreementError
    from pacjax.mcmc import VersionSpaceKernel
    from pacjax.result import Result, load

__all__ = [
    "Comparison",
    "NoAgreementError",
    "Result",
    "VersionSpaceKernel",
    "__version__",
    "analyze",
    "bounds",
    "compare",
    "load",
    "luckiness",
    "orthant",
    "priors",
]

# Each name is imported on first use, so that `pacjax --help` need not wait for JAX.
_HOMES = {
    "analysis": ["analyze"],
    "comparison": ["Comparison", "compare"],
    "errors": ["NoAgreementError"],
    "mcmc": ["VersionSpaceKernel"],
    "_orthant": ["orthant"],
    "result": ["Result", "load"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'pacjax' has no attribute {name!r}")
    paths = [f"pacjax.{home}:{name}" for home, names in _HOMES.items() if name in names]
    return pkgutil.resolve_name(paths[0] if paths else f"pacjax.{name}:")


def __dir__() -> list[str]:
    return __all__
