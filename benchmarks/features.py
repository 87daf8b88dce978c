"""Time the smaller features beside what people would use in their place.

Usage: python benchmarks/features.py
"""

import logging
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from commands import timed
from flwr.app import RecordDict
from timing import best_times
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from unbitrium_flwr.results.files import write_records
from unbitrium_flwr.training import LocalSettings, ProximalTerm
from unbitrium_flwr.training.local import loop
from unbitrium_flwr.training.local.examples import Examples
from unbitrium_flwr.training.local.optimizers import build_optimizer
from unbitrium_flwr.training.models import build_model
from unbitrium_flwr.training.records import to_record
from unbitrium_flwr.training.tasks import Classification

# The shape of an input, the batch size, and the batches in an epoch.
MODELS = {
    "logistic": ((60,), 10, 100),
    "mlp": ((1, 28, 28), 32, 50),
    "lenet": ((1, 28, 28), 32, 20),
    "resnet18": ((3, 32, 32), 32, 2),
}


def proximal_term(name):
    """The term alone, through autograd and through the helper."""
    model = build_model(name, MODELS[name][0], 10)
    start, proximal = [p.detach().clone() for p in model.parameters()], ProximalTerm(model, 0.1)

    def in_the_loss():
        pairs = zip(model.parameters(), start, strict=True)
        (0.05 * sum((now - then).square().sum() for now, then in pairs)).backward()

    return in_the_loss, proximal.add_to_gradients


def local_epoch(name):
    """A DataLoader over tensors with torch.optim, and the app's loop, on the same model."""
    shape, batch, batches = MODELS[name]
    inputs, labels = torch.rand(batch * batches, *shape), torch.randint(10, (batch * batches,))
    model, rng = build_model(name, shape, 10), np.random.default_rng(0)
    examples = Examples(inputs.numpy(), labels.numpy(), np.arange(len(labels)))

    def usual():
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        for x, y in DataLoader(TensorDataset(inputs, labels), batch, shuffle=True):
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    def ours():
        optimizer = build_optimizer("sgd", list(model.parameters()), 1e-3)
        client = loop.Client(
            model, Classification(), optimizer, LocalSettings(1e-3, 1, 0), examples
        )
        loop.train(client, rng, batch)

    return usual, ours


def checkpoint(name, path):
    """From the strategy's ArrayRecord to the disk."""
    arrays = to_record(build_model(name, MODELS[name][0], 10).state_dict())

    def usual():
        with path.open("wb") as file:
            torch.save(arrays.to_torch_state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    return usual, partial(write_records, path, RecordDict({"model": arrays}))


def cases(folder):
    for name in MODELS:
        yield f"Proximal term, {name}", "In the loss", proximal_term(name)
    for name in MODELS:
        yield f"Local epoch, {name}", "DataLoader, torch.optim", local_epoch(name)
    for name in ("lenet", "resnet18"):
        yield f"Checkpoint, {name}", "torch.save", checkpoint(name, folder / name)
    stock = "from flwr.serverapp.strategy import FedAvg"
    for code in ("import unbitrium_flwr", f"{stock}; from unbitrium_flwr import DriftStrategy"):
        pair = [partial(timed, sys.executable, "-c", text) for text in (stock, code)]
        yield f"`{code.rpartition('; ')[2]}`", "Flower's FedAvg", pair
    yield (
        "`--help`",
        "`flwr --help`",
        [partial(timed, c, "--help") for c in ("flwr", "unbitrium-flwr")],
    )


def main():
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    print("| Feature | Beside | Theirs (ms) | Ours (ms) | Speed-up |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for feature, beside, pair in cases(Path(folder)):
            theirs, ours = (seconds * 1e3 for seconds in best_times(pair))
            print(
                f"| {feature} | {beside} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
