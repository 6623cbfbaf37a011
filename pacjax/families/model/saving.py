"""What a file holds of a model, and the checks that a model given to `load` is the same one."""

import dataclasses
from typing import Any

import jax
import numpy as np

from pacjax import devices
from pacjax.data.arrays import Arrays, as_working, prefixed, unprefixed
from pacjax.data.named import has_indices
from pacjax.data.randomness import resample
from pacjax.families.base import State, mismatch
from pacjax.families.model.classifiers import ModelClassifiers
from pacjax.families.model.hypotheses import Hypotheses, compile_model
from pacjax.tracing.structure import is_key

_NUM_PROBE_DRAWS, _NUM_PROBE_ROWS = 8, 64
# Of a value, or of its array's length: more than another machine's rounding would explain.
_SLACK = 3e-4
# Rounding may flip this share of discrete values or hard outputs; another prior moves many.
_MOST_FLIPPED = 0.005


def _param_arrays(hypotheses: Hypotheses) -> Arrays:
    leaves = [leaf for leaf in jax.tree.leaves(hypotheses.params) if not is_key(leaf)]
    return {str(number): np.asarray(leaf) for number, leaf in enumerate(leaves)}


def describe_model(
    classifiers: ModelClassifiers, particles: np.ndarray, counts: np.ndarray, x: np.ndarray
) -> Arrays:
    hypotheses, particles = classifiers.hypotheses, particles[resample(counts, _NUM_PROBE_DRAWS)]
    # Each cell comes from another row: the probe is in the model's range, yet copies no row.
    picks = np.random.default_rng(0).integers(len(x), size=(_NUM_PROBE_ROWS, *x.shape[1:]))
    rows = as_working(np.take_along_axis(x, picks, axis=0), hypotheses.dtype)
    rows = rows.astype(hypotheses.score_row.inputs[-1].dtype)
    return prefixed("param_", _param_arrays(hypotheses)) | {
        "centre": np.asarray(hypotheses.centre),
        "scale": np.asarray(hypotheses.scale),
        "probe_particles": particles,
        "probe_rows": rows,
        "probe_scores": classifiers.scores(particles, rows),
        "outline": np.frombuffer(hypotheses.score_row.outline, np.uint8),
        "constants": hypotheses.score_row.summary,
        "later_rules": np.ones(1, bool),
    }


def _with_saved_params(hypotheses: Hypotheses, saved: Arrays) -> Any:
    shapes = [{n: a.shape for n, a in each.items()} for each in (_param_arrays(hypotheses), saved)]
    if shapes[0] != shapes[1]:
        raise mismatch("its numpyro.param sites differ in number or shape")
    values = iter(saved.values())
    return jax.tree.map(lambda leaf: leaf if is_key(leaf) else next(values), hypotheses.params)


def _share_moved(found: np.ndarray, saved: np.ndarray) -> float:
    """The share of values that differ by more than another machine's rounding would explain."""
    found, saved = found.astype(np.float64), saved.astype(np.float64)
    finite = np.abs(saved[np.isfinite(saved)])
    slack = _SLACK * float(np.median(finite)) if finite.size else 0.0
    return float(
        np.sum(~np.isclose(found, saved, _SLACK, slack, equal_nan=True)) / max(saved.size, 1)
    )


def restore_model(
    prior: Any, state: State, particles: np.ndarray, sites: Arrays
) -> ModelClassifiers:
    arrays, layout = state.arrays, state.layout
    options: Any = {"layout": layout, "check_key": False, "legacy": "later_rules" not in arrays}
    rows, centre, scores = (arrays[name] for name in ("probe_rows", "centre", "probe_scores"))
    with devices.precision(centre.dtype):
        try:
            fresh = compile_model(prior, rows, **options).hypotheses
        except (TypeError, ValueError, IndexError) as error:
            raise mismatch(f"it does not run on rows like the saved ones ({error})") from error
    if (fresh.num_noise, fresh.score_shape) != (len(centre), scores.shape[2:]):
        raise mismatch(
            f"it has {fresh.num_noise} random variables and scores of shape {fresh.score_shape} "
            f"per row, where the saved one has {len(centre)} and {scores.shape[2:]}"
        )
    params = _with_saved_params(fresh, unprefixed("param_", arrays))
    hypotheses = dataclasses.replace(fresh, params=params, centre=centre, scale=arrays["scale"])
    classifiers = ModelClassifiers(hypotheses, has_indices=has_indices(layout)).watched(rows)
    found = classifiers.sites(particles)
    if found.keys() != sites.keys():
        raise mismatch(f"its sites are {sorted(found)}, and the saved ones {sorted(sites)}")
    for name, values in sites.items():
        if found[name].shape != values.shape or _share_moved(found[name], values) > _MOST_FLIPPED:
            raise mismatch(f"the site {name!r} has another distribution")
    if _share_moved(classifiers.scores(arrays["probe_particles"], rows), scores) > _MOST_FLIPPED:
        raise mismatch("it gives the saved draws other scores")
    # No probe can reach every entry of a table. But where the code is the same, they can be read.
    program = hypotheses.score_row
    if "outline" in arrays and arrays["outline"].tobytes() == program.outline:
        saved = arrays["constants"]
        if not np.isclose(program.summary, saved, 0, _SLACK * saved[:, :1], True).all():
            raise mismatch("it has the same code, but another number or array in it")
    return classifiers
