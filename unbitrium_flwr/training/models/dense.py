"""Logistic regression and the MLP."""

import math
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]


class DenseNet(nn.Module):
    """Linear layers with ReLU between them."""

    def __init__(self, input_shape: Shape, num_classes: int, hidden: Shape = ()) -> None:
        super().__init__()
        widths = (math.prod(input_shape), *hidden, num_classes)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self._weights: list[tuple[Tensor, Tensor]] = [
            (layer.weight, layer.bias)
            for layer in self.layers.modules()
            if type(layer) is nn.Linear
        ]

    def _activations(self, inputs: Tensor) -> list[Tensor]:
        activations = [inputs.flatten(1).float()]
        for depth, (weight, bias) in enumerate(self._weights):
            layer_input = activations[-1].relu_() if depth else activations[-1]
            activations.append(functional.linear(layer_input, weight, bias))
        return activations

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.flatten(1).float()
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden.relu_() if depth else hidden)
        return hidden

    def backpropagate(self, inputs: Tensor, labels: Tensor, to_inputs: bool = False) -> Tensor:
        """Set the cross-entropy's gradients by hand and return it; call with autograd off.

        On nets this small, autograd's bookkeeping costs more than the arithmetic.
        """
        activations = self._activations(inputs)
        log_probabilities = activations.pop().log_softmax(1)
        loss = functional.nll_loss(log_probabilities, labels)
        error = log_probabilities.exp_().scatter_(1, labels[:, None], -1.0, reduce="add")
        error /= len(labels)
        for weight, bias in reversed(self._weights):
            layer_input = activations.pop()
            weight.grad, bias.grad = error.T @ layer_input, error.sum(0)
            if activations:
                error = (error @ weight).mul_(layer_input.sign_())
            elif to_inputs:
                inputs.grad = (weight.T @ error.T).T
        return loss
