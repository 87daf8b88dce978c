"""A client's reply in a form that both Flower APIs share, and the order of a round's replies."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar
from zlib import crc32

import numpy as np

_T = TypeVar("_T")
_H = TypeVar("_H", bound=Hashable)

_NUMBERS = (int, float, np.integer, np.floating)
_MAX_WEIGHT = 2**53  # beyond it, floats no longer count examples


@dataclass(slots=True, eq=False)
class Reply:
    """One client's answer. `fault` says why it is rejected, once it is."""

    source: Any  # the API's own object
    sender: object
    weight: float = 0
    names: Sequence[str] = ()
    tensors: Sequence[bytes] = ()
    fault: str | None = None
    diverged: bool = False  # rejected for what too high a learning rate also causes

    def reject(self, fault: str, *, diverged: bool = False) -> None:
        """Reject the reply; the first reason stands."""
        if self.fault is None:
            self.fault, self.diverged = fault, diverged

    def weigh(self, key: str, weight: Any) -> None:
        """Take the reply's weight, or reject the reply for it."""
        if isinstance(weight, _NUMBERS) and 0 <= weight <= _MAX_WEIGHT:
            self.weight = float(weight)
        else:
            self.reject(f"{key!r} is missing, negative or not a usable number")


def usable(replies: Iterable[Reply]) -> list[Reply]:
    """Return the replies that nothing has been found against."""
    return [reply for reply in replies if reply.fault is None]


def quoted(text: object) -> str:
    """Quote what a client chose, short and on one line."""
    return repr(str(text)[:80])


def held_by_most(sets: Sequence[Iterable[_H]]) -> set[_H]:
    """Return the items that more than half of the sets hold."""
    counts = Counter(item for items in sets for item in items)
    return {item for item, count in counts.items() if 2 * count > len(sets)}


def by_content(
    items: Iterable[_T], tensors: Callable[[_T], Sequence[bytes]], rest: Callable[[_T], str]
) -> list[_T]:
    """Sort by arrays, then by everything else, so that no sum depends on who answered first.

    A checksum of each array's last bytes settles nearly every pair without reading the model.
    """
    items = list(items)
    sums = [crc32(b"".join([data[-16:] for data in tensors(item)])) for item in items]
    ordered: list[_T] = []
    for _, indices in groupby(sorted(range(len(items)), key=sums.__getitem__), sums.__getitem__):
        tied = [items[index] for index in indices]
        if len(tied) > 1:
            tied.sort(key=lambda item: (list(tensors(item)), rest(item)))
        ordered += tied
    return ordered


def spelled_out(values: Mapping[str, Any]) -> str:
    """Write metrics as text that is equal for equal metrics, NaN included."""
    return repr(sorted(values.items()))
