"""The stored runs hold this file's SHA-256. Never edit or reformat it."""

import numpy as np
from torch import nn


def load(data_dir):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 300, p=[0.55, 0.25, 0.1, 0.1])
    inputs = (rng.integers(0, 120, (300, 4)) + 120 * np.eye(4)[labels]).astype(np.uint8)
    return (inputs[:200], labels[:200]), (inputs[200:], labels[200:])


def build(input_shape, num_classes):
    return nn.Linear(input_shape[0], num_classes)
