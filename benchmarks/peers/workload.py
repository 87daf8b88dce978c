"""What the peers' scripts share. Usage: python with_PEER.py INPUTS.npz RUNS_AS_JSON"""

import json
import sys
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

TEST_BATCH = 250

_arrays = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
_images, _labels = _arrays["images"] / 255, _arrays["labels"]
_test = _arrays["test-images"] / 255, _arrays["test-labels"]


class ChannelsLast(nn.Module):
    """The faster layout, for the images alone: both peers fail on weights that have it."""

    def forward(self, images):
        return images.to(memory_format=torch.channels_last)


@dataclass
class Run:
    """One run, on the clients, cohorts and first weights that a study has for its seed."""

    seed: int
    rounds: int
    lr: float
    batch_size: int
    eval_every: int
    hand_tuned: bool = True
    validate: bool = False  # Score the validation rows in place of the test split.
    server: str = "SGD"
    server_options: dict = field(default_factory=lambda: {"lr": 1.0})

    def __post_init__(self):
        self.rows = _arrays[f"rows-{self.seed}"]
        self.cohorts = _arrays[f"cohorts-{self.seed}"][: self.rounds].tolist()
        held = _arrays[f"validation-{self.seed}"]
        self.scored = (_images[held], _labels[held]) if self.validate else _test

    def lenet(self):
        layers = [ChannelsLast()] if self.hand_tuned else []
        for convolution in (nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)):
            pool, relu = nn.MaxPool2d(2), nn.ReLU()
            layers += [convolution, *((pool, relu) if self.hand_tuned else (relu, pool))]
        layers += [nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(84, 10))

    def initialize(self, net):
        nn.utils.vector_to_parameters(_arrays[f"weights-{self.seed}"].clone(), net.parameters())

    def shuffled(self, client, generator=None):
        rows = self.rows[client]
        rows = rows[torch.randperm(len(rows), generator=generator)]
        return _images.index_select(0, rows), _labels[rows]


def runs():
    for options in json.loads(sys.argv[2]):
        torch.manual_seed(options["seed"])
        report(0, None)
        yield Run(**options)


def report(number, accuracy):
    print("scored", json.dumps([number, time.time(), accuracy]), flush=True)
