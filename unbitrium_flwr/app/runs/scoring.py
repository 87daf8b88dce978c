"""From the model's predictions to a round's scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from unbitrium_flwr.app.clients import Clients
from unbitrium_flwr.app.job import Job
from unbitrium_flwr.app.runs.federation import Rows
from unbitrium_flwr.training.data.cache import open_shared
from unbitrium_flwr.training.tasks import Classification, Regression, Task
from unbitrium_flwr.training.tasks.metrics import Metric
from unbitrium_flwr.training.tasks.task import Array

_WORST_SHARE = 0.1
_BATCH = 250


class Scorer:
    """Scores the test split, each client's part of it, and the validation rows."""

    def __init__(self, job: Job, clients: Clients, validation: Rows) -> None:
        self._data, self._validation = open_shared(job.data_fingerprint), validation
        self.task = job.task(self._data)
        self._metrics = [Metric.named(name, job.host.code_dir) for name in job.settings.metrics]
        self._clients = clients
        # Outputs for each token or pixel could exhaust the memory in larger batches than train.
        self.batch_size = _BATCH if self._data.train_labels.ndim == 1 else job.settings.batch_size
        self._names = {
            "round",
            "seconds",
            "loss",
            self.task.score,
            "r2",
            *(m.name for m in self._metrics),
        }
        owners = self._data.test_clients if job.settings.split == "natural" else None
        # Where whole clients are held out for the test, none of those that train has test rows.
        self._own_test_rows = owners if owners is not None and owners.max() >= 0 else None
        if self._own_test_rows is None:
            self._test_groups, groups = self._data.strata.test, len(self._data.strata.names)
            self._tested = np.bincount(self._test_groups, minlength=groups)
            counts = clients.label_counts(self._data) * (self._tested > 0)
            self._scored = counts.sum(1) > 0
            self._shares = counts[self._scored] / counts[self._scored].sum(1, keepdims=True)

    @property
    def sizes(self) -> dict[str, int]:
        """The number of rows to score, by split."""
        return {"test": len(self._data.test_labels), "validation": len(self._validation)}

    @property
    def wanted(self) -> list[str]:
        """What the metrics need of the model."""
        needs = {"outputs" if m.takes_outputs else "predictions" for m in self._metrics}
        if type(self.task).metrics is not Task.metrics:
            needs.add("predictions")
        return sorted(needs)

    def may_report(self, name: str) -> bool:
        """Say whether a column of this name belongs to the scores."""
        return name in self._names or name.startswith("validation-")

    def scores(self, found: Mapping[str, Mapping[str, Array]]) -> dict[str, float]:
        """Score what workers found on each split."""
        labels = self._data.test_labels
        scores = self.of_split(labels, found["test"])
        if isinstance(self.task, Classification | Regression):
            scores |= self._of_clients(labels, found["test"]["predictions"])
        if "validation" in found:
            held = self.of_split(self._data.train_labels[self._validation], found["validation"])
            scores |= {f"validation-{name}": score for name, score in held.items()}
        return scores

    def of_split(self, labels: Array, found: Mapping[str, Array]) -> dict[str, float]:
        """Return the task's metrics, the loss, and the further metrics."""
        with np.errstate(all="ignore"):
            # Metrics of others refuse what a diverged model predicts, and would end the study.
            sound = {name: values for name, values in found.items() if np.isfinite(values).all()}
            scores: dict[str, Any] = {}
            if "predictions" in sound:
                scores |= self.task.metrics(labels, found["predictions"])
            scores["loss"] = found["losses"].sum(dtype=float) / len(labels)
            for metric in self._metrics:
                if (
                    given := sound.get("outputs" if metric.takes_outputs else "predictions")
                ) is not None:
                    scores[metric.name] = metric.function(labels, given)
        return {name: _number(name, score) for name, score in scores.items()}

    def description(self) -> dict[str, Any]:
        """Return what a reader of the results needs to know about the score."""
        task, train, test = self.task, self._data.train_labels, self._data.test_labels
        about: dict[str, Any] = {"score": task.score, "higher-is-better": task.higher_is_better}
        if isinstance(task, Classification) and task.score == "accuracy":
            about["constant-score"] = float(np.mean(test == np.bincount(train).argmax()))
        elif isinstance(task, Regression):
            about |= {"target-mean": task.mean.tolist(), "target-std": task.std.tolist()}
            if task.score == "rmse":
                about["constant-score"] = float(
                    np.mean((test - task.mean.astype(float)) ** 2) ** 0.5
                )
        return about | ({"validation-rows": len(self._validation)} if len(self._validation) else {})

    def _of_clients(self, labels: Array, predictions: Array) -> dict[str, float]:
        with np.errstate(all="ignore"):
            if isinstance(self.task, Classification):
                name, (by_client, scored) = "accuracy", self._client_means(predictions == labels)
                worst_first = np.sort(by_client)
            else:
                errors = ((predictions.astype(float) - labels) ** 2).reshape(len(labels), -1)
                name, (squared, scored) = "rmse", self._client_means(errors.mean(1))
                by_client = np.sqrt(squared)
                worst_first = np.sort(by_client)[::-1]
        if not len(by_client):
            return {}
        worst = worst_first[: math.ceil(_WORST_SHARE * len(by_client) - 1e-9)]
        scores = {f"client-{name}": by_client.mean(), f"worst-10-{name}": worst.mean()}
        if self._clients.components is not None:
            components = self._clients.components[scored]
            for cluster in np.unique(components):
                scores[f"cluster-{cluster}-{name}"] = by_client[components == cluster].mean()
        return {name: float(score) for name, score in scores.items()}

    def _client_means(self, by_row: Array) -> tuple[Array, Array]:
        """Average over a client's own test rows, or else over all, weighted to its labels."""
        if (owners := self._own_test_rows) is None:
            sums = np.bincount(self._test_groups, by_row, len(self._tested))
            return (self._shares * (sums / np.maximum(self._tested, 1))).sum(1), self._scored
        known, size = owners >= 0, len(self._clients.rows)
        counts = np.bincount(owners[known], minlength=size)
        sums = np.bincount(owners[known], by_row[known], size)
        return sums[counts > 0] / counts[counts > 0], counts > 0


def _number(name: str, score: Any) -> float:
    try:
        return float(score)
    except TypeError, ValueError:
        raise ValueError(f"the metric {name} must be one number, got {score!r}") from None
