"""One pass over clients' models that finds broken ones, measures drift and averages them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import NamedTuple

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.kernel import Broken, Layer, LayerReader, scratch_size, work_dtype
from unbitrium_flwr.metrics.norms import STRIP
from unbitrium_flwr.metrics.workers import map_with_scratch, worker_count

_MAX_BLOCK = 128 * STRIP
_BLOCKS_PER_JOB = 4


@dataclass
class Comparison:
    """What a pass found. `drifts` is per client, so it must not outlive the round.

    If any client is `broken`, the rest means nothing.
    """

    drifts: np.ndarray
    shares: np.ndarray
    broken: dict[int, str] = field(default_factory=dict)  # the first array that is not finite
    global_norm: float = 0.0
    step_norm: float = 0.0
    layer_means: dict[str, float] = field(default_factory=dict)
    average: dict[str, bytes] = field(default_factory=dict)


class _Job(NamedTuple):
    layer: Layer
    reader: LayerReader
    starts: range
    file: BytesIO | None


def compare(
    layers: Sequence[Layer],
    models: Sequence[Sequence[bytes]],
    weights: Sequence[float] = (1.0,),
    *,
    average: bool = False,
    give_up: bool = True,
) -> Comparison:
    """Compare models, each a list of `.npy` bytes, with the layers' own values.

    With `give_up`, the pass ends at the first block that holds a broken value.
    """
    found = Comparison(np.zeros(len(models)), np.array(weights, np.float64))
    found.shares /= found.shares.sum() or 1.0
    if layers:
        with np.errstate(all="ignore"):
            _fill(found, layers, models, average, give_up)
    return found


def _fill(
    found: Comparison,
    layers: Sequence[Layer],
    models: Sequence[Sequence[bytes]],
    average: bool,
    give_up: bool,
) -> None:
    size = sum(layer.size for layer in layers)
    itemsize = work_dtype(max(layers, key=lambda layer: layer.size)).itemsize
    block = _block_size(sum(layer.nbytes for layer in layers) // itemsize, len(models))
    scratch = scratch_size(block, itemsize)
    files = {layer.name: npy.blank(layer.header, layer.nbytes) for layer in layers if average}

    def jobs() -> Iterator[_Job]:
        for index, layer in enumerate(layers):
            reader = LayerReader(layer, [model[index] for model in models], found.shares)
            starts = range(0, layer.size, block)
            for first in range(0, len(starts), _BLOCKS_PER_JOB):
                part = starts[first : first + _BLOCKS_PER_JOB]
                yield _Job(layer, reader, part, files.get(layer.name))

    total, workers = np.zeros(0), worker_count(itemsize * size, scratch)
    for job, lengths in map_with_scratch(_run, jobs(), scratch, workers):
        if isinstance(lengths, Broken):
            found.broken = dict.fromkeys(lengths.clients, job.layer.name) | found.broken
            if give_up:
                return
            lengths = np.zeros(len(models) + 2)
        total = np.hypot(total, lengths) if job.starts[0] else lengths
        if job.layer.measured and job.starts[-1] + block >= job.layer.size:
            found.global_norm = math.hypot(found.global_norm, total[0])
            found.step_norm = math.hypot(found.step_norm, total[1])
            np.hypot(found.drifts, total[2:], out=found.drifts)
            found.layer_means[job.layer.name] = float(np.add.reduce(total[2:] / len(models)))
    # With no view of it left, a file gives up its buffer without a copy.
    found.average = {name: file.getvalue() for name, file in files.items()}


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
