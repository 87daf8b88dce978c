"""FedLC (Zhang et al., ICML 2022): lower each logit by tau * (its class's count)^(-1/4)."""

from typing import TYPE_CHECKING

from unbitrium_flwr.algorithms import ClientRule
from unbitrium_flwr.algorithms.fedavg import Server as Server
from unbitrium_flwr.algorithms.ranges import within

if TYPE_CHECKING:
    from torch import Tensor

    from unbitrium_flwr.training.local.loop import Batch, Client

_ABSENT = 1e-8  # The count of a class that the client lacks: its logit falls by 100 * tau.


class Rule(ClientRule):
    def __init__(self, tau: float = 1.0) -> None:
        self.tau = within("tau", tau)
        self.margins: Tensor | None = None

    def loss(self, client: Client, batch: Batch) -> Tensor:
        if self.margins is None:
            if client.labels.is_floating_point() or client.labels.ndim > 1:
                raise ValueError("fedlc needs labels that are classes")
            counts = client.labels.cpu().bincount(minlength=batch.outputs.shape[1])
            self.margins = (self.tau * counts.clamp(min=_ABSENT) ** -0.25).to(client.device)
        return client.task.loss(batch.outputs - self.margins, batch.labels)
