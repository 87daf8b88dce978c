"""One pass over the replies' bytes that screens them, measures drift and averages them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import NamedTuple

import numpy as np

from unbitrium_flwr.metrics.norms import STRIP
from unbitrium_flwr.metrics.workers import map_with_scratch, worker_count
from unbitrium_flwr.strategies.block import Broken, LayerReader, scratch_size, work_dtype
from unbitrium_flwr.strategies.layout import Layer
from unbitrium_flwr.strategies.output import blank_file
from unbitrium_flwr.strategies.reply import Reply, quoted, usable

_MAX_BLOCK = 128 * STRIP
_BLOCKS_PER_JOB = 4


@dataclass
class Sweep:
    """What a pass found. `drifts` is per client, so it must not outlive the round."""

    drifts: np.ndarray
    shares: np.ndarray
    global_norm: float = 0.0
    step_norm: float = 0.0
    layer_means: dict[str, float] = field(default_factory=dict)
    average: dict[str, bytes] = field(default_factory=dict)


class _Job(NamedTuple):
    layer: Layer
    reader: LayerReader
    starts: range
    file: BytesIO | None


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
            if found.drifts.max() <= max_drift:
                return found
            for client in np.flatnonzero(~(found.drifts <= max_drift)):
                remaining[client].reject("its values are too large to aggregate", diverged=True)
        give_up = False
        del found
    return None


def _one_pass(
    layers: Sequence[Layer], replies: Sequence[Reply], average: bool, give_up: bool
) -> Sweep:
    weights = np.array([reply.weight for reply in replies], dtype=np.float64)
    found = Sweep(np.zeros(len(replies)), weights / (weights.sum() or 1.0))
    size = sum(layer.size for layer in layers)
    itemsize = work_dtype(max(layers, key=lambda layer: layer.size)).itemsize
    block = _block_size(sum(layer.nbytes for layer in layers) // itemsize, len(replies))
    scratch = scratch_size(block, itemsize)
    files = {layer.name: blank_file(layer) for layer in layers} if average else {}

    def jobs() -> Iterator[_Job]:
        for index, layer in enumerate(layers):
            reader = LayerReader(layer, [reply.tensors[index] for reply in replies], found.shares)
            starts = range(0, layer.size, block)
            for first in range(0, len(starts), _BLOCKS_PER_JOB):
                part = starts[first : first + _BLOCKS_PER_JOB]
                yield _Job(layer, reader, part, files.get(layer.name))

    total, workers = np.zeros(0), worker_count(itemsize * size, scratch)
    for job, lengths in map_with_scratch(_run, jobs(), scratch, workers):
        if isinstance(lengths, Broken):
            for client in lengths.clients:
                replies[client].reject(
                    f"{quoted(job.layer.name)} holds NaN or infinite values", diverged=True
                )
            if give_up:
                return found
            lengths = np.zeros(len(replies) + 2)
        total = np.hypot(total, lengths) if job.starts[0] else lengths
        if job.layer.measured and job.starts[-1] + block >= job.layer.size:
            found.global_norm = math.hypot(found.global_norm, total[0])
            found.step_norm = math.hypot(found.step_norm, total[1])
            np.hypot(found.drifts, total[2:], out=found.drifts)
            found.layer_means[job.layer.name] = float(np.add.reduce(total[2:] / len(replies)))
    # With no view of it left, a file gives up its buffer without a copy.
    found.average = {name: file.getvalue() for name, file in files.items()}
    return found


def _block_size(model_size: int, clients: int) -> int:
    """Choose blocks whose tile, with each client's bookkeeping, takes about one model of memory.

    They do not depend on the machine, and are summed in order, so every run rounds alike.
    """
    strips = max(model_size - 20 * clients, model_size // 2) // (7 * STRIP)
    strips -= strips % 8 if strips > 16 else 0  # longer dot products
    return min(_MAX_BLOCK, max(2, strips) * STRIP)


def _run(job: _Job, scratch: np.ndarray) -> tuple[_Job, np.ndarray | Broken]:
    layer, reader, starts, file = job
    out = np.frombuffer(file.getbuffer(), reader.dtype, offset=len(layer.header)) if file else None
    total, broken = None, set()
    for start in starts:
        stop = min(start + starts.step, layer.size)
        lengths = reader.norms(start, stop, scratch, None if out is None else out[start:stop])
        if isinstance(lengths, Broken):
            broken.update(lengths.clients)
        else:
            total = lengths if total is None else np.hypot(total, lengths)
    return job, Broken(sorted(broken)) if broken or total is None else total
