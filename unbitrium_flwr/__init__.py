"""Measure and steer client drift in Flower."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unbitrium_flwr.metrics import ClientDriftNorm, Severity
    from unbitrium_flwr.strategies import DriftStrategy, LegacyDriftStrategy

__all__ = ["ClientDriftNorm", "DriftStrategy", "LegacyDriftStrategy", "Severity"]

# Loaded on first use, so that importing the package costs nothing.
_HOMES = {
    "ClientDriftNorm": "metrics",
    "DriftStrategy": "strategies",
    "LegacyDriftStrategy": "strategies",
    "Severity": "metrics",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
