"""The one local loop, and evaluation."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from flwr.app import MetricRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor, nn

from unbitrium_flwr.training.local.augmentation import Augmentation
from unbitrium_flwr.training.local.examples import Examples, Rows, Tensors
from unbitrium_flwr.training.local.optimizers import Optimizer
from unbitrium_flwr.training.local.rule import ClientRule
from unbitrium_flwr.training.models.calling import call_model
from unbitrium_flwr.training.proximal import ProximalTerm
from unbitrium_flwr.training.records import to_record, to_tensors
from unbitrium_flwr.training.seeding import drawing_aside
from unbitrium_flwr.training.settings import LocalSettings
from unbitrium_flwr.training.step_hooks import add_into_gradients
from unbitrium_flwr.training.tasks import Task

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass
class Batch:
    """A step's examples, after augmentation, with the model's outputs and the loss so far."""

    inputs: Tensors
    labels: Tensor
    outputs: Any = None
    loss: Any = None


@dataclass(eq=False)
class Client:
    """One client in one round, as a `ClientRule` sees it.

    Attributes
    ----------
    model, task, optimizer
    settings
        The round's `lr`, `epochs` and `mu`, after any controller.
    id, round
    message
        The content of the server's message.
    metrics
        Numbers for the server. Their weighted means become columns of the results.
    steps
        How many steps have been taken.
    """

    model: nn.Module
    task: Task
    optimizer: Optimizer
    settings: LocalSettings
    examples: Examples
    rules: Sequence[ClientRule] = ()
    id: int = 0
    round: int = 1
    momentum: float = 0.0
    bfloat16: bool = False
    message: RecordDict = field(default_factory=RecordDict)
    state: RecordDict = field(default_factory=RecordDict)
    reply: RecordDict = field(default_factory=RecordDict)
    metrics: MetricRecord = field(default_factory=MetricRecord)
    steps: int = 0

    def __post_init__(self) -> None:
        self.weights: dict[str, Tensor] = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self.device = next(iter(self.weights.values())).device
        self._side_passes = itertools.count(1)
        # Rules may look at this late, when the weights have moved.
        copied = self.weights if self.rules else {}
        self.start = {name: weight.detach().clone() for name, weight in copied.items()}

    @cached_property
    def labels(self) -> Tensor:
        """The labels of all the client's training rows."""
        return torch.from_numpy(self.examples.labels[self.examples.rows]).to(self.device)

    def kept(self, name: str) -> dict[str, Tensor] | None:
        """Return what the client kept under this name in an earlier round."""
        return self._tensors(self.state, name) if name in self.state else None

    def keep(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Keep a copy of the tensors for the client's later rounds."""
        self.state[name] = to_record(tensors)

    def received(self, name: str) -> dict[str, Tensor]:
        """Return further arrays that the server sent."""
        if name not in self.message:
            raise ValueError(f"the server sent no {name!r}, only {list(self.message)}")
        return self._tensors(self.message, name)

    def send(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Send further arrays to the server."""
        self.reply[name] = to_record(tensors)

    def add_to_gradients(self, terms: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Add scale * term to the gradient of each weight that is named."""
        add_into_gradients([self.weights[name] for name in terms], list(terms.values()), scale)

    def outputs(self, inputs: Tensors, weights: Mapping[str, Tensor] | None = None) -> Any:
        """Run the model. A pass with other weights leaves its statistics and dropout alone."""
        if weights is None:
            return call_model(self.model, inputs, bfloat16=self.bfloat16)
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        with drawing_aside(self.device, next(self._side_passes)):
            return call_model(self.model, inputs, {**buffers, **weights}, bfloat16=self.bfloat16)

    def backward(self, batch: Batch) -> Tensor:
        """Replace the gradients by those at the present weights, and return the task's loss."""
        self.optimizer.zero_grad()
        with torch.enable_grad():
            batch.outputs = self.outputs(batch.inputs)
            batch.loss = task_loss = self.task.loss(batch.outputs, batch.labels)
            for rule in self.rules:
                batch.loss = rule.loss(self, batch)
                if not isinstance(batch.loss, Tensor):
                    raise ValueError(f"{type(rule).__name__}.loss must return a tensor")
            batch.loss.backward()
        return task_loss.detach()

    def _tensors(self, records: RecordDict, name: str) -> dict[str, Tensor]:
        return to_tensors(records.array_records[name], self.device)


def prepare_process() -> None:
    """Make training in this process repeatable, and spare it page faults."""
    # More threads would change the order of sums, and so the results, with the worker's size.
    torch.set_num_threads(1)
    # Once glibc has freed a block this large, it stops handing pages back after every step.
    np.empty(30 * 2**20, np.uint8)


@torch.no_grad()
def train(
    client: Client,
    rng: np.random.Generator,
    batch_size: int,
    augmentations: Sequence[Augmentation] = (),
) -> float:
    """Train for a round, and return the task's mean loss. `rng` decides the batches."""
    rules, total_loss = client.rules, torch.zeros((), device=client.device)
    for rule in rules:
        rule.begin(client)
    proximal = ProximalTerm(client.model, client.settings.mu)
    for order in _epochs(client, rng, batch_size):
        for inputs, labels in client.examples.batches(order, batch_size, client.device):
            for augment in augmentations:
                inputs = augment(inputs)
            total_loss += client.backward(batch := Batch(inputs, labels))
            for rule in rules:
                rule.after_backward(client, batch)
            proximal.add_to_gradients()
            for rule in rules:
                rule.before_step(client)
            client.optimizer.step()
            client.steps += 1
            for rule in rules:
                rule.after_step(client)
    for rule in rules:
        rule.end(client)
    return total_loss.item() / max(client.steps, 1)


def _epochs(client: Client, rng: np.random.Generator, batch_size: int) -> Iterator[Rows]:
    needs_pairs = any(isinstance(m, _BATCH_NORMS) and m.training for m in client.model.modules())
    for _ in range(client.settings.epochs):
        order = rng.permutation(client.examples.rows)
        # One example has no batch statistics: it sits this epoch out, or is all there is.
        if needs_pairs and len(order) % batch_size == 1:
            order = order[:-1] if len(order) > 1 else order.repeat(2)
        yield order


@torch.no_grad()
def evaluate(
    model: nn.Module,
    task: Task,
    examples: Examples,
    batch_size: int,
    wanted: Sequence[str],
    *,
    bfloat16: bool = False,
) -> dict[str, NDArray[Any]]:
    """Return each batch's summed "losses", and the "predictions" and "outputs" if wanted."""
    device = next(model.parameters()).device
    found: dict[str, list[Tensor]] = {name: [] for name in ("losses", *wanted)}
    for inputs, labels in examples.batches(examples.rows, batch_size, device):
        outputs = call_model(model, inputs, bfloat16=bfloat16)
        found["losses"].append(task.loss(outputs, labels).reshape(1) * len(labels))
        if "predictions" in found:
            found["predictions"].append(task.predict(outputs))
        if "outputs" in found:
            found["outputs"].append(outputs)
    return {name: torch.cat(parts).numpy(force=True) for name, parts in found.items()}
