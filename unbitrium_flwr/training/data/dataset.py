"""A decoded data set."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.labels import encode_labels
from unbitrium_flwr.training.data.strata import Strata, bin_targets

MAX_CLASSES = 100_000

Inputs = NDArray[Any] | dict[str, NDArray[Any]]
# What a task takes labels for. With "auto", integers from 0 up are classes.
Targets = Literal["classes", "values", "auto"]


@dataclass(frozen=True)
class Dataset:
    """Inputs and labels of a training and a test split. Build one with `Dataset.of`.

    Attributes
    ----------
    train_inputs, test_inputs
        An array with a row for each example, or a dict of such arrays. Images are
        (rows, channels, height, width). In what `load_dataset` returns, uint8 stands for pixels,
        to be divided by 255 when used. Other integers, such as token ids, are never scaled.
    train_labels, test_labels
        int64 class indices or, without `class_names`, float32 or int64 targets of any shape.
    class_names
        Empty unless the labels are classes.
    train_clients, test_clients
        Each row's client, as a position in `client_names`, where the data come with clients.
    feature_names
        What each input stands for, where the data come from a table.
    """

    train_inputs: Inputs
    train_labels: NDArray[Any]
    test_inputs: Inputs
    test_labels: NDArray[Any]
    class_names: list[str]
    train_clients: NDArray[np.int64] | None = None
    test_clients: NDArray[np.int64] | None = None
    client_names: list[str] | None = None
    feature_names: list[str] | None = None

    @classmethod
    def of(
        cls,
        train: tuple[Any, Any],
        test: tuple[Any, Any],
        class_names: list[str] | None = None,
        train_clients: Any = None,
        test_clients: Any = None,
        *,
        targets: Targets = "auto",
    ) -> Dataset:
        """Check and convert two (inputs, labels) pairs of arrays or CPU tensors.

        Clients are given by any ids, one for each row.
        """
        train_inputs, train_labels = _checked_split("training", *train)
        test_inputs, test_labels = _checked_split("test", *test)
        for what, ours, theirs in (
            ("inputs", row_shape(train_inputs), row_shape(test_inputs)),
            ("labels", train_labels.shape[1:], test_labels.shape[1:]),
        ):
            if ours != theirs:
                raise ValueError(
                    f"training {what} have shape {ours} but test {what} have shape {theirs}"
                )
        data = cls(train_inputs, train_labels, test_inputs, test_labels, [])
        if class_names is not None:
            data = data._with_classes(class_names)
        return data.with_targets(targets)._with_clients(train_clients, test_clients)

    def with_targets(self, targets: Targets) -> Dataset:
        """Return the data with the labels that a task needs, or refuse."""
        if targets == "values":
            return replace(
                self,
                train_labels=self.train_labels.astype(np.float32, copy=False),
                test_labels=self.test_labels.astype(np.float32, copy=False),
                class_names=[],
            )
        if self.class_names or (targets == "auto" and not self._labels_are_indices()):
            return self
        return self._with_classes(None)

    @property
    def input_shape(self) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
        """The shape of one example's input."""
        return row_shape(self.train_inputs)

    @cached_property
    def num_outputs(self) -> int:
        """The number of classes, of values in a target, or of tokens that targets draw on."""
        if self.class_names:
            return len(self.class_names)
        if self.train_labels.dtype.kind == "f":
            return math.prod(self.train_labels.shape[1:])
        return int(max(self.train_labels.max(), self.test_labels.max())) + 1

    @cached_property
    def strata(self) -> Strata:
        """What clients are skewed by: the classes, or else bins of the targets."""
        if self.class_names:
            return Strata(self.train_labels, self.test_labels, self.class_names)
        return bin_targets(self.train_labels, self.test_labels)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays by field name; those of a dict as "field.key"."""
        arrays: dict[str, NDArray[Any]] = {}
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            if isinstance(value, dict):
                arrays |= {f"{name}.{key}": array for key, array in value.items()}
            elif isinstance(value, np.ndarray):
                arrays[name] = value
        return arrays

    def fingerprint(self) -> str:
        """Return the SHA-256 of every value, shape and class name."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for name, array in self.arrays().items():
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def _labels_are_indices(self) -> bool:
        return all(
            labels.ndim == 1 and labels.dtype.kind == "i" and labels.min() >= 0
            for labels in (self.train_labels, self.test_labels)
        )

    def _with_classes(self, names: list[str] | None) -> Dataset:
        if self.train_labels.dtype.kind == "f":
            raise ValueError(
                "the labels are real numbers, and classes must be integer class indices. "
                'Convert them, or set task = "regression"'
            )
        if not self._labels_are_indices():
            raise ValueError(
                "labels must be integer class indices from 0, one label a row, with none missing"
            )
        if self.num_outputs > (limit := MAX_CLASSES if names is None else len(names)):
            raise ValueError(
                f"label {self.num_outputs - 1} is past the last class, {limit - 1}"
                + (". Give a regression's targets as floats" if names is None else "")
            )
        return replace(self, class_names=[str(name) for name in names or range(self.num_outputs)])

    def _with_clients(self, train_ids: Any, test_ids: Any) -> Dataset:
        if train_ids is None:
            if test_ids is not None:
                raise ValueError("test_clients needs train_clients")
            return self
        train = _encode_clients("training", train_ids, len(self.train_labels))
        data = replace(self, train_clients=train[0], client_names=train[1])
        if test_ids is None:
            return data
        codes, names = _encode_clients("test", test_ids, len(self.test_labels))
        place = {name: number for number, name in enumerate(train[1])}
        # A client that has only test rows, such as a held-out site, is none of the federation's.
        return replace(data, test_clients=np.array([place.get(name, -1) for name in names])[codes])


