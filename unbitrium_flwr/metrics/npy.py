"""Read and write the `.npy` bytes in which Flower carries arrays, without copying them."""

import ctypes
import math
import mmap
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy_format

_MAX_HEADER = 10_000  # NumPy's own limit
_HUGE_PAGE = 2**21


class NotNumbers(ValueError):
    """A sound array of something else, such as text."""


class Header(NamedTuple):
    """What the start of an `.npy` file says about the rest."""

    dtype: np.dtype
    shape: tuple[int, ...]
    fortran: bool
    offset: int
    nbytes: int


def read_header(data: bytes) -> Header:
    """Parse the header, and check it against the bytes that are really there.

    Raises ValueError unless `data` is one whole array of numbers. Nothing is allocated
    on the header's word, and nothing is unpickled.
    """
    start = 10 if data[6:7] == b"\x01" else 12
    end = start + int.from_bytes(data[8:start], "little")
    header = _parse(bytes(data[: min(end, _MAX_HEADER)]))
    if len(data) != header.offset + header.nbytes:
        raise ValueError("its header does not match its length")
    return header


@lru_cache(maxsize=1024)
def _parse(head: bytes) -> Header:
    stream = BytesIO(head)
    readers = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}
    readers[3, 0] = readers[2, 0]  # the same but for the text encoding of field names
    try:
        shape, fortran, dtype = readers[npy_format.read_magic(stream)](stream)
    except Exception:  # a damaged header escapes NumPy as many kinds of error
        raise ValueError("its bytes are not a NumPy array") from None
    if dtype.kind not in "biufc":
        raise (ValueError if dtype.hasobject else NotNumbers)("it does not hold numbers")
    try:
        np.broadcast_to(np.empty((), dtype), shape)
    except ValueError, TypeError, OverflowError:
        raise ValueError("its header claims an impossible shape") from None
    return Header(dtype, shape, fortran, stream.tell(), math.prod(shape) * dtype.itemsize)


def view(data: bytes) -> np.ndarray:
    """Return a read-only array over `.npy` bytes."""
    dtype, shape, fortran, offset, _ = read_header(data)
    return np.ndarray(shape, dtype, data, offset, None, "F" if fortran else "C")


@lru_cache(maxsize=1024)
def header_for(dtype: np.dtype, shape: tuple[int, ...], fortran: bool = False) -> bytes:
    """Return the header that `np.save` writes for such an array."""
    stream = BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
    npy_format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def encode(array: np.ndarray) -> bytes:
    """Return an array as C-ordered `.npy` bytes."""
    return b"".join((header_for(array.dtype, array.shape), array.ravel().data))


def real_dtype(dtype: np.dtype) -> np.dtype:
    """Return the type of a complex type's parts, or any other type itself."""
    return np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype


class Draft:
    """An `.npy` file whose real numbers are filled in place, a span at a time."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], fortran: bool = False) -> None:
        header = header_for(dtype, shape, fortran)
        size = len(header) + math.prod(shape) * dtype.itemsize
        self._real, self._offset = real_dtype(dtype), len(header)
        self._file = BytesIO(bytes(size))
        self._file.write(header)
        if size > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            # NumPy gives this hint for its own arrays. Without it, faulting in fresh 4 kB pages
            # costs as much as reading several clients.
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._file.getbuffer()))
            skip = -address % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE
            )

    def __getitem__(self, span: slice) -> np.ndarray:
        return np.frombuffer(self._file.getbuffer(), self._real, -1, self._offset)[span]

    def finish(self) -> bytes:
        """Return the file. That copies nothing, once no span of it is in use."""
        return self._file.getvalue()
