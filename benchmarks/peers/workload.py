"""The reference workload for the peers, which get decoded tensors and the study's own clients."""

import sys
import time

import numpy as np
import torch
from torch import nn

ROUNDS, COHORT, BATCH, LR, TEST_BATCH = 10, 10, 32, 0.05, 250


class ChannelsLast(nn.Module):
    """The faster layout, for the images alone: both peers fail on weights that have it."""

    def forward(self, images):
        return images.to(memory_format=torch.channels_last)


def lenet():
    layers = [ChannelsLast(), nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()]
    layers += [nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*layers)


def load():
    """Return the seed, each client's (images, labels), and the test split."""
    seed, arrays = int(sys.argv[2]), np.load(sys.argv[1])
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (pfl draws from the global generator)
    images, labels, test_images, test_labels = (
        torch.from_numpy(arrays[name])
        for name in ("images", "labels", "test_images", "test_labels")
    )
    clients = list(zip(images / 255, labels, strict=True))
    return seed, clients, (test_images / 255, test_labels)


def report(accuracy):
    print(f"round ended at {time.time()} with accuracy {accuracy}", flush=True)
