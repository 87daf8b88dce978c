"""Further scores, built in or the user's own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unbitrium_flwr._signature import signature
from unbitrium_flwr.training.imports import import_function
from unbitrium_flwr.training.tasks.task import Array


def _class_counts(labels: Array, predictions: Array) -> tuple[Array, Array, Array]:
    size = max(labels.max(), predictions.max()) + 1
    right = labels[labels == predictions]
    true, predicted, hits = (np.bincount(x, minlength=size) for x in (labels, predictions, right))
    return true, predicted, hits


def macro_f1(labels: Array, predictions: Array) -> float:
    """Return the mean F1 of the classes that occur or are predicted."""
    true, predicted, hits = _class_counts(labels, predictions)
    seen = true + predicted > 0
    return float(np.mean(2 * hits[seen] / (true + predicted)[seen]))


def balanced_accuracy(labels: Array, predictions: Array) -> float:
    """Return the mean recall of the classes that occur."""
    true, _, hits = _class_counts(labels, predictions)
    return float(np.mean(hits[true > 0] / true[true > 0]))


def auc(labels: Array, outputs: Array) -> float:
    """Return the mean area under the ROC curve of each class against the rest."""
    logs = outputs - np.logaddexp.reduce(outputs.astype(float), axis=1, keepdims=True)
    classes, areas = np.unique(labels), []
    if len(classes) < 2 or not np.isfinite(logs).all():
        return np.nan
    for label in classes:
        members, others = logs[labels == label, label], np.sort(logs[labels != label, label])
        beaten = np.searchsorted(others, members) + np.searchsorted(others, members, "right")
        areas.append(beaten.mean() / 2 / len(others))
    return float(np.mean(areas))


def mae(labels: Array, predictions: Array) -> float:
    """Return the mean absolute error."""
    return float(np.mean(np.abs(predictions.astype(float) - labels)))


CLASS_METRICS = {"macro-f1": macro_f1, "balanced-accuracy": balanced_accuracy, "auc": auc}
METRICS = {**CLASS_METRICS, "mae": mae}


@dataclass(frozen=True)
class Metric:
    """A column, and its function of the labels and the predictions or the raw outputs."""

    name: str
    function: Callable[[Array, Array], float]

    @classmethod
    def named(cls, name: str, code_dir: str) -> Metric:
        """Find a built-in metric, or the user's `module:function`."""
        if name in METRICS:
            return cls(name, METRICS[name])
        return cls(name.partition(":")[2], import_function(name, code_dir))

    @property
    def takes_outputs(self) -> bool:
        """Whether the function asks for the model's raw outputs, by its argument's name."""
        return "outputs" in signature(self.function).parameters
