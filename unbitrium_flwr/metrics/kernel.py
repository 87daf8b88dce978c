"""The drift kernel: measure and average one cache-sized block of every client's array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from unbitrium_flwr.metrics import norms, npy
from unbitrium_flwr.metrics.norms import STRIP

# Small arrays are cheap to do in float64. They include variances, which must stay positive.
_SMALL = 2 * STRIP
_MAX_ROWS = 32
_SPARE_ROWS = 3  # of a tile: the global values, the average update, a partial sum


@dataclass(slots=True)
class Layer:
    """One array that the clients returned, and what they started from."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    base: bytes | None  # None if the model that was sent has no such array
    fortran: bool = False  # whether every reply holds it in column-major order
    measured: bool = False
    header: bytes = field(init=False)  # of the array in its usual encoding
    nbytes: int = field(init=False)
    size: int = field(init=False)  # in real numbers

    def __post_init__(self) -> None:
        count = math.prod(self.shape)
        self.header = npy.header_for(self.dtype, self.shape, self.fortran)
        self.nbytes = count * self.dtype.itemsize
        self.size = count * (2 if self.dtype.kind == "c" else 1)


class Broken(NamedTuple):
    """The clients whose values in a block are not finite."""

    clients: list[int]


class LayerReader:
    """One layer of every reply, read in place.

    `norms` gives a block's norms in one vector: the global values', the average update's,
    then each client's update's.
    """

    def __init__(self, layer: Layer, tensors: Sequence[bytes], shares: np.ndarray) -> None:
        self._clients = len(tensors)
        if all(data == layer.base for data in tensors):  # frozen: one reply speaks for all
            tensors, shares = tensors[:1], np.ones(1)
        self._layer, self._tensors, self._shares = layer, tensors, shares
        self._size, header = layer.size, layer.header
        self._offset = len(header)
        self._regular = all(map(bytes.startswith, tensors, repeat(header)))
        self._base_array = None if layer.base is None else self._view(layer.base)
        self.dtype = np.empty(0, layer.dtype).real.dtype
        self._work = work_dtype(layer)
        self._work_shares = shares.astype(self._work, copy=False)
        self._whole = self.dtype.kind != "f"
        self._limit = 2.0**50 if self._whole else float(np.finfo(self.dtype).max) / 2

    def norms(
        self, start: int, stop: int, scratch: np.ndarray, out: np.ndarray | None
    ) -> np.ndarray | Broken:
        """Measure values `start:stop`, and write their average to `out` if there is one."""
        found = self._norms(start, stop, scratch, out)
        if len(self._tensors) == self._clients:
            return found
        if isinstance(found, Broken):
            return Broken(list(range(self._clients)))
        return np.concatenate((found[:2], np.zeros(self._clients)))

    def _norms(
        self, start: int, stop: int, scratch: np.ndarray, out: np.ndarray | None
    ) -> np.ndarray | Broken:
        base, update, squares = self._quick(start, stop, scratch)
        lengths = np.sqrt(squares)
        if not lengths[0] + lengths.max() < self._limit:
            suspects = np.flatnonzero(~(lengths[0] + lengths[2:] < self._limit))
            broken = [k for k in suspects.tolist() if self._is_broken(k, start, stop, base)]
            return Broken(broken) if broken else self._careful(start, stop, out)
        if squares.min() < norms.TINY and self._underflowed(squares, start, stop, base, update):
            return self._careful(start, stop, out)
        if out is not None:
            if self._whole:
                out[:] = np.rint(base + update)
                return lengths
            np.add(base, update, out=out)
            # Where the update all but erases the old values, their rounding would swamp the new.
            if lengths[1] > 0.9 * lengths[0] > 0 and np.abs(out).max() < np.abs(base).max() / 16:
                return self._careful(start, stop, out)
        return lengths

    def _view(self, data: bytes) -> np.ndarray:
        return npy.view(data).T if self._layer.fortran else npy.view(data)

    def _read(self, data: bytes, start: int, stop: int) -> np.ndarray:
        if self._regular:
            offset = self._offset + start * self.dtype.itemsize
            return np.frombuffer(data, self.dtype, stop - start, offset)
        return norms.real_span(self._view(data), start, stop)

    def _base(self, start: int, stop: int) -> np.ndarray:
        if self._base_array is None:
            return np.zeros(stop - start, self.dtype)
        return norms.real_span(self._base_array, start, stop)

    def _quick(
        self, start: int, stop: int, scratch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Go through the clients a few at a time, in a tile that stays in cache."""
        count, clients = stop - start, len(self._tensors)
        strip = min(count, STRIP)
        width = -(-count // strip) * strip
        memory = scratch.view(self._work)
        rows = min(clients, _MAX_ROWS, norms.ONE_CALL // strip, len(memory) // width - _SPARE_ROWS)
        tile = memory[: (rows + _SPARE_ROWS) * width].reshape(-1, width)
        if count < width:
            tile[:, count:] = 0
        base, updates = tile[0, :count], tile[_SPARE_ROWS:, :count]
        base[:] = self._base(start, stop)
        strips = tile.reshape(len(tile), -1, strip)
        squares = np.empty(clients + 2)
        for first in range(0, clients, rows):
            group = self._tensors[first : first + rows]
            last, filled = first + len(group), slice(_SPARE_ROWS, _SPARE_ROWS + len(group))
            if self._regular and self._size <= _SMALL:
                steps = (len(group[0]), self.dtype.itemsize)
                shape = (len(group), count)
                stacked = np.ndarray(shape, self.dtype, b"".join(group), self._offset, steps)
                updates[: len(group)] = stacked
                updates[: len(group)] -= base
            else:
                for row, data in enumerate(group):
                    np.subtract(self._read(data, start, stop), base, updates[row])
            squares[2 + first : 2 + last] = norms.row_squares(tile[filled])
            shares = self._work_shares[first:last]
            np.matmul(shares, strips[filled].swapaxes(0, 1), out=strips[2 if first else 1])
            if first:
                tile[1] += tile[2]
        squares[:2] = norms.row_squares(tile[:2])
        return base, tile[1, :count], squares

    def _is_broken(self, client: int, start: int, stop: int, base: np.ndarray) -> bool:
        values = self._read(self._tensors[client], start, stop)
        return norms.is_broken(values.astype(self.dtype, copy=False), base)

    def _underflowed(
        self, squares: np.ndarray, start: int, stop: int, base: np.ndarray, update: np.ndarray
    ) -> bool:
        """Tell sums that are zero, as in frozen layers, from those too small to square."""
        tiny = squares < norms.TINY
        if (tiny[0] and base.any()) or (tiny[1] and update.any()):
            return True
        unchanged = self._layer.base if stop - start == self._size else None
        return any(
            self._tensors[k] != unchanged
            and (self._read(self._tensors[k], start, stop) != base).any()
            for k in np.flatnonzero(tiny[2:]).tolist()
        )

    def _careful(self, start: int, stop: int, out: np.ndarray | None) -> np.ndarray:
        """Do the block in float64 with scaled norms: slower, and right at any magnitude."""
        base = self._base(start, stop).astype(np.float64)
        first = self._read(self._tensors[0], start, stop)
        average, update = np.zeros(len(base)), np.zeros(len(base))
        unanimous = np.ones(len(base), bool)
        lengths = np.empty(len(self._tensors) + 2)
        for client, (data, share) in enumerate(zip(self._tensors, self._shares, strict=True)):
            values = self._read(data, start, stop)
            moved = norms.difference(values, base)
            lengths[2 + client] = norms.scaled_norm(moved)
            unanimous &= values == first
            if share:
                average += share * values.astype(np.float64)
                update += share * moved
        lengths[0] = norms.scaled_norm(base[np.isfinite(base)])
        lengths[1] = norms.scaled_norm(update)
        if out is not None:
            out[:] = cast_values(average, self.dtype)
            np.copyto(out, first, casting="unsafe", where=unanimous)
        return lengths


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to a model's type; whole numbers are rounded, and do not wrap around."""
    if dtype.kind == "b":
        return np.asarray(values > 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        top = math.nextafter(limits.max + 1, 0)
        values = np.clip(np.rint(values.astype(np.float64)), limits.min, top)
    return np.asarray(values).astype(dtype)


def work_dtype(layer: Layer) -> np.dtype:
    """Return the type in which a layer is worked on."""
    return np.dtype("f4" if layer.dtype.char in "efF" and layer.size > _SMALL else "f8")


def scratch_size(block: int, itemsize: int) -> int:
    """Return the bytes of a tile that holds blocks of five clients."""
    return (5 + _SPARE_ROWS) * itemsize * max(block, _SMALL)
