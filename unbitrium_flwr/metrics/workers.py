"""Spread the blocks of a large model over a few threads; NumPy releases the GIL for each."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import Any

import numpy as np

BLOCK = 2**18
"""Values in a block: few enough to stay in cache, and enough to make up for taking the GIL."""

_MAX_WORKERS = 4  # more would queue for the GIL and the memory bus
_VALUES_PER_WORKER = 2**21
_JOBS_PER_LOT = 4


def spans(size: int, block: int = BLOCK) -> list[slice]:
    """Cut `size` values into blocks."""
    return [slice(start, min(start + block, size)) for start in range(0, size, block)]


def worker_count(values: int) -> int:
    """Return how many threads pay off for a model of this size."""
    if values < 2 * _VALUES_PER_WORKER:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(values // _VALUES_PER_WORKER, cores or 1, _MAX_WORKERS)


def map_jobs[J, R](run: Callable[[J], R], jobs: Sequence[J], values: int) -> Iterator[R]:
    """Yield the results in order, of jobs that cover a model of that many values."""
    if (workers := worker_count(values)) == 1:
        yield from map(run, jobs)
        return
    with ThreadPoolExecutor(workers, initializer=lambda: np.seterr(all="ignore")) as pool:
        lots = batched(jobs, _JOBS_PER_LOT, strict=False)
        for results in pool.map(lambda lot: list(map(run, lot)), lots):
            yield from results


@np.errstate(all="ignore")
def map_blocks[R](run: Callable[..., R], groups: Iterable[Sequence[Any]]) -> list[R]:
    """Call `run` on like blocks of each group's flat arrays, or of None in an array's place."""
    jobs: list[list[Any]] = [
        [None if array is None else array[span] for array in group]
        for group in groups
        for span in spans(len(group[0]))
    ]
    return list(map_jobs(lambda blocks: run(*blocks), jobs, sum([len(job[0]) for job in jobs])))
