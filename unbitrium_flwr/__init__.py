"""Measure and steer client drift in Flower."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.control import DriftController
    from unbitrium_flwr.metrics import ClientDriftNorm, Severity
    from unbitrium_flwr.strategies import DriftStrategy, LegacyDriftStrategy, drift_mod

__version__ = "0.1.0"
__all__ = [
    "ClientDriftNorm",
    "DriftController",
    "DriftStrategy",
    "LegacyDriftStrategy",
    "Severity",
    "drift_mod",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "ClientDriftNorm": "metrics",
        "DriftController": "control",
        "DriftStrategy": "strategies",
        "LegacyDriftStrategy": "strategies",
        "Severity": "metrics",
        "drift_mod": "strategies",
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
