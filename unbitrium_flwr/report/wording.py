"""How scores, gaps and lists are written."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_NAMED_AT_MOST = 4
_ABBREVIATIONS = {"rmse": "RMSE", "mae": "MAE", "r2": "R²", "f1": "F1"}


def is_share(score: str) -> bool:
    """Say whether a score is written in percent, and a gap in it in points."""
    return score.rpartition("-")[2] in ("accuracy", "f1")


def in_words(score: str) -> str:
    """Return a score's column as words."""
    words = score.replace("worst-10-", "worst-10%-").split("-")
    return " ".join(_ABBREVIATIONS.get(word, word) for word in words)


def heading(score: str) -> str:
    """Return the title of a score's column."""
    words = in_words(score)
    return words[:1].upper() + words[1:] + (" (%)" if is_share(score) else "")


def in_table(score: str, value: float | None, sign: str = "") -> str:
    """Return a value for a column that names its unit."""
    if value is None or not math.isfinite(value):
        return "" if value is None else "not finite"
    return f"{value * 100:{sign}.2f}" if is_share(score) else _number(value, sign)


def in_text(score: str, value: float) -> str:
    """Return a value for a sentence."""
    return f"{value:.1%}" if is_share(score) and math.isfinite(value) else in_table(score, value)


def gap(score: str, value: float, sign: str = "", *, unit: bool = True) -> str:
    """Return a difference for a sentence."""
    if is_share(score):
        return f"{value * 100:{sign}.1f}" + " points" * unit
    return _number(value, sign) + f" in {in_words(score)}" * unit


def spelled(values: Mapping[str, Any]) -> str:
    """Return settings as `lr=0.1, beta=2`."""
    return ", ".join(
        f"{key.removeprefix('proximal-')}={f'{value:g}' if type(value) is float else value}"
        for key, value in values.items()
    )


def counted(count: int, noun: str) -> str:
    """Return "1 seed" or "3 seeds"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[str], separator: str = ", ") -> str:
    """Return "a, b and c", with only the first few of many."""
    if len(items) > _NAMED_AT_MOST:
        items = [*items[: _NAMED_AT_MOST - 1], f"{len(items) - _NAMED_AT_MOST + 1} more"]
    return " and ".join(filter(None, [separator.join(items[:-1]), items[-1]]))


def _number(value: float, sign: str) -> str:
    return f"{value:{sign},.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:{sign}.4g}"
