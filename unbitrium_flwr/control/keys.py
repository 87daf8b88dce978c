"""The names under which settings travel to the clients and are confirmed."""

from dataclasses import dataclass

APPLIED_LR = "applied-lr"
APPLIED_EPOCHS = "applied-local-epochs"
APPLIED_MU = "applied-proximal-mu"


def scale_epochs(epochs: int, factor: float) -> int:
    """Return fewer epochs, but never turn some into none."""
    return max(min(epochs, 1), round(epochs * factor))


@dataclass(frozen=True, kw_only=True)
class ConfigKeys:
    """Config keys of the three levers. By default mu has the name that FedProx gives it."""

    lr: str = "lr"
    epochs: str = "local-epochs"
    mu: str | None = None

    @property
    def lr_scale(self) -> str:
        """The key of the factor sent when the server does not set the learning rate."""
        return f"{self.lr}-scale"

    @property
    def epochs_scale(self) -> str:
        """The key of the factor sent when the server does not set the epochs."""
        return f"{self.epochs}-scale"

    @property
    def mu_names(self) -> tuple[str, str]:
        """The key of mu in the Message API and in the fit API."""
        return (self.mu or "proximal-mu", self.mu or "proximal_mu")
