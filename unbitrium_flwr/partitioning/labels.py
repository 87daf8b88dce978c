"""Turn labels of any kind into class numbers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unbitrium_flwr.partitioning.checks import listing

# Up to this many values, fractions are grades on a scale, such as half stars.
_MOST_GRADES = 20


@dataclass(frozen=True)
class Labels:
    """Each row's class number, and the classes' names. `len(names)` marks an unlabelled row."""

    codes: NDArray[np.integer]
    names: tuple[str, ...]

    @classmethod
    def from_codes(cls, codes: NDArray[np.integer], names: Sequence[Any]) -> Labels:
        """Store class numbers in the narrowest type, which sorts fastest."""
        return cls(codes.astype(np.min_scalar_type(len(names))), tuple(map(str, names)))

    @cached_property
    def supply(self) -> NDArray[np.int64]:
        """The number of rows of each class."""
        return np.bincount(self.codes, minlength=len(self.names) + 1)[:-1]

    @property
    def unlabelled(self) -> int:
        """The number of rows without a label."""
        return len(self.codes) - int(self.supply.sum())

    def fingerprint(self) -> str:
        """Return a SHA-256 digest of every row's class number, in order."""
        return hashlib.sha256(self.codes.astype("<u4").tobytes()).hexdigest()

    def in_order_of(self, names: Sequence[str]) -> Labels:
        """Renumber the classes to follow another split's."""
        place = {name: number for number, name in enumerate(names)}
        new = [
            n for n, rows in zip(self.names, self.supply, strict=True) if rows and n not in place
        ]
        if new:
            raise ValueError(
                f"Class {listing(new)} is not in the training split, whose classes are "
                f"{listing(names)}. Filter those rows out."
            )
        table = np.array([*(place.get(name, len(names)) for name in self.names), len(names)])
        return Labels.from_codes(table[self.codes], names)


def encode_labels(labels: ArrayLike, class_names: Sequence[str] | None = None) -> Labels:
    """Give each row its class number.

    With `class_names`, labels are those names or positions among them, and a negative position
    is a missing label, as in a Hugging Face `ClassLabel`. Without, classes are the distinct
    labels in sorted order. None and NaN are missing labels.
    """
    values = np.asarray(labels)
    if values.dtype.kind == "U" and not isinstance(labels, np.ndarray):
        values = np.asarray(labels, dtype=object)  # NumPy would spell a NaN among text "nan"
    if values.ndim != 1 or not values.size:
        raise ValueError(f"Expected one label for each row, but got shape {values.shape}.")
    distinct, codes = _factorize(values)
    present = [value for value in distinct if not _is_missing(value)]
    if class_names is None:
        _refuse_real_numbers(present)
        try:
            classes: Sequence[Any] = sorted(present)
        except TypeError:
            raise ValueError(
                f"Labels must be all numbers or all text, not {listing(map(repr, present))}."
            ) from None
        place = {value: number for number, value in enumerate(classes)}
    else:
        classes = class_names
        place = _places_among(class_names, present)
    table = [place.get(value, len(classes)) for value in distinct]
    return Labels.from_codes(np.array(table, np.min_scalar_type(len(classes)))[codes], classes)


def _factorize(values: NDArray[Any]) -> tuple[list[Any], NDArray[np.integer]]:
    """Return the distinct values in any order, and each row's position among them."""
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) <= len(values) + 1000:
        lowest = int(values.min())
        if values.dtype != np.uint64:
            values = values.astype(np.int64, copy=False)
        steps = (values - lowest if lowest else values).astype(np.intp, copy=False)
        seen = np.bincount(steps) > 0
        distinct = [lowest + step for step in np.flatnonzero(seen).tolist()]
        return distinct, steps if seen.all() else (np.cumsum(seen) - 1)[steps]
    if values.dtype.kind in "OUS":
        items = values.tolist()
        try:
            place = {value: number for number, value in enumerate(dict.fromkeys(items))}
        except TypeError:
            raise ValueError("Expected one label for each row, not a list of labels.") from None
        found, codes = list(place), np.fromiter(map(place.__getitem__, items), np.intp)
    else:
        unique, codes = np.unique(values, return_inverse=True)
        found = unique.tolist()
    return [int(v) if isinstance(v, float) and v.is_integer() else v for v in found], codes


def _is_missing(value: Any) -> bool:
    # NaN is unequal to itself, and pandas' NA answers every comparison with NA.
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _places_among(class_names: Sequence[str], present: list[Any]) -> dict[Any, int]:
    place: dict[Any, int] = {name: number for number, name in enumerate(class_names)}
    place |= {number: number for number in range(len(class_names))}
    unknown = [v for v in present if v not in place and not (isinstance(v, int) and v < 0)]
    if unknown:
        raise ValueError(
            f"Label {listing(map(repr, unknown))} is neither one of the {len(class_names)} "
            f"class names ({listing(class_names)}) nor a position among them."
        )
    return place


def _refuse_real_numbers(values: Sequence[Any]) -> None:
    fractions = [value for value in values if isinstance(value, float | np.floating) and value % 1]
    if fractions and len(values) > _MOST_GRADES:
        raise ValueError(
            f"The labels are real numbers, not classes: there are {len(values):,} values, "
            f"such as {fractions[0]:g}. Put them in bins first, as with pandas.qcut."
        )
