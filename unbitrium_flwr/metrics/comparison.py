"""One pass over clients' models that finds broken ones, measures drift and averages them."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched, repeat

import numpy as np

from unbitrium_flwr.metrics import kernel, npy, workers

# Small arrays are cheap to do in float64. They include variances, which must stay positive.
_SMALL = 2048
_MOST_STACKED = 32
_VALUES_PER_REPLY = 100  # as much memory as the round's bookkeeping takes


@dataclass(slots=True)
class Layer:
    """One array that the clients returned, and what they started from."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    base: bytes | None  # None if the model that was sent has no such array
    fortran: bool = False  # whether every reply holds it in column-major order
    measured: bool = False
    size: int = field(init=False)  # in real numbers

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape) * (2 if self.dtype.kind == "c" else 1)


@dataclass
class Comparison:
    """What a pass found. `drifts` is per client, so it must not outlive the round.

    If any client is `broken`, the rest means nothing.
    """

    shares: Sequence[float]
    drifts: Sequence[float] = ()
    broken: dict[int, str] = field(default_factory=dict)  # the first array that is not finite
    global_norm: float = 0.0
    step_norm: float = 0.0
    layer_means: dict[str, float] = field(default_factory=dict)
    average: dict[str, bytes] = field(default_factory=dict)