def row_shape(inputs: Inputs) -> tuple[int, ...] | dict[str, tuple[int, ...]]:
    """Return the shape of one row of an array, or of each array in a dict."""
    if isinstance(inputs, dict):
        return {key: array.shape[1:] for key, array in inputs.items()}
    return inputs.shape[1:]


def _encode_clients(split: str, ids: Any, num_rows: int) -> tuple[NDArray[np.int64], list[str]]:
    if len(ids) != num_rows:
        raise ValueError(f"{len(ids)} client ids for {num_rows} {split} rows")
    clients = encode_labels(ids)
    if clients.unlabelled:
        raise ValueError(
            f"{clients.unlabelled:,} {split} rows have no client id (the first is row "
            f"{clients.codes.argmax()}). Give them one, or leave them out"
        )
    return clients.codes.astype(np.int64), list(clients.names)


def _checked_split(split: str, inputs: Any, labels: Any) -> tuple[Inputs, NDArray[Any]]:
    labels = np.asarray(labels)
    if labels.dtype.kind not in "iubf":
        raise ValueError(
            f"{split} labels must be class indices or real numbers, got dtype {labels.dtype}"
        )
    # Several flags in a row are the targets of a multi-label loss, which takes floats.
    is_real = labels.dtype.kind == "f" or (labels.dtype.kind == "b" and labels.ndim > 1)
    labels = _finite(f"{split} labels", labels) if is_real else labels.astype(np.int64, order="C")

    def checked(what: str, values: Any, least_axes: int) -> NDArray[Any]:
        array = np.asarray(values)
        if array.ndim < least_axes or not labels.size or array.shape[:1] != labels.shape[:1]:
            raise ValueError(
                f"the {split} split needs at least one row and one label a row, "
                f"got {what} of shape {array.shape} and labels of shape {labels.shape}"
            )
        if array.dtype.kind not in "iubf":
            raise ValueError(f"{split} {what} must be numbers, got dtype {array.dtype}")
        if array.dtype.kind in "iu":
            return np.ascontiguousarray(array)
        return _finite(f"{split} {what}", array)

    if not isinstance(inputs, Mapping):
        return checked("inputs", inputs, 2), labels
    if not inputs or not all(isinstance(key, str) for key in inputs):
        raise ValueError(f"a dict of {split} inputs needs names as keys, got {list(inputs)}")
    return {key: checked(f"inputs {key!r}", value, 1) for key, value in inputs.items()}, labels


def _finite(what: str, array: NDArray[Any]) -> NDArray[np.float32]:
    array = array.astype(np.float32, order="C", copy=False)
    if not np.isfinite(array).all():
        raise ValueError(f"{what} hold NaN or infinity")
    return array
