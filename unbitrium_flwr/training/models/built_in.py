"""The built-in models, in plain torch."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = tuple[int, ...]


class DenseNet(nn.Module):
    """Linear layers with ReLU between them."""

    def __init__(self, input_shape: Shape, num_classes: int, hidden: Shape = ()) -> None:
        super().__init__()
        widths = (math.prod(input_shape), *hidden, num_classes)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs.flatten(1)
        for depth, layer in enumerate(self.layers):
            hidden = layer(hidden.relu() if depth else hidden)
        return hidden


class LeNet(nn.Module):
    """LeNet 6-16-120-84. Images under 16 pixels a side are padded."""

    def __init__(self, input_shape: Shape, num_classes: int) -> None:
        super().__init__()
        channels, *sides = _image_shape("lenet", input_shape)
        padding = 2 if min(sides) < 16 else 0
        self.conv1 = nn.Conv2d(channels, 6, 5, padding=padding)
        self.conv2 = nn.Conv2d(6, 16, 5, padding=padding)
        for _ in range(2):
            sides = [(side + 2 * padding - 4) // 2 for side in sides]
        self.head = DenseNet((16, *sides), num_classes, hidden=(120, 84))

    def forward(self, images: Tensor) -> Tensor:
        for convolution in (self.conv1, self.conv2):
            images = functional.max_pool2d(convolution(images).relu(), 2)
        return self.head(images)


def _image_shape(model: str, input_shape: Shape) -> Shape:
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ValueError(
            f"{model} needs images of shape (channels, height, width), at least 4 pixels a side, "
            f"got {input_shape}; choose logistic or mlp"
        )
    return input_shape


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
    return model.to(memory_format=torch.channels_last)


MODELS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "logistic": DenseNet,
    "mlp": partial(DenseNet, hidden=(200,)),
    "lenet": LeNet,
    "resnet18": partial(resnet18, norm=nn.BatchNorm2d),
    "resnet18-gn": partial(resnet18, norm=partial(nn.GroupNorm, 2)),
}
