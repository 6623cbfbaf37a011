"""Fitting a frame, the moves' preconditioner, to the pilot's positions and gradients."""

import numpy as np

from pacjax.engines.anneal.moves import Frame

# Up to this many dimensions a frame is a full covariance; above, only its stiffest directions.
_MAX_DENSE, _RANK = 256, 96
# Samples for a fit: this many for each direction, and at least the second. The previous frame
# counts for one sample a direction, and the third.
_SAMPLES_EACH, _FEWEST_SAMPLES, _INERTIA = 3, 16, 8
# Forces are cut to a multiple of this quantile, or one particle deep in a wall would set the frame.
_USUAL_FORCE, _MOST_FORCE = 0.9, 3
# A low-rank frame's least scale, which cancellation would spoil; and any frame's largest.
_LEAST_SCALE, _MOST_SCALE = 3e-3, 2.0


def rank(num_dims: int) -> int:
    return num_dims if num_dims <= _MAX_DENSE else _RANK


def num_samples_wanted(num_dims: int) -> int:
    return max(_SAMPLES_EACH * rank(num_dims), _FEWEST_SAMPLES)


def prior_frame(num_dims: int, dtype: np.dtype) -> Frame:
    basis = np.eye(num_dims, rank(num_dims), dtype=dtype)
    return Frame(np.zeros(num_dims, dtype), basis, np.ones(len(basis.T), dtype))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent) @ vectors.T


def fit_frame(previous: Frame, positions: np.ndarray, forces: np.ndarray) -> Frame:
    """The geometric mean of the positions' covariance and the inverse of the gradients'.

    For a Gaussian that is exact from few samples. Near walls it is a compromise between how far
    the particles spread and how hard they are pushed. Both are shrunk toward the previous frame.
    """
    dtype, (num_samples, num_dims) = positions.dtype, positions.shape
    size = rank(num_dims)
    positions, forces = positions.astype(np.float64), forces.astype(np.float64)
    lengths = np.linalg.norm(forces @ previous.basis * previous.scales, axis=1) + 1e-300
    most = _MOST_FORCE * np.quantile(lengths, _USUAL_FORCE) + _MOST_FORCE
    forces *= np.minimum(1, most / lengths)[:, None]
    mean = positions.mean(axis=0)
    offsets, gradients = positions - mean, positions + forces
    gradients -= gradients.mean(axis=0)

    if size == num_dims:
        basis, scales = previous.basis.astype(np.float64), previous.scales.astype(np.float64)
    else:
        pushes = forces - forces.mean(axis=0)
        strongest = np.linalg.eigh(pushes @ pushes.T)[1][:, -size:]
        basis = np.linalg.qr(pushes.T @ strongest[:, ::-1])[0]
        overlap = basis.T @ previous.basis
        inside = np.eye(size) + (overlap * (previous.scales**2.0 - 1)) @ overlap.T
        variances, turn = np.linalg.eigh(inside)
        basis, scales = basis @ turn, np.sqrt(np.maximum(variances, 1e-12))

    # In the previous frame's units, where both matrices are near the identity.
    trust = num_samples / (num_samples + size + _INERTIA)

    def shrunk(samples: np.ndarray) -> np.ndarray:
        return trust * samples.T @ samples / num_samples + (1 - trust) * np.eye(size)

    spread, stiffness = shrunk(offsets @ basis / scales), shrunk(gradients @ basis * scales)
    root = _power(spread, 0.5)
    factor = root @ _power(root @ stiffness @ root, -0.25)
    turn, new_scales, _ = np.linalg.svd(scales[:, None] * factor)
    # Orthonormal to rounding, however many frames came before: the moves' validity needs it.
    new_basis = np.linalg.qr(basis @ turn)[0]
    least = np.finfo(dtype).eps * 10 if size == num_dims else _LEAST_SCALE
    return Frame(*(a.astype(dtype) for a in (mean, new_basis, new_scales.clip(least, _MOST_SCALE))))
