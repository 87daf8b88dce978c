"""Judge drift against the right yardstick, and notice when it explodes.

A net that explodes usually dies, and then drifts very little beside its huge norm. So after
trouble, drift and norm are compared with the last good model's norm, not the current one.
"""

from dataclasses import dataclass, replace

import numpy as np

PATIENCE = 3
EXPLOSION = 10  # times the Severe edge
_STILL_BLOWN = 3  # times the last good norm
_WARM_UP_ALLOWANCE = 10
_WILD = 3  # times the median client's drift
_MOST_EXTRA_FOR_SIZE = 3


@dataclass(frozen=True)
class Watch:
    """What is remembered between rounds.

    Attributes
    ----------
    small_start : float
        While the model grows out of small weights, its usual norm; otherwise 0.
    allowance : float or None
        During that warm-up, the least yardstick. The first round sets it.
    unproven : bool
        The model comes from that first round, which could not be judged.
    reference : float or None
        In trouble, the yardstick of the last good model.
    strikes : int
        Rounds in a row that exploded, or began from an exploded model.
    """

    small_start: float = 0.0
    allowance: float | None = None
    unproven: bool = False
    reference: float | None = None
    strikes: int = 0

    @property
    def needs_fallback(self) -> bool:
        """Whether the last good model must be kept."""
        return self.unproven or self.reference is not None

    def yardstick(self, norm: float, drift: float) -> float:
        """Return what to divide this round's drift by."""
        return max(norm, self._allowance(drift))

    def _allowance(self, drift: float) -> float:
        if not self.small_start:
            return 0.0
        return self.allowance or _WARM_UP_ALLOWANCE * max(drift, self.small_start)

    def step(
        self, norm: float, drift: float | None, mean_of_all: float, edges: tuple[float, ...]
    ) -> tuple["Watch", bool]:
        """Return the next state, and whether the round began from a good model.

        `drift` leaves wild clients out, and is None if the round diverged to non-finite values.
        """
        _, moderate, high, severe = edges
        yardstick = self.yardstick(norm, drift or 0.0)
        relative = np.inf if drift is None else drift / yardstick if yardstick else 0.0
        limit = _STILL_BLOWN if self.strikes else EXPLOSION * severe
        blown = self.reference is not None and norm >= limit * self.reference > 0
        if self.unproven:
            good = relative < high
        else:
            good = not blown and (self.reference is None or relative < severe)
        reference = yardstick if good else self.reference or yardstick
        exploded = blown or drift is None or drift >= EXPLOSION * severe * reference > 0
        troubled = not good or exploded or mean_of_all >= severe * yardstick
        watch = replace(
            self,
            unproven=False,
            reference=reference if troubled else None,
            strikes=self.strikes + 1 if exploded else 0,
        )
        if self.small_start and drift is not None:
            if good and drift < moderate * norm and norm > self.small_start / 4:
                watch = replace(watch, small_start=0.0, allowance=None)
            elif self.allowance is None:
                watch = replace(watch, allowance=self._allowance(drift), unproven=True)
        return watch, good


def wild_clients(
    drifts: np.ndarray, shares: np.ndarray, norm: float, watch: Watch, high: float
) -> np.ndarray:
    """Mark the clients that are High or worse, and far beyond what their size explains."""
    middle = (len(drifts) - 1) // 2
    typical, typical_share = np.sort(drifts)[middle], np.sort(shares)[middle]
    sizes = shares / typical_share if typical_share else np.ones_like(shares)
    extra = np.clip(np.sqrt(sizes), 1, _MOST_EXTRA_FOR_SIZE)
    return drifts > np.maximum(_WILD * typical * extra, high * watch.yardstick(norm, typical))
