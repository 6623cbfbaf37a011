"""Format 3: what it adds to a result's header, and the header of a comparison."""

from pacjax.storage import format1

_MAYBE = float | int | None
_FIELD = {"name": str, "shape": [int], "kind": str, "columns": [str], "needed": bool}
_AXIS = {"site": str, "place": int, "name": str, "labels": [str | int]}

RECORD = format1.RECORD | {
    "class_bounds": [float | int],  # in the order of the classes; empty if there are none
    "baselines": {"commonest_class_error": _MAYBE, "holdout_bound": _MAYBE},
}

HEADER = format1.HEADER | {
    "record": RECORD,
    "fields": [_FIELD],  # of a dict x
    "takes_dict": bool,  # whether the prior got those by name
    "derived": [str],  # deterministic sites, stored as the sites are
    "axes": [_AXIS],
    "poor_mixing": bool,
}

# What a file of format 1 or 2 gets.
BLANK_RECORD = {
    "class_bounds": [],
    "baselines": {"commonest_class_error": None, "holdout_bound": None},
}
BLANK = {"fields": [], "takes_dict": False, "derived": [], "axes": [], "poor_mixing": False}

COMPARISON = {
    "delta": float,
    "names": [str],  # Python literals
    "columns": [str],
    "data": [[float | int | str]],
    # Places in `names`. The group pacjax_results holds each one's own file, as bytes, by place.
    "finished": [int],
    # Of a checkpoint: what must be the same to resume, with the group pacjax_probes.
    "made_from": dict | None,
}
