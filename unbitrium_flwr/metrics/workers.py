"""Spread the blocks of a large model over a few threads; NumPy releases the GIL for each."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_MAX_WORKERS = 4  # more would queue for the GIL and the memory bus
_MIN_BYTES = 2**23  # of model for each thread


def worker_count(model_bytes: int, scratch_bytes: int) -> int:
    """Return how many threads pay off, with less scratch memory between them than one model."""
    worthwhile = model_bytes // max(scratch_bytes, _MIN_BYTES)
    if worthwhile < 2:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(worthwhile, cores or 1, _MAX_WORKERS)


def map_with_scratch(
    run: Callable[[_Job, np.ndarray], _Result], jobs: Iterable[_Job], scratch: int, workers: int
) -> Iterator[_Result]:
    """Yield each job's result in order. Every thread has `scratch` bytes of its own."""
    if workers == 1:
        memory = _aligned_bytes(scratch)
        yield from (run(job, memory) for job in jobs)
        return
    own, errors = threading.local(), np.geterr()

    def prepare() -> None:
        own.memory = _aligned_bytes(scratch)
        np.seterr(**errors)

    with ThreadPoolExecutor(workers, initializer=prepare) as pool:
        yield from pool.map(lambda job: run(job, own.memory), jobs)


def _aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