@np.errstate(all="ignore")
def compare(
    layers: Sequence[Layer],
    models: Sequence[Sequence[bytes]],
    weights: Sequence[float],
    average: bool,
    give_up: bool,
) -> Comparison:
    """Compare models, each a list of `.npy` bytes, with the layers' own values.

    With `give_up`, the pass ends at the first block that holds a broken value.
    """
    weight, size = math.fsum(weights) or 1.0, sum([layer.size for layer in layers])
    shares = [own / weight for own in weights]
    # At most a model's worth of memory. Sizes that ignore the machine make every run round alike.
    room = max(size * 4 // 5 - _VALUES_PER_REPLY * len(models) // 2, size // 8)
    block = min(max(room, _SMALL), workers.BLOCK)
    readers = [_Reader(layer, models, i, shares, average) for i, layer in enumerate(layers)]
    jobs = [(reader, s) for reader in readers for s in workers.spans(reader.layer.size, block)]

    found, total = Comparison(shares), array("d", [0.0] * (len(models) + 2))
    in_layer: Sequence[float] = ()
    results = workers.map_jobs(lambda job: job[0].norms(job[1]), jobs, size)
    for (reader, span), lengths in zip(jobs, results, strict=True):
        layer = reader.layer
        if math.isnan(lengths[0]):
            broken = [client for client, drift in enumerate(lengths[2:]) if math.isnan(drift)]
            found.broken = dict.fromkeys(broken, layer.name) | found.broken
            if give_up:
                return found
        in_layer = (
            array("d", map(math.hypot, in_layer, lengths, strict=True)) if span.start else lengths
        )
        if layer.measured and span.stop == layer.size:
            total = array("d", map(math.hypot, total, in_layer, strict=True))
            found.layer_means[layer.name] = sum([drift / len(models) for drift in in_layer[2:]])
    found.global_norm, found.step_norm, found.drifts = total[0], total[1], total[2:]
    found.average = {r.layer.name: r.mean.finish() for r in readers if r.mean}
    return found


@cache
def _limit(dtype: np.dtype) -> float:
    """Return a norm below which no value leaves a type's range, or loses a whole number."""
    return float(np.finfo(dtype).max) / 2 if dtype.kind == "f" else 2.0**50


class _Reader:
    """One layer of every reply, read in place."""

    def __init__(
        self,
        layer: Layer,
        models: Sequence[Sequence[bytes]],
        index: int,
        shares: list[float],
        average: bool,
    ) -> None:
        self.layer, self._index, self._clients = layer, index, len(models)
        if all(model[index] == layer.base for model in models):  # frozen: one speaks for all
            models, shares = models[:1], [1.0]
        self._models, self._shares = models, shares
        self._header = npy.header_for(layer.dtype, layer.shape, layer.fortran)
        self._dtype = npy.real_dtype(layer.dtype)
        self._work = "f4" if self._dtype.char in "ef" and layer.size > _SMALL else "f8"
        self._limit = _limit(self._dtype)
        self.mean = npy.Draft(layer.dtype, layer.shape, layer.fortran) if average else None

    def norms(self, span: slice) -> Sequence[float]:
        """Average a block; return the norms of its global values, mean update and each update.

        If clients are broken, the first norm and theirs are NaN.
        """
        lengths = self._norms(span)
        return array("d", lengths + lengths[-1:] * (self._clients - len(self._models)))

    def _read(self, data: bytes, span: slice) -> np.ndarray:
        if data.startswith(self._header):
            offset = len(self._header) + span.start * self._dtype.itemsize
            return np.frombuffer(data, self._dtype, span.stop - span.start, offset)
        return kernel.real_span(npy.view(data).T if self.layer.fortran else npy.view(data), span)

    def _rows(self, span: slice) -> Iterator[np.ndarray]:
        return (self._read(model[self._index], span) for model in self._models)

    def _stacks(self) -> Iterator[np.ndarray]:
        """Yield a small layer of several replies at a time, which spares NumPy calls."""
        size, count = self.layer.size, min(kernel.ONE_CALL // self.layer.size, _MOST_STACKED)
        for models in batched(self._models, count, strict=False):
            group = [model[self._index] for model in models]
            if all(map(bytes.startswith, group, repeat(self._header))):
                shape, steps = (len(group), size), (len(group[0]), self._dtype.itemsize)
                yield np.ndarray(shape, self._dtype, b"".join(group), len(self._header), steps)
            else:
                yield from (self._read(data, slice(0, size)) for data in group)

    def _norms(self, span: slice) -> list[float]:
        out, data = self.mean[span] if self.mean else None, self.layer.base
        if out is not None and out.dtype == self._work:
            update = out
        else:
            update = np.zeros(span.stop - span.start, self._work)
        exact = update.copy() if data is None else self._read(data, span)
        base = exact.astype(self._work, copy=False)
        size = kernel.quick_norm(base)
        clients = self._stacks() if self.layer.size <= _SMALL else self._rows(span)
        drifts = kernel.quick_drifts(base, clients, self._shares, update)
        step = kernel.quick_norm(update)
        if not (math.isfinite(step + sum(drifts)) and size + max(drifts) < self._limit):
            broken = [
                not size + drift < self._limit and kernel.is_broken(row.astype(self._dtype), base)
                for row, drift in zip(self._rows(span), drifts, strict=True)
            ]
            if any(broken):
                return [math.nan, 0.0, *(math.nan if is_so else 0.0 for is_so in broken)]
            return self._carefully(span, exact)
        if out is not None:
            mean = np.add(base, update, update)
            # Where the update all but erases the old values, their rounding would swamp the new.
            if step > 0.9 * size > 0 and np.abs(mean).max() < np.abs(base).max() / 16:
                return self._carefully(span, exact)
            if mean is not out:
                out[:] = mean if self._dtype.kind == "f" else np.rint(mean)
        return [size, step, *drifts]

    def _carefully(self, span: slice, base: np.ndarray) -> list[float]:
        """Do the block in float64 with scaled norms: slower, and right at any magnitude."""
        first, drifts = next(self._rows(span)), []
        mean, update, unanimous = np.zeros(len(base)), np.zeros(len(base)), np.ones(len(base), bool)
        for values, share in zip(self._rows(span), self._shares, strict=True):
            drift, moved = kernel.careful_drift(values, base)
            drifts.append(drift)
            unanimous &= values == first
            if share:
                mean += share * values.astype(np.float64)
                update += share * moved
        if self.mean:
            self.mean[span][:] = kernel.cast_values(mean, self._dtype)
            np.copyto(self.mean[span], first, casting="unsafe", where=unanimous)
        return [kernel.careful_norm(base), kernel.careful_norm(update), *drifts]
