"""Time calls side by side."""

import time
from collections.abc import Callable, Sequence


def best_times(runs: Sequence[Callable[[], object]], seconds: float = 1.0) -> list[float]:
    """Let the calls take turns, at least three times, and return the best time of each."""
    times: list[list[float]] = [[] for _ in runs]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    return [min(taken) for taken in times]
