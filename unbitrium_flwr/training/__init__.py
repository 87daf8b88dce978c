"""Client-side helpers for a torch training loop, and the app's data, models and local loop."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.training.fednova import nova_steps
    from unbitrium_flwr.training.proximal import ProximalTerm
    from unbitrium_flwr.training.scaffold import ScaffoldCorrection
    from unbitrium_flwr.training.settings import LocalSettings

__all__ = ["LocalSettings", "ProximalTerm", "ScaffoldCorrection", "nova_steps"]

# Loaded on first use: the server reads data through this package and never needs torch.
__getattr__ = lazy_exports(
    __name__,
    {
        "LocalSettings": "settings",
        "ProximalTerm": "proximal",
        "ScaffoldCorrection": "scaffold",
        "nova_steps": "fednova",
    },
)
