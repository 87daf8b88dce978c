"""The options of both wrappers, which `DriftStrategy` describes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from unbitrium_flwr.control import DriftController
from unbitrium_flwr.metrics import BAND_EDGES
from unbitrium_flwr.metrics.selection import Patterns
from unbitrium_flwr.metrics.severity import check_edges


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each option and its default."""

    controller: DriftController | None = None
    early_stopping: bool = True
    include: Patterns = ()
    exclude: Patterns = ()
    min_clients: int = 5
    by_layer: bool = False
    normalize_rounds: bool = False
    band_edges: tuple[float, ...] = BAND_EDGES
    exact_drift: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Check what a user passed. None stands for an option's default."""
        known = [option.name for option in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        return cls(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if not isinstance(self.controller, DriftController | None):
            raise TypeError(
                f"controller must be a DriftController instance, got {self.controller!r}"
            )
        if not isinstance(self.min_clients, int) or self.min_clients < 1:
            raise ValueError(
                f"min_clients must be a whole number, 1 or more, got {self.min_clients!r}"
            )
        object.__setattr__(self, "band_edges", check_edges(self.band_edges))
