"""The clients' optimisers."""

from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor

from unbitrium_flwr.training.imports import import_function

# Not `fused`: on a CPU that mixes up the values of a gradient in another layout than its weight.
_FROM_TORCH = {"adam": "torch.optim:Adam", "adamw": "torch.optim:AdamW"}


class Optimizer(Protocol):
    """What the loop needs of an optimiser."""

    def step(self) -> object: ...

    def zero_grad(self) -> None: ...


def build_optimizer(
    name: str,
    parameters: Iterable[Tensor],
    lr: float,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    code_dir: str = "",
) -> Optimizer:
    """Build an optimiser by name, or call `module:name(parameters, lr=...)`."""
    if name == "sgd":
        return SGD(parameters, lr, momentum, weight_decay)
    asked = {"momentum": momentum, "weight_decay": weight_decay}
    # AdamW would take a decay of its own.
    given = {k: v for k, v in asked.items() if v or (k, name) == ("weight_decay", "adamw")}
    build = import_function(_FROM_TORCH.get(name, name), code_dir)
    return build(list(parameters), lr=lr, **given)


class SGD:
    """The updates of `torch.optim.SGD`, whose first use costs each worker a second of imports."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._velocities = [torch.zeros_like(p) for p in self._parameters] if momentum else []
        self._lr, self._momentum, self._weight_decay = lr, momentum, weight_decay

    def step(self) -> None:
        """Apply the gradients, which it overwrites; call with autograd off."""
        used, parameters, steps = [], [], []
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                used.append(index)
                parameters.append(parameter)
                steps.append(gradient)
        if not used:
            return
        if self._weight_decay:
            torch._foreach_add_(steps, parameters, alpha=self._weight_decay)
        if self._momentum:
            velocities = [self._velocities[index] for index in used]
            torch._foreach_mul_(velocities, self._momentum)
            torch._foreach_add_(velocities, steps)
            steps = velocities
        torch._foreach_add_(parameters, steps, alpha=-self._lr)

    def zero_grad(self) -> None:
        """Forget the gradients."""
        for parameter in self._parameters:
            parameter.grad = None
