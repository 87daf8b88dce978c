"""Measure what a round did to the global model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from unbitrium_flwr.control.harm import Move
from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.comparison import Layer, compare
from unbitrium_flwr.metrics.kernel import careful_norm, quick_norm, real_span
from unbitrium_flwr.metrics.workers import map_blocks
from unbitrium_flwr.strategies.screening import Model, SentModel

_SAMPLE = 1024  # weights of each matrix
_ROUNDING = 2e-6  # that local steps in float32 leave on a weight which only decays


def layers_between(start: SentModel, result: Model, measured: Collection[str]) -> list[Layer]:
    """Describe a result's numeric arrays, paired with the model's where they are alike."""
    layers = []
    for name, array in SentModel(result).arrays.items():
        old = start.arrays.get(name)
        alike = old is not None and (old.shape, old.dtype.kind) == (array.shape, array.dtype.kind)
        base, dtype = start.tensors[name] if alike else None, array.dtype.newbyteorder("=")
        layers.append(Layer(name, dtype, array.shape, base, measured=alike and name in measured))
    return layers


def measure_move(layers: Sequence[Layer], result: Model) -> Move:
    """Return the move from the layers' own values to the result."""
    found = compare(layers, [[result[layer.name] for layer in layers]])
    length = math.inf if found.broken else float(found.drifts[0])
    return Move(norm=found.global_norm, length=length, new_norm=found.global_norm)


def look_closer(move: Move, layers: Sequence[Layer], result: Model, mean: Model) -> Move:
    """Add what only a suspected move needs: the new norm, and how much of each matrix learns."""
    layers = [layer for layer in layers if layer.measured]
    arrays = (npy.view(result[layer.name]).ravel("K") for layer in layers)
    norms = map_blocks(_norm, [(real_span(a, slice(None)),) for a in arrays])
    return replace(move, new_norm=math.hypot(*norms), moving=_moving(layers, mean))


def _norm(values: np.ndarray) -> float:
    length = quick_norm(values if values.dtype.char in "fd" else values.astype(np.float64))
    return length if math.isfinite(length) else careful_norm(values)


def _moving(layers: Sequence[Layer], after: Mapping[str, bytes]) -> tuple[float, ...]:
    matrices = [layer for layer in layers if len(layer.shape) > 1 and layer.size]
    # The last bias learns even in a dead network; if none does, the rate may just be zero.
    biases_move = any(len(la.shape) == 1 and la.base != after[la.name] for la in layers)
    if len(matrices) < 2 or not biases_move:
        return ()
    counts = []
    with np.errstate(all="ignore"):
        for layer in matrices:
            every = slice(None, None, layer.size // _SAMPLE | 1)
            old, new = (
                npy.view(data or b"").flat[every] for data in (layer.base, after[layer.name])
            )
            change = np.abs(new / old)
            decay = np.sort(change)[len(change) // 2]
            still = (new == old) | (np.abs(change - decay) <= _ROUNDING)
            counts.append(layer.size * (1 - np.count_nonzero(still) / len(still)))
    return tuple(map(float, counts))
