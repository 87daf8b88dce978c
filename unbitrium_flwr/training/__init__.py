"""Client-side helpers for a torch training loop, and the app's data, models and local loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unbitrium_flwr._extras import needs_simulation_extra

if TYPE_CHECKING:
    from unbitrium_flwr.training.fednova import nova_steps
    from unbitrium_flwr.training.proximal import ProximalTerm
    from unbitrium_flwr.training.scaffold import ScaffoldCorrection
    from unbitrium_flwr.training.settings import LocalSettings

__all__ = ["LocalSettings", "ProximalTerm", "ScaffoldCorrection", "nova_steps"]

# Loaded on first use: the server reads data through this package and never needs torch.
_MODULES = {
    "LocalSettings": "settings",
    "ProximalTerm": "proximal",
    "ScaffoldCorrection": "scaffold",
    "nova_steps": "fednova",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_simulation_extra(name):
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
