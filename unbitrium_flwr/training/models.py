"""The built-in models, and a user's own by import path."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from unbitrium_flwr.training.imports import import_function

Shape = tuple[int, ...]


class DenseNet(nn.Module):
    """Linear layers with ReLU between them: logistic regression, or an MLP."""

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
        return self._activations(inputs)[-1]

    def backpropagate(self, inputs: Tensor, labels: Tensor) -> Tensor:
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
        return loss


class HalvingMaxPool(nn.Module):
    """2x2 max pooling that skips the slow search for indices when no gradient is wanted."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or maps.shape[2] % 2 or maps.shape[3] % 2:
            return functional.max_pool2d(maps, 2)
        rows = torch.maximum(maps[:, :, ::2], maps[:, :, 1::2])
        return torch.maximum(rows[..., ::2], rows[..., 1::2])


def _image_shape(model: str, input_shape: Shape) -> Shape:
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ValueError(
            f"{model} needs images of shape (channels, height, width), at least 4 pixels a side, "
            f"got {input_shape}; choose logistic or mlp"
        )
    return input_shape


def _channels_last(model: nn.Module) -> nn.Module:
    return model.to(memory_format=torch.channels_last)


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """Build LeNet 6-16-120-84. Images under 16 pixels a side are padded."""
    channels, *sides = _image_shape("lenet", input_shape)
    padding = 2 if min(sides) < 16 else 0
    shrink = 4 - 2 * padding
    features = 16 * math.prod(((side - shrink) // 2 - shrink) // 2 for side in sides)
    # Pooling before ReLU gives the same values with a quarter of the work.
    return _channels_last(
        nn.Sequential(
            nn.Conv2d(channels, 6, 5, padding=padding),
            HalvingMaxPool(),
            nn.ReLU(inplace=True),
            nn.Conv2d(6, 16, 5, padding=padding),
            HalvingMaxPool(),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(features, 120),
            nn.ReLU(inplace=True),
            nn.Linear(120, 84),
            nn.ReLU(inplace=True),
            nn.Linear(84, num_classes),
        )
    )


def resnet18(input_shape: Shape, num_classes: int, norm: Callable[[int], nn.Module]) -> nn.Module:
    """Build ResNet-18, with the usual 3x3 stem for images of up to 64 pixels a side."""
    from torchvision import models

    channels, *sides = _image_shape("resnet18", input_shape)
    model = models.resnet18(num_classes=num_classes, norm_layer=norm)
    if max(sides) <= 64:
        model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return _channels_last(model)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "logistic": DenseNet,
    "mlp": partial(DenseNet, hidden=(200,)),
    "lenet": lenet,
    "resnet18": partial(resnet18, norm=nn.BatchNorm2d),
    "resnet18-gn": partial(resnet18, norm=partial(nn.GroupNorm, 2)),
}


def build_model(name: str, input_shape: Shape, num_classes: int, code_dir: str = "") -> nn.Module:
    """Build a model by name, or call the user's `module:function(input_shape, num_classes)`."""
    build = MODELS[name] if name in MODELS else import_function(name, code_dir)
    model = build(input_shape, num_classes)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    return model
