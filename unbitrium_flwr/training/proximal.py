"""FedProx on the client."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from unbitrium_flwr.training.step_hooks import GradientTerm, add_into_gradients


class ProximalTerm(GradientTerm):
    """The gradient of (mu/2) * ||w - w_global||^2, for any optimizer.

    Create it just after loading the global weights, which it copies. Call
    `add_to_gradients` between `backward` and `step`; under a `GradScaler`, after `unscale_`.
    Under Opacus the term is added after the clipping and the noise, since it holds no data.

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
        super().__init__([p for p in model.parameters() if p.requires_grad] if mu else [])
        self._copies = [parameter.detach().clone() for parameter in self._parameters]

    @cached_property
    def _global(self) -> list[Tensor]:
        """The global weights, wherever the model has moved by its first step."""
        return [self._copies.pop(0).to(parameter) for parameter in self._parameters]

    def _add(self, places: Sequence[int]) -> None:
        parameters = [self._parameters[place] for place in places]
        pulls = torch._foreach_sub(parameters, [self._global[place] for place in places])
        add_into_gradients(parameters, pulls, self.mu)
