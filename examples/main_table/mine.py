"""A CNN, and a new algorithm: clients also learn from a slow average of the global models."""

import torch
from torch import nn
from torch.nn import functional

from unbitrium_flwr.algorithms import ClientRule, ServerRule


def cnn(input_shape, num_classes):
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.LazyLinear(64),
        nn.ReLU(),
        nn.Linear(64, num_classes),
    )


def noise(images):
    return images + 0.05 * torch.randn_like(images)


class KeepTeacher(ServerRule):
    def __init__(self, decay=0.5):
        super().__init__()
        self.decay, self.teacher = decay, None

    def extras(self, weights):
        self.teacher = self.teacher or weights
        return {"teacher": self.teacher}

    def step(self, round):
        self.teacher = {
            name: self.decay * self.teacher[name] + (1 - self.decay) * weight
            for name, weight in round.average.items()
        }
        return round.average


class Distil(ClientRule):
    def __init__(self, weight=0.2):
        self.weight = weight

    def begin(self, client):
        self.teacher = client.received("teacher")

    def loss(self, client, batch):
        with torch.no_grad():
            taught = client.outputs(batch.inputs, self.teacher).softmax(1)
        return batch.loss + self.weight * functional.cross_entropy(batch.outputs, taught)
