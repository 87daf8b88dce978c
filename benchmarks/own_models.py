"""Models and data in plain torch, as a user writes them, for study.py and rounds.py."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from unbitrium_flwr.training.data import load_dataset


class ConvNet(nn.Module):
    def __init__(self, channels, widths):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, channels[0], 5), nn.Conv2d(*channels, 5)
        sizes = (16 * channels[1], *widths)
        self.hidden = nn.ModuleList(map(nn.Linear, sizes, widths))
        self.head = nn.Linear(widths[-1], 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        x = torch.flatten(x, 1)
        for layer in self.hidden:
            x = functional.relu(layer(x))
        return self.head(x)


def lenet(input_shape, num_classes):
    return ConvNet((6, 16), (120, 84))


def cnn(input_shape, num_classes):
    return ConvNet((32, 64), (512,))


def resnet18(input_shape, num_classes):
    from torchvision import models

    model = models.resnet18(num_classes=num_classes)
    model.conv1, model.maxpool = nn.Conv2d(1, 64, 3, padding=1, bias=False), nn.Identity()
    return model


def fashion_with_128_test_images(data_dir):
    data = load_dataset("fashion-mnist", data_dir)
    return (data.train_inputs, data.train_labels), (data.test_inputs[:128], data.test_labels[:128])


def tokens(data_dir):
    """The LoRA example's shapes. Time does not depend on the words."""
    rng = np.random.default_rng(0)

    def split(rows):
        ids = rng.integers(1000, 30_000, (rows, 48))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}, rng.integers(4, size=rows)

    return split(3200), split(128)
