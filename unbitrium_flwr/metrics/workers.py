"""Spread the blocks of a large model over a few threads; NumPy releases the GIL for each."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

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


def map_jobs(
    run: Callable[[_Job], _Result], jobs: Sequence[_Job], values: int
) -> Iterator[_Result]:
    """Yield the results in order, of jobs that cover a model of that many values."""
    if (workers := worker_count(values)) == 1:
        yield from map(run, jobs)
        return
    errors = np.geterr()
    with ThreadPoolExecutor(workers, initializer=lambda: np.seterr(**errors)) as pool:
        lots = spans(len(jobs), _JOBS_PER_LOT)
        for results in pool.map(lambda lot: list(map(run, jobs[lot])), lots):
            yield from results


def map_blocks(run: Callable[..., _Result], groups: Iterable[Sequence[Any]]) -> list[_Result]:
    """Call `run` on like blocks of each group's flat arrays, or of None in an array's place."""
    jobs = [(group, span) for group in groups for span in spans(len(group[0]))]

    def run_on_blocks(job: tuple[Sequence[Any], slice]) -> _Result:
        return run(*[None if array is None else array[job[1]] for array in job[0]])

    with np.errstate(all="ignore"):
        return list(map_jobs(run_on_blocks, jobs, sum(s.stop - s.start for _, s in jobs)))
