"""Read the server's settings for a round, apply them, and confirm it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unbitrium_flwr.control.keys import (
    APPLIED_EPOCHS,
    APPLIED_LR,
    APPLIED_MU,
    ConfigKeys,
    scale_epochs,
)
from unbitrium_flwr.training.fednova import nova_steps

if TYPE_CHECKING:
    import torch

    from unbitrium_flwr.training.proximal import ProximalTerm


@dataclass(frozen=True)
class LocalSettings:
    """A round's learning rate, local epochs and mu. Only `apply` needs torch.

    Examples
    --------
    >>> LocalSettings.read({"lr-scale": 0.5, "proximal-mu": 0.01}, lr=0.1, epochs=5)
    LocalSettings(lr=0.05, epochs=5, mu=0.01)
    """

    lr: float
    epochs: int
    mu: float

    @classmethod
    def read(
        cls,
        config: Mapping[str, Any],
        *,
        lr: float,
        epochs: int,
        mu: float = 0.0,
        keys: ConfigKeys | None = None,
    ) -> LocalSettings:
        """Read the config of either Flower API. `lr`, `epochs` and `mu` are the client's own.

        A value from the server replaces the client's own, and a scale multiplies it.
        """
        keys = keys or ConfigKeys()
        epochs = int(config.get(keys.epochs, epochs))
        return cls(
            lr=float(config.get(keys.lr, lr) * config.get(keys.lr_scale, 1.0)),
            epochs=scale_epochs(epochs, config.get(keys.epochs_scale, 1.0)),
            mu=float(next((config[key] for key in keys.mu_names if key in config), mu)),
        )

    def apply(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> ProximalTerm:
        """Set the learning rate and return the proximal term. Load the global weights first.

        The fastest parameter group gets `lr`, and the others keep their ratio to it.
        A scheduler, made before or after this call, scales from that rate.
        """
        from unbitrium_flwr.training.proximal import ProximalTerm
        from unbitrium_flwr.training.step_hooks import set_base_rate

        set_base_rate(optimizer, self.lr)
        return ProximalTerm(model, self.mu)

    def confirmation(self) -> dict[str, float]:
        """Return the metrics that tell a controller that these settings were used."""
        return {APPLIED_LR: self.lr, APPLIED_EPOCHS: self.epochs, APPLIED_MU: self.mu}

    def nova_steps(self, steps: int, *, momentum: float = 0.0) -> float:
        """Return FedNova's metric "nova-steps" for this many steps of SGD at these settings."""
        return nova_steps(steps, momentum=momentum, lr=self.lr, mu=self.mu if self.lr else 0.0)
