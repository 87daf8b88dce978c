"""A task holds the loss and the metrics."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from unbitrium_flwr.training.data.dataset import Targets

Array = NDArray[Any]


class Task:
    """Subclass this, and write `loss`.

    Attributes
    ----------
    targets
        What the labels are: "classes", real "values", or "auto" to take them as they come.
    score, higher_is_better
        The metric that arms are tuned and compared by.
    """

    targets: Targets = "auto"
    score = "loss"
    higher_is_better = False

    def prepare(self, train_labels: Array) -> None:
        """Look at all training labels, once, before anything else."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a batch's mean loss."""
        raise ValueError(f"the task {type(self).__name__} needs a method loss(outputs, labels)")

    def predict(self, outputs: Tensor) -> Tensor:
        """Return what metrics need of a batch's outputs, with a row for each example."""
        return outputs

    def metrics(self, labels: Array, predictions: Array) -> dict[str, float]:
        """Score the predictions for a whole split."""
        return {}


class Classification(Task):
    """Cross-entropy and accuracy, from one output for each class."""

    targets: Targets = "classes"
    score = "accuracy"
    higher_is_better = True

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        from torch.nn import functional

        return functional.cross_entropy(outputs, labels)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def metrics(self, labels: Array, predictions: Array) -> dict[str, float]:
        return {"accuracy": float(np.mean(predictions == labels))}


class Regression(Task):
    """Squared error. The model predicts standardised targets, so no rate depends on their unit.

    Predictions and metrics are in the targets' own unit.
    """

    targets: Targets = "values"
    score = "rmse"

    def prepare(self, train_labels: Array) -> None:
        self.mean = np.array(train_labels.mean(0, dtype=float), np.float32)
        spread = np.array(train_labels.std(0, dtype=float), np.float32)
        self.std = np.where(spread > 0, spread, np.float32(1))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        targets = (labels - labels.new_tensor(self.mean)) / labels.new_tensor(self.std)
        return (self._shaped(outputs) - targets).square().mean()

    def predict(self, outputs: Tensor) -> Tensor:
        return self._shaped(outputs) * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)

    def metrics(self, labels: Array, predictions: Array) -> dict[str, float]:
        error = np.mean((predictions.astype(float) - labels) ** 2)
        variance = np.mean(labels.var(0, dtype=float))
        return {"rmse": error**0.5} | ({"r2": 1 - error / variance} if variance else {})

    def _shaped(self, outputs: Tensor) -> Tensor:
        if outputs.numel() != len(outputs) * self.mean.size:
            raise ValueError(
                f"a target has {self.mean.size} value(s), but the model's outputs have shape "
                f"{tuple(outputs.shape)}"
            )
        return outputs.reshape(-1, *self.mean.shape)
