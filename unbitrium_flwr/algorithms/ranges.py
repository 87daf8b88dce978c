"""Check an algorithm's options."""

import math
from typing import Any


def within(name: str, value: Any, below: float = math.inf, *, zero: bool = True) -> float:
    """Return the value if it is a number from 0, or above 0, and below the limit."""
    if type(value) not in (int, float) or not 0 <= value < below or not (value or zero):
        limit = f" and below {below:g}" if below < math.inf else ""
        least = "from 0 up" if zero else "above 0"
        raise ValueError(f"options: {name} must be a number {least}{limit}, got {value!r}")
    return value
