"""From the records in memory to the newest format, and back."""

import importlib.metadata
import platform
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pacjax import __version__
from pacjax.bounds.events import Event
from pacjax.certificate.record import Draws, Record
from pacjax.data.arrays import Arrays
from pacjax.data.encoder import Encoder
from pacjax.data.study import Features
from pacjax.families.base import State
from pacjax.storage import format1, netcdf
from pacjax.storage.files import PathLike
from pacjax.storage.groups import arviz_groups, make_group, safe_name
from pacjax.storage.versions import conform

_LIBRARIES = ("jax", "jaxlib", "numpyro", "numpy", "scipy", "optax", "arviz-stats")


class Saved(NamedTuple):
    record: Record
    draws: Draws
    sites: Arrays
    """Of every particle."""
    features: Features
    state: State
    versions: dict[str, str]
    """Of the libraries that made the result."""


def library_versions() -> dict[str, str]:
    found = {"pacjax": __version__, "python": platform.python_version()}
    return found | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def _pack_classes(classes: np.ndarray) -> dict[str, Any]:
    if classes.dtype.kind in "SMm":  # bytes and times, which JSON lacks
        return {"dtype": classes.dtype.str, "hex": classes.tobytes().hex()}
    dtype = "T" if classes.dtype.kind == "T" else classes.dtype.str
    return {"dtype": dtype, "values": classes.tolist()}


def _unpack_classes(packed: dict[str, Any]) -> np.ndarray:
    if "hex" in packed:
        return np.frombuffer(bytearray.fromhex(packed["hex"]), packed["dtype"])
    return np.array(packed["values"], packed["dtype"])


def _pack_record(record: Record) -> dict[str, Any]:
    return vars(record) | {
        "run_log_masses": record.run_log_masses.tolist(),
        "classes": None if record.classes is None else _pack_classes(record.classes),
        "diagnostics": record.diagnostics.to_dict("split"),
    }


def _unpack_record(packed: dict[str, Any]) -> Record:
    converted = {
        "run_log_masses": np.array(packed["run_log_masses"], np.float64),
        "classes": packed["classes"] and _unpack_classes(packed["classes"]),
        "diagnostics": pd.DataFrame(**packed["diagnostics"], dtype=np.float64),
        "warnings": tuple(packed["warnings"]),
        "notes": tuple(packed["notes"]),
    }
    return Record(**packed | converted)


def _unchained(draws: Draws) -> np.ndarray:
    """The particles whose values the groups for ArviZ leave out."""
    return np.setdiff1d(np.arange(len(draws.counts)), draws.chains)


def save(path: PathLike, saved: Saved) -> None:
    record, draws, sites, features, (kind, ready, arrays), versions = saved
    encoder = features.encoder and features.encoder.to_dict()
    prior = {"kind": kind, "ready": ready, "row_shape": features.row_shape, "encoder": encoder}
    header: dict[str, Any] = {
        "record": _pack_record(record),
        "predictor": prior,
        "versions": versions,
    }
    header |= {"max_log_ratio": draws.max_log_ratio, "bound_se": draws.bound_se}
    header |= {"sites": [*sites], "stats": [*draws.stats], "predictor_arrays": [*arrays]}
    header["event"] = draws.event._asdict()
    rest = _unchained(draws)
    groups = arviz_groups(record, draws, sites) | {
        "pacjax_draws": make_group({name: getattr(draws, name) for name in format1.DRAWS}),
        "pacjax_other_sites": make_group({n: a[rest] for n, a in sites.items()}),
        "pacjax_other_stats": make_group({n: a[rest] for n, a in draws.stats.items()}),
        "pacjax_predictor": make_group(arrays),
    }
    attrs = {
        "seed": str(record.settings["seed"]),  # it may pass 64 bits
        "data_fingerprint": record.settings["fingerprint"],
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    netcdf.write(path, conform(format1.HEADER, header), groups, attrs)


def _per_particle(names: list[str], chained: Arrays, others: Arrays, draws: Draws) -> Arrays:
    whole, rest = {}, _unchained(draws)
    for name in names:
        values = chained[safe_name(name)]
        whole[name] = np.empty((len(draws.counts), *values.shape[2:]), values.dtype)
        whole[name][draws.chains], whole[name][rest] = values, others[safe_name(name)]
    return whole


def load(path: PathLike) -> Saved:
    header, groups = netcdf.read(path)
    try:
        arrays: dict[str, Any] = {name: groups["pacjax_draws"][name] for name in format1.DRAWS}
        arrays |= {name: header[name] for name in ("max_log_ratio", "bound_se")}
        record, prior = _unpack_record(header["record"]), header["predictor"]
        kind = record.target.partition(":")[0]
        draws = Draws(**arrays, stats={}, event=Event(**header["event"]), kind=kind)
        stats = _per_particle(
            header["stats"], groups["sample_stats"], groups["pacjax_other_stats"], draws
        )
        sites = _per_particle(
            header["sites"], groups["posterior"], groups["pacjax_other_sites"], draws
        )
        own = {n: groups["pacjax_predictor"][safe_name(n)] for n in header["predictor_arrays"]}
        encoder = prior["encoder"] and Encoder.from_dict(prior["encoder"])
        features = Features(tuple(prior["row_shape"]), encoder)
        state = State(prior["kind"], prior["ready"], own)
        return Saved(
            record, draws._replace(stats=stats), sites, features, state, header["versions"]
        )
    except (LookupError, TypeError, ValueError) as error:
        raise netcdf.damaged(path, error) from error
