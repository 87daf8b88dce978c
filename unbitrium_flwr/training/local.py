"""The local loop and evaluation, straight from arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from unbitrium_flwr.training.dense import DenseNet
from unbitrium_flwr.training.lenet import LeNet
from unbitrium_flwr.training.proximal import ProximalTerm
from unbitrium_flwr.training.scaffold import ScaffoldCorrection
from unbitrium_flwr.training.settings import LocalSettings
from unbitrium_flwr.training.sgd import SGD

# Rows are converted to float32 in pieces of about this many values, which stay in cache.
_VALUES_AT_ONCE = 200_000
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class Examples:
    """Some rows of a split, which is not copied."""

    inputs: NDArray[Any]
    labels: NDArray[np.int64]
    rows: NDArray[np.integer]

    def tensors(self, rows: NDArray[np.integer], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the inputs and labels of these rows of the split."""
        inputs = torch.from_numpy(self.inputs[rows]).to(device)
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        return inputs, torch.from_numpy(self.labels[rows]).to(device)


@dataclass(frozen=True)
class LocalWork:
    """What a client did in a round."""

    steps: int
    mean_loss: float


def prepare_process() -> None:
    """Make training in this process repeatable, and spare it page faults."""
    # More threads would change the order of sums, and so the results, with the worker's size.
    torch.set_num_threads(1)
    # Once glibc has freed a block this large, it stops handing pages back after every step.
    np.empty(30 * 2**20, np.uint8)


def train(
    model: nn.Module,
    examples: Examples,
    settings: LocalSettings,
    rng: np.random.Generator,
    *,
    batch_size: int,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    correction: ScaffoldCorrection | None = None,
) -> LocalWork:
    """Run SGD on the cross-entropy. `rng` alone decides the order of the batches."""
    model.train()
    device = next(model.parameters()).device
    optimizer = SGD(model.parameters(), settings.lr, momentum, weight_decay)
    proximal = ProximalTerm(model, settings.mu)
    piece = batch_size * max(1, _VALUES_AT_ONCE // (batch_size * examples.inputs[0].size))
    needs_pairs = any(isinstance(module, _BATCH_NORMS) for module in model.modules())
    steps, total_loss = 0, torch.zeros((), device=device)
    with torch.no_grad():
        for _ in range(settings.epochs):
            order = rng.permutation(examples.rows)
            # One example has no batch statistics: it sits this epoch out, or is all there is.
            if needs_pairs and len(order) % batch_size == 1:
                order = order[:-1] if len(order) > 1 else order.repeat(2)
            for start in range(0, len(order), piece):
                inputs, labels = examples.tensors(order[start : start + piece], device)
                for batch in zip(inputs.split(batch_size), labels.split(batch_size), strict=True):
                    total_loss += _backpropagate(model, *batch)
                    proximal.add_to_gradients()
                    if correction is not None:
                        correction.add_to_gradients()
                    optimizer.step()
                    if correction is not None:
                        correction.step(settings.lr)
                    steps += 1
    return LocalWork(steps, total_loss.item() / max(steps, 1))


def _backpropagate(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    if type(model) is DenseNet or (type(model) is LeNet and model.suits(inputs)):
        return model.backpropagate(inputs, labels)
    with torch.enable_grad():
        loss = functional.cross_entropy(model(inputs), labels)
        loss.backward()
    return loss.detach()


def evaluate(model: nn.Module, examples: Examples, batch_size: int) -> tuple[int, list[float]]:
    """Return the number of right answers, and each batch's summed loss."""
    model.eval()
    device = next(model.parameters()).device
    correct, losses = 0, []
    with torch.no_grad():
        for start in range(0, len(examples.rows), batch_size):
            inputs, labels = examples.tensors(examples.rows[start : start + batch_size], device)
            scores = model(inputs)
            correct += int((scores.argmax(1) == labels).sum())
            losses.append(functional.cross_entropy(scores, labels, reduction="sum").item())
    return correct, losses
