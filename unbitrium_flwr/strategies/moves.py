"""Measure what a round did to the global model."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from unbitrium_flwr.control.harm import Move
from unbitrium_flwr.metrics import kernel, npy
from unbitrium_flwr.metrics.comparison import Layer
from unbitrium_flwr.metrics.workers import map_blocks
from unbitrium_flwr.strategies.screening import Model, SentModel

_SAMPLE = 1024  # weights of each matrix
_ROUNDING = 2e-6  # that local steps in float32 leave on a weight which only decays


def layers_between(start: SentModel, result: Model, measured: Collection[str]) -> list[Layer]:
    """Describe a result's numeric arrays, paired with the model's where they are alike."""
    layers = []
    for name, data in result.items():
        try:
            array, old = npy.read_header(data), start.arrays.get(name)
        except ValueError:
            continue
        alike = old is not None and (old.shape, old.dtype.kind) == (array.shape, array.dtype.kind)
        base, dtype = start.tensors[name] if alike else None, array.dtype.newbyteorder("=")
        layers.append(Layer(name, dtype, array.shape, base, measured=alike and name in measured))
    return layers


def measure_move(layers: Sequence[Layer], result: Model) -> Move:
    """Return the move from the layers' own values to the result."""
    length, norm = _norms([layer for layer in layers if layer.measured], result)
    others = [layer for layer in layers if not layer.measured and layer.dtype.kind in "fc"]
    if math.isnan(length) or (others and math.isnan(_norms(others, result)[0])):
        length = math.inf
    return Move(norm=norm, length=length, new_norm=norm)


def look_closer(move: Move, layers: Sequence[Layer], result: Model, mean: Model) -> Move:
    """Add what only a suspected move needs: the new norm, and how much of each matrix learns."""
    layers = [layer for layer in layers if layer.measured]
    with np.errstate(all="ignore"):
        new_norm = math.hypot(*[_norm(_values(result[layer.name])) for layer in layers])
        return replace(move, new_norm=new_norm, moving=_moving(layers, mean))


def _values(data: bytes) -> np.ndarray:
    return kernel.real_values(npy.view(data))


def _norms(layers: Sequence[Layer], result: Model) -> tuple[float, float]:
    """Return the norms of the move and of the old values; NaN first if the result is broken."""
    pairs = ((_values(result[layer.name]), layer.base) for layer in layers)
    groups = [(new, _values(old) if old else np.zeros_like(new)) for new, old in pairs]
    found = map_blocks(kernel.pair_norms, groups)
    sizes = (size for _, size in found if not math.isnan(size))
    return math.hypot(*(length for length, _ in found)), math.hypot(*sizes)


def _norm(values: np.ndarray) -> float:
    length = kernel.quick_norm(values.astype(np.promote_types(values.dtype, "f4"), copy=False))
    return length if math.isfinite(length) else kernel.careful_norm(values)


def _moving(layers: Sequence[Layer], after: Mapping[str, bytes]) -> tuple[float, ...]:
    matrices = [layer for layer in layers if len(layer.shape) > 1 and layer.size]
    # The last bias learns even in a dead network; if none does, the rate may just be zero.
    biases_move = any(len(la.shape) == 1 and la.base != after[la.name] for la in layers)
    if len(matrices) < 2 or not biases_move:
        return ()
    counts = []
    for layer in matrices:
        every = slice(None, None, layer.size // _SAMPLE | 1)
        old, new = (npy.view(d or b"").ravel()[every] for d in (layer.base, after[layer.name]))
        change = np.abs(new / old)
        decay = np.sort(change)[len(change) // 2]
        still = (new == old) | (np.abs(change - decay) <= _ROUNDING)
        counts.append(layer.size * (1 - np.count_nonzero(still) / len(still)))
    return tuple(map(float, counts))
