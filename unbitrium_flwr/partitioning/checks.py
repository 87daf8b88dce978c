"""Argument checks, with messages that show the bad value."""

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray


def whole_number(name: str, value: Any, lowest: int) -> int:
    """Return `value` as an int, if it is a whole number of at least `lowest`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise ValueError(f"{name} must be a whole number of at least {lowest}, not {value!r}.")
    return int(value)


def non_negative(name: str, values: Any) -> NDArray[np.float64]:
    """Return `values` as a new float array, if all are finite and none is negative."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be numbers, in rows of equal length: {error}.") from error
    bad = ~np.isfinite(array) | (array < 0)
    if bad.any():
        raise ValueError(f"{name} must be finite and not negative, but one is {array[bad][0]}.")
    return array


def listing(items: Iterable[Any], most: int = 12) -> str:
    """Join the first few items for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Name the choice closest to a mistyped word, or else list the choices."""
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {listing(choices)}."
