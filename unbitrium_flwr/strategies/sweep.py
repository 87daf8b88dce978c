"""One pass over the replies' bytes that screens them, measures drift and averages them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np

from unbitrium_flwr.metrics.norms import STRIP, aligned_bytes
from unbitrium_flwr.strategies.block import Broken, LayerReader, scratch_size
from unbitrium_flwr.strategies.layout import Layer
from unbitrium_flwr.strategies.reply import Reply, quoted, usable

_BLOCK = 16 * STRIP
_ROWS = 5


@dataclass
class Sweep:
    """What a pass found. `drifts` is per client, so it must not outlive the round."""

    drifts: np.ndarray
    shares: np.ndarray
    global_norm: float = 0.0
    step_norm: float = 0.0
    layer_means: dict[str, float] = field(default_factory=dict)
    average: dict[str, bytes] = field(default_factory=dict)


def sweep(
    layers: Sequence[Layer], replies: Sequence[Reply], *, average: bool, max_drift: float
) -> Sweep | None:
    """Reject the replies with values that cannot be used, and sweep over the others.

    The result has the same bits as if the rejected replies had never come. Returns None if
    no reply is left.
    """
    # A diverged client shows in the first block, so the first pass gives up at once. Later
    # ones go on to the end, so that many broken clients do not cost a pass each.
    give_up = True
    while remaining := usable(replies):
        with np.errstate(all="ignore"):
            found = _one_pass(layers, remaining, average, give_up)
        if len(usable(remaining)) == len(remaining):
            too_far = np.flatnonzero(~(found.drifts <= max_drift))
            if not too_far.size:
                return found
            for client in too_far:
                remaining[client].reject("its values are too large to aggregate")
        give_up = False
        del found
    return None


def _one_pass(
    layers: Sequence[Layer], replies: Sequence[Reply], average: bool, give_up: bool
) -> Sweep:
    weights = np.array([reply.weight for reply in replies], dtype=np.float64)
    found = Sweep(np.zeros(len(replies)), weights / (weights.sum() or 1.0))
    # The tile depends on the model alone, so that every run rounds alike.
    block = min(_BLOCK, max(2, sum(layer.size for layer in layers) // (12 * STRIP)) * STRIP)
    scratch = aligned_bytes(scratch_size(block, _ROWS))
    for index, layer in enumerate(layers):
        reader = LayerReader(layer, [reply.tensors[index] for reply in replies], found.shares)
        file = _blank_file(layer, reader.dtype) if average else None
        out = np.frombuffer(file.getbuffer()[len(layer.header) :], reader.dtype) if file else None
        total, size = np.zeros(len(replies) + 2), layer.size
        for start in range(0, size, block):
            stop = min(start + block, size)
            lengths = reader.norms(start, stop, scratch, None if out is None else out[start:stop])
            if not isinstance(lengths, Broken):
                total = np.hypot(total, lengths) if start else lengths
                continue
            for client in lengths.clients:
                replies[client].reject(f"{quoted(layer.name)} holds NaN or infinite values")
            if give_up:
                return found
        del out  # with no view left, the file gives up its buffer without a copy
        if file:
            found.average[layer.name] = file.getvalue()
        if layer.measured:
            found.global_norm = math.hypot(found.global_norm, total[0])
            found.step_norm = math.hypot(found.step_norm, total[1])
            found.drifts = np.hypot(found.drifts, total[2:])
            found.layer_means[layer.name] = float((total[2:] / len(replies)).sum())
    return found


def _blank_file(layer: Layer, dtype: np.dtype) -> BytesIO:
    file = BytesIO(bytes(len(layer.header) + layer.size * dtype.itemsize))
    file.write(layer.header)
    return file
