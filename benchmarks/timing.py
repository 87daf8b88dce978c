"""Time calls side by side."""

import os
import time
from collections.abc import Callable, Sequence

# On a busy machine, CPU_TIME=1 gives steadier ratios, but no credit for threads.
clock = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter


def seconds_of(run: Callable[[], object]) -> float:
    start = clock()
    run()
    return clock() - start


def least_results(timers: Sequence[Callable[[], float]], seconds: float = 0.5) -> list[float]:
    """Let the timers take turns, at least three times, and return the least result of each."""
    turns, deadline = [], time.perf_counter() + seconds
    while len(turns) < 3 or time.perf_counter() < deadline:
        turns.append([timer() for timer in timers])
    return [min(times) for times in zip(*turns, strict=True)]


def best_times(runs: Sequence[Callable[[], object]], seconds: float = 0.5) -> list[float]:
    """Return the best time of each call, as they take turns."""
    return least_results([lambda run=run: seconds_of(run) for run in runs], seconds)
