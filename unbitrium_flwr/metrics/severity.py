"""The severity table: bands of relative drift and what to do about each."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from enum import IntEnum

BAND_EDGES = (0.01, 0.1, 0.5, 1.0)
"""The relative drift at which Low, Moderate, High and Severe begin."""

_ACTIONS = (
    "FedAvg works",
    "Monitor",
    "Consider FedProx",
    "Use regularization",
    "Reduce local epochs or use SCAFFOLD",
)


def check_edges(edges: Sequence[float]) -> tuple[float, ...]:
    """Return the band edges as a tuple, or raise ValueError if they make no table."""
    if len(edges) != 4 or not 0 < edges[0] < edges[1] < edges[2] < edges[3] < math.inf:
        raise ValueError(f"Band edges must be 4 positive, finite, rising numbers, got {edges!r}")
    return tuple(edges)


class Severity(IntEnum):
    """How serious a relative drift is.

    Examples
    --------
    >>> severity = Severity.of(0.1)
    >>> int(severity), severity.label, severity.band, severity.action
    (2, 'Moderate', (0.1, 0.5), 'Consider FedProx')
    """

    MINIMAL = 0
    LOW = 1
    MODERATE = 2
    HIGH = 3
    SEVERE = 4

    @classmethod
    def of(cls, relative_drift: float, edges: Sequence[float] = BAND_EDGES) -> Severity:
        """Look up a relative drift. A band includes its lower edge.

        Parameters
        ----------
        relative_drift : float
            Drift divided by the norm of the global model.
        edges : sequence of 4 floats
            Where Low, Moderate, High and Severe begin.
        """
        if not relative_drift >= 0:
            raise ValueError(f"Relative drift must be 0 or more, got {relative_drift!r}")
        return cls(bisect_right(check_edges(edges), relative_drift))

    @property
    def label(self) -> str:
        """The name as the table prints it."""
        return self.name.title()

    @property
    def band(self) -> tuple[float, float]:
        """The lower (included) and upper (excluded) relative drift, at the default edges."""
        limits = (0.0, *BAND_EDGES, math.inf)
        return limits[self], limits[self + 1]

    @property
    def action(self) -> str:
        """The recommended action."""
        return _ACTIONS[self]
