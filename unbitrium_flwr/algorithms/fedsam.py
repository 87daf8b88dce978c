"""FedSAM (Qu et al., ICML 2022): take each gradient a distance rho uphill."""

from typing import TYPE_CHECKING

from unbitrium_flwr.algorithms import ClientRule
from unbitrium_flwr.algorithms.fedavg import Server as Server
from unbitrium_flwr.algorithms.ranges import within

if TYPE_CHECKING:
    from unbitrium_flwr.training.local.loop import Batch, Client


class Rule(ClientRule):
    def __init__(self, rho: float = 0.05) -> None:
        self.rho = within("rho", rho)

    def after_backward(self, client: Client, batch: Batch) -> None:
        if not self.rho:
            return
        gradients = [(w, w.grad) for w in client.weights.values() if w.grad is not None]
        length = sum(gradient.square().sum() for _, gradient in gradients) ** 0.5
        scale = self.rho / (length + 1e-12)
        # The second pass must not count in BatchNorm's statistics.
        statistics = [
            b for m in client.model.modules() if hasattr(m, "running_mean") for b in m.buffers()
        ]
        before = [(t, t.clone()) for t in (*client.weights.values(), *statistics)]
        for weight, gradient in gradients:
            weight += scale * gradient
        client.backward(batch)
        for tensor, value in before:
            tensor.copy_(value)
