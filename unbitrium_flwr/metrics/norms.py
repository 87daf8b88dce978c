"""Euclidean norms that are fast, do not overflow, and do not depend on the thread count."""

import math

import numpy as np

STRIP = 1024
"""Long rows are padded to a multiple of this, and given to BLAS in pieces."""

ONE_CALL = 8 * STRIP
"""The most values in a BLAS call: too few to be spread over threads, which changes rounding."""

TINY = 1e-28
"""A sum of squares below this may have lost terms to underflow in float32."""


def row_squares(rows: np.ndarray) -> np.ndarray:
    """Sum the squares of each row, whose length is at most ONE_CALL or a multiple of STRIP."""
    width = rows.shape[1]
    if width <= ONE_CALL:
        return (rows[:, None] @ rows[:, :, None]).ravel()
    pieces = rows.reshape(len(rows), -1, 1, math.gcd(width, ONE_CALL))
    return np.add.reduce((pieces @ pieces.swapaxes(2, 3))[:, :, 0, 0].astype(np.float64), axis=1)


def scaled_norm(values: np.ndarray) -> float:
    """Return the norm of float64 values of any magnitude."""
    largest = float(np.abs(values).max(initial=0.0))
    if not 0 < largest < math.inf:
        return largest
    return largest * math.sqrt(np.square(values / largest).sum())


def difference(client: np.ndarray, base: np.ndarray) -> np.ndarray:
    """Subtract in float64, with 0 wherever the global model is not finite (a mask of -inf)."""
    return np.subtract(client, base, out=np.zeros(base.shape), where=np.isfinite(base), dtype="f8")


def is_broken(client: np.ndarray, base: np.ndarray) -> bool:
    """Say whether there is a NaN, or an infinity that the global model does not have."""
    return not (np.isfinite(client) | (client == base)).all()


def real_span(array: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return values `start:stop` in C order, a complex number counting as two.

    At most the rows that the span touches are copied, and none of a C-ordered array.
    """
    if not array.flags.c_contiguous:
        row = real_size(array) // len(array)
        first = start // row
        array = np.ascontiguousarray(array[first : -(-stop // row)])
        start, stop = start - first * row, stop - first * row
    flat = array.reshape(-1)
    return (flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat)[start:stop]


def real_size(array: np.ndarray) -> int:
    """Count the real numbers in an array."""
    return array.size * (2 if array.dtype.kind == "c" else 1)
