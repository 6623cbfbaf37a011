"""Fitting a frame, the moves' preconditioner, to the pilot's positions and gradients."""

import numpy as np

from pacjax.engines.anneal.moves import Frame

# Up to this many dimensions a frame is a full covariance; above, only its stiffest directions.
_MAX_DENSE = 256
_RANK = 96


def rank(num_dims: int) -> int:
    return num_dims if num_dims <= _MAX_DENSE else _RANK


def num_samples_wanted(num_dims: int) -> int:
    return 3 * rank(num_dims)


def prior_frame(num_dims: int, dtype: np.dtype) -> Frame:
    size = rank(num_dims)
    return Frame(
        np.zeros(num_dims, dtype), np.eye(num_dims, size, dtype=dtype), np.ones(size, dtype)
    )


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
    # One particle deep in a wall would otherwise set the frame alone.
    lengths = np.linalg.norm(forces @ previous.basis * previous.scales, axis=1) + 1e-300
    forces *= np.minimum(1, (3 * np.quantile(lengths, 0.9) + 3) / lengths)[:, None]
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
    trust = num_samples / (num_samples + size + 8)

    def shrunk(samples: np.ndarray) -> np.ndarray:
        return trust * samples.T @ samples / num_samples + (1 - trust) * np.eye(size)

    spread, stiffness = shrunk(offsets @ basis / scales), shrunk(gradients @ basis * scales)
    root = _power(spread, 0.5)
    factor = root @ _power(root @ stiffness @ root, -0.25)
    turn, new_scales, _ = np.linalg.svd(scales[:, None] * factor)
    # Orthonormal to rounding, however many frames came before: the moves' validity needs it.
    new_basis = np.linalg.qr(basis @ turn)[0]
    least = np.finfo(dtype).eps * 10 if size == num_dims else 3e-3
    return Frame(
        mean.astype(dtype), new_basis.astype(dtype), np.clip(new_scales, least, 2.0).astype(dtype)
    )
