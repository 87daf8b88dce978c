"""Turn rows of a split into the tensors that a model takes."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unbitrium_flwr.training.data.dataset import Inputs

Tensors = Tensor | dict[str, Tensor]
Rows = NDArray[np.integer]

# Rows are converted in pieces of about this many values: a CPU keeps them in cache, and a GPU
# is spared an upload for each step.
_VALUES_ON_CPU, _VALUES_ON_GPU = 200_000, 50_000_000


@dataclass(frozen=True)
class Examples:
    """Some rows of a split, which is not copied. `tokens` keeps integer inputs as integers."""

    inputs: Inputs
    labels: NDArray[Any]
    rows: Rows
    tokens: bool = False

    def tensors(self, rows: Rows, device: torch.device | str) -> tuple[Tensors, Tensor]:
        """Return the inputs and labels of these rows of the split."""
        tokens = self.tokens or isinstance(self.inputs, dict)
        inputs = _each(self.inputs, lambda array: _converted(array[rows], device, tokens))
        return inputs, torch.from_numpy(self.labels[rows]).to(device)

    def batches(
        self, rows: Rows, size: int, device: torch.device
    ) -> Iterator[tuple[Tensors, Tensor]]:
        """Yield these rows in their order."""
        arrays = self.inputs.values() if isinstance(self.inputs, dict) else [self.inputs]
        most = _VALUES_ON_CPU if device.type == "cpu" else _VALUES_ON_GPU
        piece = size * max(1, most // (size * sum(array[0].size for array in arrays)))
        for start in range(0, len(rows), piece):
            inputs, labels = self.tensors(rows[start : start + piece], device)
            if isinstance(inputs, dict):
                parts = zip(*(tensor.split(size) for tensor in inputs.values()), strict=True)
                split: Any = [dict(zip(inputs, part, strict=True)) for part in parts]
            else:
                split = inputs.split(size)
            yield from zip(split, labels.split(size), strict=True)


def _each(inputs: Inputs, convert: Callable[[NDArray[Any]], Tensor]) -> Tensors:
    if isinstance(inputs, dict):
        return {key: convert(array) for key, array in inputs.items()}
    return convert(inputs)


def _converted(array: NDArray[Any], device: torch.device | str, tokens: bool) -> Tensor:
    if array.dtype == np.uint8:
        return torch.from_numpy(array).to(device).float().div_(255)
    if array.dtype.kind in "iu":
        array = array.astype(np.int64 if tokens else np.float32, copy=False)
    return torch.from_numpy(array).to(device)


current_examples: ContextVar[Examples] = ContextVar("current_examples")


def client_data() -> tuple[Tensors, Tensor]:
    """In a ClientApp that is an arm of a study, return this client's training inputs and labels."""
    if (examples := current_examples.get(None)) is None:
        raise RuntimeError('client_data() works only in a ClientApp that `client = "..."` names')
    return examples.tensors(examples.rows, "cpu")
