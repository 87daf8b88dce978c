"""Compare an arm with the baseline, seed by seed."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

CONFIDENCE = 0.95
MOST_SEEDS = 1000
_POWER = 0.8


@dataclass(frozen=True)
class Difference:
    """An arm's final score minus the baseline's. One pair gives no interval."""

    pairs: int
    mean: float
    verdict: str  # better, worse, not settled, identical, too few seeds, reference
    low: float | None = None
    high: float | None = None
    seeds_to_settle: int | None = None  # None if MOST_SEEDS would not do.


def paired_difference(
    differences: Sequence[float], comparisons: int, resolution: float, sign: int = 1
) -> Difference:
    """Return Student's t interval, widened so that all `comparisons` hold at once (Bonferroni).

    Accuracy moves in steps of `resolution`, so a few seeds can agree exactly by chance. The
    standard deviation therefore counts as at least one step. `sign` is -1 where less is better.
    """
    pairs, mean = len(differences), statistics.fmean(differences)
    if pairs < 2:
        return Difference(pairs, mean, "too few seeds")
    deviation = max(statistics.stdev(differences), resolution)
    level = 1 - (1 - CONFIDENCE) / (2 * comparisons)
    margin = float(stdtrit(pairs - 1, level)) * deviation / math.sqrt(pairs)
    low, high = mean - margin, mean + margin
    if abs(mean) > margin:
        return Difference(pairs, mean, "better" if sign * mean > 0 else "worse", low, high)

    def would_settle(seeds: int) -> bool:
        quantiles = stdtrit(seeds - 1, level) + stdtrit(seeds - 1, _POWER)
        return bool(quantiles * deviation / math.sqrt(seeds) < abs(mean))

    seeds = bisect_left(range(MOST_SEEDS + 1), True, lo=pairs + 1, key=would_settle)
    return Difference(pairs, mean, "not settled", low, high, seeds if seeds <= MOST_SEEDS else None)
