"""Client-side helpers for a torch training loop, and the app's data, models and local loop."""

from typing import TYPE_CHECKING

from unbitrium_flwr._lazy import lazy_exports

if TYPE_CHECKING:
    from unbitrium_flwr.training.fednova import nova_steps
    from unbitrium_flwr.training.local.examples import client_data
    from unbitrium_flwr.training.proximal import ProximalTerm
    from unbitrium_flwr.training.scaffold import ScaffoldCorrection
    from unbitrium_flwr.training.settings import LocalSettings
    from unbitrium_flwr.training.tasks import Classification, Regression, Task

__all__ = [
    "Classification",
    "LocalSettings",
    "ProximalTerm",
    "Regression",
    "ScaffoldCorrection",
    "Task",
    "client_data",
    "nova_steps",
]

# Loaded on first use: the server reads data through this package and never needs torch.
__getattr__ = lazy_exports(
    __name__,
    {
        **dict.fromkeys(("Classification", "Regression", "Task"), "tasks"),
        "client_data": "local.examples",
        "LocalSettings": "settings",
        "ProximalTerm": "proximal",
        "ScaffoldCorrection": "scaffold",
        "nova_steps": "fednova",
    },
)
