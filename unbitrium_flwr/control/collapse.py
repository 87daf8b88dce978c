"""Recognise a network whose units have died.

A rate that is too high can switch off a ReLU layer without any High drift. From then on only the
biases behind that layer get a gradient, so drift leaves the weights.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

# Shares of the weights' earlier share. Nets have recovered by themselves from just above a half.
_SAGGING, _COLLAPSED = 0.8, 0.4
_MOST_SAGGING_ROUNDS = 2


def weight_share(layers: Mapping[str, float], matrices: Collection[str]) -> float | None:
    """Return the drift of the matrices over that of all arrays; None without a hidden layer.

    Examples
    --------
    >>> weight_share({"w1": 0.0, "w2": 3.0, "bias": 4.0}, matrices={"w1", "w2"})
    0.6
    """
    weights = [drift for name, drift in layers.items() if name in matrices]
    total = math.hypot(*layers.values())
    return math.hypot(*weights) / total if len(weights) > 1 and 0 < total < math.inf else None


@dataclass(frozen=True)
class Vitals:
    """What the rounds after a rough one are compared with.

    Attributes
    ----------
    share : float
        The weights' share of the drift in that round; 0 if there is none to look back on.
    sagging_rounds : int
        The rounds since then, in all of which the share was clearly lower.
    """

    share: float = 0.0
    sagging_rounds: int = 0

    def has_collapsed(self, share: float | None) -> bool:
        """Say whether drift has left the weights."""
        # A small share, as beside normalisation statistics, swings by itself and must fall further.
        return share is not None and share < self.share * min(_COLLAPSED, self.share)

    def is_sagging(self, share: float | None) -> bool:
        """Say whether the network may be dying, so that an earlier model must be kept."""
        lower = share is not None and share < self.share * _SAGGING
        return lower and self.sagging_rounds < _MOST_SAGGING_ROUNDS

    def after_keeping(self, share: float | None, rough: bool) -> "Vitals":
        """Return the state after a round that reached the global model."""
        if self.is_sagging(share):
            return Vitals(self.share, self.sagging_rounds + 1)
        return Vitals(share if rough and share else 0.0)
