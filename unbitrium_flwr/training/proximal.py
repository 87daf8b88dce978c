"""FedProx on the client."""

import math

import torch
from torch import nn


class ProximalTerm:
    """The gradient of (mu/2) * ||w - w_global||^2, for any optimizer.

    Create it just after loading the global weights, which it copies. Call
    `add_to_gradients` between `backward` and `step`; under a `GradScaler`, after `unscale_`.

    Examples
    --------
    >>> model = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.zeros_(model.weight)
    >>> proximal = ProximalTerm(model, mu=0.5)
    >>> _ = nn.init.constant_(model.weight, 4.0)
    >>> proximal.add_to_gradients()
    >>> model.weight.grad.item()
    2.0
    """

    def __init__(self, model: nn.Module, mu: float) -> None:
        if not 0 <= mu < math.inf:
            raise ValueError(f"mu must be a finite number from 0 up, got {mu!r}")
        self.mu = float(mu)
        self._parameters: list[torch.Tensor] = (
            [p for p in model.parameters() if p.requires_grad] if mu else []
        )
        self._global = [parameter.detach().clone() for parameter in self._parameters]

    def add_to_gradients(self) -> None:
        """Add mu * (w - w_global) to the gradient of every trained parameter."""
        if not self._parameters:
            return
        with torch.no_grad():
            pulls = torch._foreach_sub(self._parameters, self._global)
            gradients, dense_pulls = [], []
            for parameter, pull in zip(self._parameters, pulls, strict=True):
                gradient = parameter.grad
                if gradient is None:
                    parameter.grad = pull.mul_(self.mu)
                elif gradient.is_sparse:
                    gradient.add_(pull.to_sparse(gradient.sparse_dim()), alpha=self.mu)
                else:
                    gradients.append(gradient)
                    dense_pulls.append(pull)
            if gradients:
                torch._foreach_add_(gradients, dense_pulls, alpha=self.mu)
