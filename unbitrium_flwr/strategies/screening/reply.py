"""A client's message and reply in a form that both Flower APIs share, and the replies' order."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

from unbitrium_flwr.metrics import npy

Model = dict[str, bytes]
"""Each array's `.npy` bytes, by name."""

Form = frozenset[tuple[str, tuple[int, ...], str]]
"""Each array's name, shape and kind of number. Precision may differ between clients."""

KINDS = {"b": "boolean", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


class SentModel:
    """The arrays that a client received. `arrays` and `form` hold those that are numbers."""

    def __init__(self, tensors: Mapping[str, bytes]) -> None:
        self.tensors, self.names = dict(tensors), tuple(tensors)
        self.arrays: dict[str, np.ndarray] = {}
        for name, data in tensors.items():
            with suppress(ValueError):
                self.arrays[name] = npy.view(data)
        self.form: Form = frozenset(
            (name, array.shape, KINDS[array.dtype.kind]) for name, array in self.arrays.items()
        )
        self._lengths = [len(tensors[name]) for name in self.arrays]
        self._headers = [tensors[n][: -a.nbytes or None] for n, a in self.arrays.items()]

    def encodes_like(self, tensors: Sequence[bytes]) -> bool:
        """Say whether the arrays have this model's very headers, which spares parsing them."""
        return list(map(len, tensors)) == self._lengths and all(
            map(bytes.startswith, tensors, self._headers, strict=True)
        )


@dataclass(slots=True, eq=False)
class Reply:
    """One client's answer. `fault` says why it is rejected, once it is."""

    source: Any  # the API's own object
    sender: object
    weight: Any  # as it came, until it is screened
    metrics: Mapping[str, Any]
    sent: SentModel = SentModel({})  # noqa: RUF009 - never changed
    names: Sequence[str] = ()
    tensors: Sequence[bytes] = ()
    labelled_numpy: bool = True
    other_arrays: Sequence[tuple[str, bytes]] = ()  # of further records
    fault: str | None = None
    diverged: bool = False  # rejected for what too high a learning rate also causes

    def reject(self, fault: str, *, diverged: bool = False) -> None:
        """Reject the reply; the first reason stands."""
        if self.fault is None:
            self.fault, self.diverged = fault, diverged


def usable(replies: Iterable[Reply]) -> list[Reply]:
    """Return the replies that nothing has been found against."""
    return [reply for reply in replies if reply.fault is None]


def quoted(text: object) -> str:
    """Quote what a client chose, short and on one line."""
    return repr(str(text)[:80])


def held_by_most[H: Hashable](sets: Sequence[Iterable[H]]) -> set[H]:
    """Return the items that more than half of the sets hold."""
    counts = Counter(item for items in sets for item in items)
    return {item for item, count in counts.items() if 2 * count > len(sets)}


def by_content[T](
    items: Iterable[T], tensors: Callable[[T], Sequence[bytes]], rest: Callable[[T], str]
) -> list[T]:
    """Sort by arrays, then by everything else, so that no sum depends on who answered first.

    A checksum of each array's last bytes settles nearly every pair without reading the model.
    """
    alike: dict[int, list[T]] = {}
    for item in items:
        alike.setdefault(crc32(b"".join([data[-16:] for data in tensors(item)])), []).append(item)
    ordered: list[T] = []
    for _, tied in sorted(alike.items()):
        if len(tied) > 1:
            tied.sort(key=lambda item: (list(tensors(item)), rest(item)))
        ordered += tied
    return ordered


def spelled_out(values: Mapping[str, Any]) -> str:
    """Write metrics as text that is equal for equal metrics, NaN included."""
    return repr(sorted(values.items()))
