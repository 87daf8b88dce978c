"""Read a round's drift from what secure aggregation lets the server see."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unbitrium_flwr.metrics import DriftSummary, Severity
from unbitrium_flwr.strategies.private.sums import BANDS, BLUR, FINER, Request, Sums
from unbitrium_flwr.strategies.reporting import Drift, Reporter

_TOLERANCE = 0.005  # on the square of a length
_MARGIN = 10  # by which the step may shrink in one round, and still be measured
NO_MOD = (
    "Under secure aggregation the server sees no single update, and reports only how far the "
    "aggregate moved. For drift, give every client mods=[secaggplus_mod, drift_mod], in this order."
)
_UNLIKE = "Drift cannot be measured: some clients return other arrays than they are sent."


@dataclass(frozen=True)
class Masked:
    """A securely aggregated round: what was asked, of clients of these weights, and the answer."""

    request: Request | None = None
    weights: Sequence[float] = ()
    sums: Sums | None = None

    @property
    def sound_ratio(self) -> float:
        """The sum of the factors of those clients whose training did not diverge."""
        ratios = map(self.request.channel.ratio, self.weights) if self.request else ()
        return math.fsum(ratios) - (self.sums.terms["diverged ratio"] if self.sums else 0)

    def drift(self, aggregate: DriftSummary | None, size: int) -> Drift:
        """Return the drift, given that of the aggregate itself, over `size` values."""
        request, sums = self.request, self.sums
        if not (aggregate and request and sums):
            return Drift(step=aggregate, why_none=NO_MOD)
        terms, set_aside = sums.terms, int(sums.terms["diverged"])
        count = int(terms["measured"])
        if not (request.mean and count and count + set_aside == terms["clients"]):
            return Drift(step=aggregate, set_aside=set_aside, why_none=_UNLIKE)

        step: float | None = None
        if sums.update.size:
            step = float(np.sqrt(np.square(sums.update).sum())) / self.sound_ratio
            step = step if self._is_precise(step * FINER, sums.update.size) else None
        elif not terms["clipped"] and self._is_precise(aggregate.mean, size):
            step = aggregate.mean
        mean, norm, std, dissimilarity = (
            terms["drift"] / count,
            aggregate.global_norm,
            math.nan,
            None,
        )
        if request.spread:
            variance = terms["square"] / count - mean * mean
            std = math.sqrt(variance) if variance > 4 * BLUR * mean * mean else 0.0
            if step:
                dissimilarity = max(1.0, terms["weighted square"] / self.sound_ratio / step**2)
        severity = Severity.of(mean / norm, request.edges) if norm else None
        return Drift(
            DriftSummary(count, mean, math.nan, std, norm, severity, dissimilarity, {}),
            step=DriftSummary.of([step], norm) if step and not terms["clipped"] else aggregate,
            set_aside=set_aside,
            bands={band: int(terms[band]) for band in BANDS if request.spread and norm},
        )

    def check(self, server_round: int, step: float, size: int, reporter: Reporter) -> bool:
        """Warn if SecAgg+'s range does not suit the model. Say whether it blurs the step."""
        if self.sums and self.sums.terms["clipped"]:
            reporter.warn(
                "clipped",
                f"Round {server_round}: SecAgg+ has clipped values of some clients' models, so the "
                "aggregate is not their average. Raise its clipping_range or its max_weight.",
            )
            return True
        if step < self._rounding(size):
            reporter.warn(
                "rounding",
                f"Round {server_round}: SecAgg+'s rounding moves the model about as far as "
                "training does. Lower its max_weight to the largest client's number of examples.",
            )
        return not self._is_precise(step / _MARGIN, size)

    def _rounding(self, size: int) -> float:
        """Return how long, at most, SecAgg+'s rounding of so many values is expected to be."""
        if self.request is None or self.sound_ratio <= 0:
            return 0.0
        return (
            self.request.channel.step * math.sqrt(size * len(self.weights)) / 2 / self.sound_ratio
        )

    def _is_precise(self, length: float, size: int) -> bool:
        """Say whether rounding leaves the square of an aggregate's length right, to three sigma."""
        share = self._rounding(size) / length if length else math.inf
        return share * share + 6 * share / math.sqrt(size) <= _TOLERANCE
