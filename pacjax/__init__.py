"""PAC-Bayes certificates for NumPyro priors."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    pass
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
    "Comparison": "comparison",
    "NoAgreementError": "errors",
    "Result": "result",
    "VersionSpaceKernel": "mcmc",
    "analyze": "analysis",
    "compare": "comparison",
    "load": "result",
    "orthant": "_orthant",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"pacjax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"pacjax.{name}")
    raise AttributeError(f"module 'pacjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
