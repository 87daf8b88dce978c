"""Groups of rows by label, which partitioners skew the clients by."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BINS = 10


class Strata(NamedTuple):
    """Each training and test row's group, and the groups' names."""

    train: NDArray[np.int64]
    test: NDArray[np.int64]
    names: list[str]


def bin_targets(train: NDArray[Any], test: NDArray[Any]) -> Strata:
    """Cut at the training targets' deciles. Targets of several values make a single group.

    >>> bin_targets(np.array([0.0, 0.0, 0.0, 2.5]), np.array([-1.0, 9.0]))
    Strata(train=array([0, 0, 0, 1]), test=array([0, 1]), names=['0', '2.5'])
    """
    if train.size != len(train):
        return Strata(np.zeros(len(train), np.int64), np.zeros(len(test), np.int64), ["all"])
    ordered = np.sort(train, axis=None)
    # A bin ends on a value, so ties stay together and no bin is empty.
    tops = np.unique(ordered[(np.arange(1, _BINS + 1) * len(ordered) - 1) // _BINS])
    ends = [0, *np.searchsorted(ordered, tops, side="right")]
    for digits in (3, 6, 9):
        spans = [
            [f"{ordered[at]:.{digits}g}" for at in (start, end - 1)]
            for start, end in pairwise(ends)
        ]
        names = [" to ".join(dict.fromkeys(span)) for span in spans]
        if len(set(names)) == len(names):
            break
    return Strata(
        np.searchsorted(tops[:-1], train.ravel()), np.searchsorted(tops[:-1], test.ravel()), names
    )
