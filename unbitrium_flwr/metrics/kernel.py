"""The drift kernel: compare one cache-sized block of clients' values with the global model's.

Its sums do not depend on the number of threads. Callers turn NumPy's warnings off.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

ONE_CALL = 2**13
"""The most values in a BLAS call: too few to be spread over threads, which changes rounding."""

_TINY = 1e-14  # a smaller norm may have lost terms to underflow in float32


def dot(left: np.ndarray, right: np.ndarray) -> float:
    """Return the dot product of two flat arrays of any length."""
    if len(left) <= ONE_CALL:
        return float(left.dot(right))
    whole = len(left) - len(left) % ONE_CALL
    pieces = np.vecdot(left[:whole].reshape(-1, ONE_CALL), right[:whole].reshape(-1, ONE_CALL))
    return sum(pieces.tolist(), float(left[whole:].dot(right[whole:])))


def quick_norm(values: np.ndarray) -> float:
    """Return the norm, or a value that is not finite if the squares leave their type's range."""
    length = math.sqrt(values.dot(values) if len(values) <= ONE_CALL else dot(values, values))
    return math.nan if length < _TINY and values.any() else length


def quick_drifts(
    base: np.ndarray, clients: Iterable[np.ndarray], shares: Sequence[float], update: np.ndarray
) -> list[float]:
    """Return the `quick_norm` of each client's update, and add their weighted sum to `update`.

    Several clients may come as the rows of a matrix of at most ONE_CALL values.
    """
    drifts: list[float] = []
    moved = np.empty_like(base)
    for values in clients:
        if values.ndim == 2:
            rows = values.astype(base.dtype)
            rows -= base
            update += np.dot(shares[len(drifts) : len(drifts) + len(rows)], rows)
            lengths = list(map(math.sqrt, np.vecdot(rows, rows).tolist()))
            drifts += lengths if min(lengths) >= _TINY else map(quick_norm, rows)
        else:
            np.subtract(values, base, moved)
            drifts.append(quick_norm(moved))
            moved *= shares[len(drifts) - 1]
            update += moved
    return drifts


def careful_norm(values: np.ndarray) -> float:
    """Return the norm at any magnitude, leaving out a mask of -inf."""
    values = values[np.isfinite(values)].astype(np.float64)
    largest = float(np.abs(values).max(initial=0.0))
    return largest and largest * math.sqrt(np.square(values / largest).sum())


def careful_drift(client: np.ndarray, base: np.ndarray) -> tuple[float, np.ndarray]:
    """Return an update's norm and the update, at any magnitude and with 0 under a mask of -inf."""
    moved = np.subtract(client, base, out=np.zeros(len(base)), where=np.isfinite(base), dtype="f8")
    return math.inf if np.isinf(moved).any() else careful_norm(moved), moved


def pair_norms(client: np.ndarray, base: np.ndarray, sized: bool = True) -> tuple[float, float]:
    """Return the norms of one client's update and, if `sized`, of `base`; NaN for a broken one."""
    if base.dtype.char not in "fd":
        base = base.astype("f4" if base.dtype.char == "e" else "f8")
    drift, size = quick_norm(client - base), quick_norm(base) if sized else 0.0
    if drift + size < math.inf:
        return drift, size
    drift = math.nan if is_broken(client, base) else careful_drift(client, base)[0]
    return drift, math.nan if np.isnan(base).any() else careful_norm(base) if sized else 0.0


def is_broken(client: np.ndarray, base: np.ndarray) -> bool:
    """Say whether there is a NaN or an infinity that the global model does not have."""
    return not (np.isfinite(client) | (client == base) | (np.isnan(client) & np.isnan(base))).all()


def finite_update(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Subtract in at least float32, with 0 under a mask of -inf."""
    update = np.subtract(new, old, dtype=np.promote_types(new.dtype, np.float32))
    if not math.isfinite(dot(update, update)):  # quicker than a look at each value
        update[~np.isfinite(update)] = 0
    return update


def real_span(array: np.ndarray, span: slice) -> np.ndarray:
    """Return a span of the values in C order, a complex number counting as two.

    At most the rows that the span touches are copied, and none of a C-ordered array.
    """
    if not array.flags.c_contiguous:
        row = real_size(array) // len(array)
        first = span.start // row
        array = np.ascontiguousarray(array[first : -(-span.stop // row)])
        span = slice(span.start - first * row, span.stop - first * row)
    return real_values(array)[span]


def real_values(array: np.ndarray) -> np.ndarray:
    """Return all values in C order, a complex number counting as two."""
    flat = array.ravel()
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def real_size(array: np.ndarray) -> int:
    """Count the real numbers in an array."""
    return array.size * (2 if array.dtype.kind == "c" else 1)


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to a model's type; whole numbers are rounded, and do not wrap around."""
    if dtype.kind == "b":
        return np.asarray(values > 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        top = math.nextafter(limits.max + 1, 0)
        values = np.clip(np.rint(values.astype(np.float64)), limits.min, top)
    return np.asarray(values).astype(dtype)
