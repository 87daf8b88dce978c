"""Plain SGD without `torch.optim`, whose first use costs each worker a second of imports."""

from collections.abc import Iterable

import torch
from torch import Tensor


class SGD:
    """The same updates as `torch.optim.SGD` with momentum and weight decay."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._velocities = [torch.zeros_like(p) for p in self._parameters] if momentum else []
        self._lr, self._momentum, self._weight_decay = lr, momentum, weight_decay

    def step(self) -> None:
        """Apply the gradients and clear them; call with autograd off."""
        used, parameters, steps = [], [], []
        for index, parameter in enumerate(self._parameters):
            if (gradient := parameter.grad) is not None:
                used.append(index)
                parameters.append(parameter)
                steps.append(gradient)
                parameter.grad = None
        if self._weight_decay:
            torch._foreach_add_(steps, parameters, alpha=self._weight_decay)
        if self._momentum:
            velocities = [self._velocities[index] for index in used]
            torch._foreach_mul_(velocities, self._momentum)
            torch._foreach_add_(velocities, steps)
            steps = velocities
        torch._foreach_add_(parameters, steps, alpha=-self._lr)
