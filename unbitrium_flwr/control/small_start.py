"""Recognise models whose norm must grow many times over, for which large drift is normal."""

import math
from collections.abc import Iterable

import numpy as np

_TINY = 0.25  # of the usual norm
_TINY_MATRICES = 0.25  # share; half of LoRA's are zero
_LINEAR_NEAR_USUAL = 2.5  # Glorot's initialisation is 2.4 times torch's.
_VECTOR_NORM = 1 / 3


def _usual_norm(matrix: np.ndarray) -> float:
    """Return about the norm that torch initialises a layer to, in any framework's layout."""
    units = min(matrix.shape) if matrix.ndim == 2 else max(matrix.shape[0], matrix.shape[-1])
    return math.sqrt(units / 3)


def small_start_scale(trained: Iterable[np.ndarray]) -> float:
    """Return the usual norm of such a model if it starts small, and otherwise 0.

    Small are a model with many zero or tiny matrices, and a freshly initialised linear one.

    Examples
    --------
    >>> small_start_scale([np.zeros((3, 100))])
    1.0
    >>> small_start_scale([np.ones((3, 100)), np.ones((3, 3))])
    0.0
    """
    arrays = list(trained)
    matrices = [array for array in arrays if array.ndim > 1]
    usual = [_usual_norm(matrix) for matrix in matrices] or [_VECTOR_NORM]
    with np.errstate(over="ignore"):
        norms = [float(np.linalg.norm(array)) for array in matrices or arrays]
    if len(matrices) <= 1:
        small = math.hypot(*norms) <= _LINEAR_NEAR_USUAL * usual[0]
    else:
        tiny = [norm < _TINY * normal for norm, normal in zip(norms, usual, strict=True)]
        small = sum(tiny) >= _TINY_MATRICES * len(matrices)
    return math.hypot(*usual) if small else 0.0
