"""The options of both wrappers, which `DriftStrategy` describes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from unbitrium_flwr.control import DriftController
from unbitrium_flwr.metrics import BAND_EDGES
from unbitrium_flwr.metrics.selection import Patterns
from unbitrium_flwr.metrics.severity import check_edges
from unbitrium_flwr.strategies.live.folder import stored_defaults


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
    on_round: tuple[Callable[[int, dict[str, Any]], object], ...] = ()
    out: Path | None = None
    dry_run: bool = False
    exact_drift: bool = False
    drift_noise: float | None = None
    drift_clip: float | None = None
    delta: float | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Check what a user passed. None stands for an option's default."""
        known = [option.name for option in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        given = {name: value for name, value in given.items() if value is not None}
        callbacks = given.get("on_round", ())
        several = isinstance(callbacks, Iterable) and not callable(callbacks)
        given["on_round"] = tuple(callbacks) if several else (callbacks,)
        if "out" in given:
            if not given["out"]:
                raise ValueError("out must name a folder, or be None")
            given["out"] = Path(given["out"]).expanduser().absolute()
            stored = stored_defaults(given["out"])
            given = {name: stored[key] for name in known if (key := _key(name)) in stored} | given
        return cls(**given)

    def settings(self) -> dict[str, Any]:
        """Return the options as a results folder stores them."""
        plain = {
            _key(name): value
            for name, value in vars(self).items()
            if isinstance(value, int | float) or name == "band_edges"
        }
        if self.controller is None:
            return plain
        return plain | {"controller": "auto" if self.controller.acceleration else "on"}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return today's defaults, which a folder that is begun today keeps."""
        return cls().settings()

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
        if not all(map(callable, self.on_round)):
            raise TypeError(f"on_round takes functions of (round, metrics), got {self.on_round!r}")
        for name, limit in (("drift_noise", math.inf), ("drift_clip", math.inf), ("delta", 1)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < limit):
                raise ValueError(f"{name} must be above 0 and below {limit}, got {value!r}")
        if self.dry_run and self.controller is None:
            raise ValueError("dry_run=True needs a controller to try")
        if self.drift_clip and not self.drift_noise:
            raise ValueError("drift_clip= has no effect without drift_noise=")
        if self.drift_noise and self.exact_drift:
            raise ValueError("Drift is either noised or exact: give drift_noise= or exact_drift=")


def _key(name: str) -> str:
    return name.replace("_", "-")
