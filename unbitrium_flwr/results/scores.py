"""The score by which runs are compared, and its value at the end of a run."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Score:
    """A column of the rounds, and the direction in which it improves."""

    name: str = "accuracy"
    higher_is_better: bool = True

    @classmethod
    def of(cls, inputs: Mapping[str, Any]) -> Score:
        """Return the main score that a run's `inputs.json` names."""
        return cls(inputs.get("score", "accuracy"), inputs.get("higher-is-better", True))

    @property
    def sign(self) -> int:
        """The factor that makes more mean better."""
        return 1 if self.higher_is_better else -1

    @property
    def on_validation(self) -> str:
        """The column of the same score on the validation rows."""
        return f"validation-{self.name}"


def final_value(
    rounds: Sequence[Mapping[str, Any]], column: str, planned: int | None, last_rounds: int
) -> float:
    """Return the column's mean over the scored ones of the last planned rounds.

    A run that stopped early counts with its last model for the rounds that it missed. The
    result is NaN if the last round lacks the column: values that are not finite are not stored.
    """
    last = rounds[-1]
    if column not in last:
        return math.nan
    end = max(planned or 0, last["round"])
    start = max(end - last_rounds, 0)
    values = [
        row[column] for row in rounds[-last_rounds:] if row["round"] > start and column in row
    ]
    missed = end - max(start, last["round"])
    return statistics.fmean([*values, *[last[column]] * missed] or [last[column]])
