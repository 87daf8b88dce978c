"""Allocate the bytes of an averaged array, so that the average is written once, in place."""

import ctypes
import mmap
from io import BytesIO

from unbitrium_flwr.strategies.layout import Layer

_HUGE_PAGE = 2**21


def blank_file(layer: Layer) -> BytesIO:
    """Return an `.npy` file of the layer's shape and type, whose buffer can be filled."""
    size = len(layer.header) + layer.nbytes
    file = BytesIO(bytes(size))
    file.write(layer.header)
    if size > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        # NumPy gives this hint for its own arrays. Without it, faulting in fresh 4 kB pages
        # costs as much as reading several clients.
        address = ctypes.addressof(ctypes.c_char.from_buffer(file.getbuffer()))
        skip = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE
        )
    return file
