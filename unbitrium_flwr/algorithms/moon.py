"""MOON (Li et al., CVPR 2021): draw features to the global model's, from the client's last.

The features are the inputs of the model's last linear layer. No projection head is added, so
every arm trains the same model.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from unbitrium_flwr.algorithms import ClientRule
from unbitrium_flwr.algorithms.fedavg import Server as Server
from unbitrium_flwr.algorithms.ranges import within
from unbitrium_flwr.training.local.loop import Batch, Client


class Rule(ClientRule):
    def __init__(self, mu: float = 1.0, temperature: float = 0.5) -> None:
        self.mu = within("mu", mu)
        self.temperature = within("temperature", temperature, zero=False)
        self.features = torch.zeros(0)

    def begin(self, client: Client) -> None:
        self.previous = client.kept("previous")
        for layer in client.model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(self._note)

    def loss(self, client: Client, batch: Batch) -> Tensor:
        if not (features := self.features).requires_grad:
            raise ValueError("moon needs a model that learns features for a last linear layer")
        if self.previous is None or not self.mu:
            return batch.loss
        others = [self._features(client, batch, w) for w in (client.start, self.previous)]
        near, far = (functional.cosine_similarity(features, other) for other in others)
        return batch.loss + self.mu * functional.softplus((far - near) / self.temperature).mean()

    def end(self, client: Client) -> None:
        client.keep("previous", client.weights)

    def _note(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.features = inputs[0].flatten(1)

    @torch.no_grad()
    def _features(self, client: Client, batch: Batch, weights: dict[str, Tensor]) -> Tensor:
        client.outputs(batch.inputs, weights)
        return self.features
