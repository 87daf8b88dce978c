"""A round's drift, aggregated over its clients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unbitrium_flwr.metrics.severity import BAND_EDGES, Severity


@dataclass(frozen=True)
class DriftSummary:
    """The aggregates of one round. No list of the clients' own drifts is kept.

    Attributes
    ----------
    clients : int
        How many clients were measured.
    mean, max, std : float
        Unweighted statistics of absolute drift; `std` is the population's.
    global_norm : float
        The norm of the global model, over the same arrays.
    severity : Severity or None
        From the mean relative drift. None if the global model is zero.
    dissimilarity : float or None
        ``sum(p_k * ||d_k||^2) / ||sum(p_k * d_k)||^2``, 1 when all clients agree. None if
        the average update is zero.
    layers : mapping of str to float
        Mean drift of each array.

    Examples
    --------
    >>> summary = DriftSummary.of([1.0, 3.0], global_norm=10.0)
    >>> summary.mean, summary.std, summary.relative(summary.max), summary.severity.label
    (2.0, 1.0, 0.3, 'Moderate')
    """

    clients: int
    mean: float
    max: float = field(repr=False)
    std: float = field(repr=False)
    global_norm: float
    severity: Severity | None
    dissimilarity: float | None = field(repr=False)
    layers: Mapping[str, float] = field(repr=False)

    @classmethod
    def of(
        cls,
        drifts: Sequence[float] | np.ndarray,
        global_norm: float,
        *,
        shares: Sequence[float] | np.ndarray | None = None,
        step_norm: float = 0.0,
        layers: Mapping[str, float] | None = None,
        edges: Sequence[float] = BAND_EDGES,
    ) -> DriftSummary:
        """Summarise absolute drifts.

        `shares` (the p_k, equal by default) and `step_norm` (the norm of the average
        update) are needed only for the dissimilarity.
        """
        values = list(map(float, drifts))
        if not (values and all(0 <= value < math.inf for value in values)):
            raise ValueError("Expected at least one drift, and all finite and 0 or more")
        # A power of two scales exactly, and keeps the sums in range.
        count, scale = len(values), math.ldexp(0.5, math.frexp(max(values))[1])
        scaled = [value / scale for value in values]
        centre = math.fsum(scaled) / count
        mean, dissimilarity = centre * scale, None
        if step_norm:
            weights = [1 / count] * count if shares is None else map(float, shares)
            square = sum([p * value * value for p, value in zip(weights, scaled, strict=True)])
            ratio = math.sqrt(square) * scale / step_norm
            dissimilarity = _finite(max(1.0, ratio * ratio))
        return cls(
            clients=count,
            mean=mean,
            max=max(values),
            std=math.dist(scaled, [centre] * count) / math.sqrt(count) * scale,
            global_norm=global_norm,
            severity=Severity.of(mean / global_norm, edges) if global_norm else None,
            dissimilarity=dissimilarity,
            layers=dict(layers or {}),
        )

    def relative(self, drift: float) -> float | None:
        """Divide by the global model's norm, or return None where that is undefined."""
        return _finite(drift / self.global_norm) if self.global_norm else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
