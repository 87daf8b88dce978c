"""The built-in models, and a user's own by import path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.models.dense import DenseNet, Shape
from unbitrium_flwr.training.models.lenet import LeNet


def _image_shape(model: str, input_shape: Shape) -> Shape:
    if len(input_shape) != 3 or min(input_shape[1:]) < 4:
        raise ValueError(
            f"{model} needs images of shape (channels, height, width), at least 4 pixels a side, "
            f"got {input_shape}; choose logistic or mlp"
        )
    return input_shape


def lenet(input_shape: Shape, num_classes: int) -> nn.Module:
    """Build LeNet 6-16-120-84."""
    return LeNet(_image_shape("lenet", input_shape), num_classes)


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
    "lenet": lenet,
    "resnet18": partial(resnet18, norm=nn.BatchNorm2d),
    "resnet18-gn": partial(resnet18, norm=partial(nn.GroupNorm, 2)),
}


def model_builder(name: str, code_dir: str = "") -> Callable[..., nn.Module]:
    """Find a built-in model, or the user's `module:function(input_shape, num_outputs)`."""
    return MODELS[name] if name in MODELS else import_function(name, code_dir)


def build_model(name: str, input_shape: Any, num_outputs: int, code_dir: str = "") -> nn.Module:
    """Build a model. For a dict of inputs, `input_shape` is a dict of shapes."""
    if name in MODELS and isinstance(input_shape, dict):
        raise ValueError(f"the inputs are a dict, which needs a model of your own, not {name}")
    model = model_builder(name, code_dir)(input_shape, num_outputs)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must return a torch.nn.Module, not {type(model).__name__}")
    return model
