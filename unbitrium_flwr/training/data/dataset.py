"""A decoded classification data set."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Dataset:
    """Inputs and class indices of a training and a test split.

    Images are (rows, channels, height, width). uint8 inputs are divided by 255 when used.
    `train_clients` names each training row's client, where the data come with clients.
    """

    train_inputs: NDArray[Any]
    train_labels: NDArray[np.int64]
    test_inputs: NDArray[Any]
    test_labels: NDArray[np.int64]
    class_names: list[str]
    train_clients: NDArray[np.int64] | None = None

    @classmethod
    def of(
        cls,
        train: tuple[Any, Any],
        test: tuple[Any, Any],
        class_names: list[str] | None = None,
        train_clients: Any = None,
    ) -> "Dataset":
        """Check and convert two (inputs, labels) pairs of arrays or CPU tensors."""
        train_inputs, train_labels = _checked_split("training", *train)
        test_inputs, test_labels = _checked_split("test", *test)
        if train_inputs.shape[1:] != test_inputs.shape[1:]:
            raise ValueError(
                f"training inputs have shape {train_inputs.shape[1:]} "
                f"but test inputs have shape {test_inputs.shape[1:]}"
            )
        num_classes = int(max(train_labels.max(), test_labels.max())) + 1
        limit = MAX_CLASSES if class_names is None else len(class_names)
        if num_classes > limit:
            raise ValueError(f"label {num_classes - 1} is past the last class, {limit - 1}")
        if train_clients is not None:
            if len(train_clients) != len(train_labels):
                raise ValueError(
                    f"{len(train_clients)} client ids for {len(train_labels)} training rows"
                )
            train_clients = np.unique(np.asarray(train_clients), return_inverse=True)[1]
        names = [str(name) for name in class_names or range(num_classes)]
        return cls(train_inputs, train_labels, test_inputs, test_labels, names, train_clients)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays by field name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def fingerprint(self) -> str:
        """Return the SHA-256 of every value, shape and class name."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for name, array in self.arrays().items():
            digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()


def _checked_split(split: str, inputs: Any, labels: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
    inputs, labels = np.asarray(inputs), np.asarray(labels)
    if labels.ndim != 1 or not len(labels) or inputs.shape[:1] != labels.shape or inputs.ndim < 2:
        raise ValueError(
            f"the {split} split needs at least one row and one label a row, "
            f"got inputs of shape {inputs.shape} and labels of shape {labels.shape}"
        )
    if labels.dtype.kind not in "iub" or labels.min() < 0:
        raise ValueError(f"{split} labels must be integer class indices from 0, with none missing")
    if inputs.dtype.kind not in "iuf":
        raise ValueError(f"{split} inputs must be numbers, got dtype {inputs.dtype}")
    if inputs.dtype.kind == "f":
        inputs = inputs.astype(np.float32, copy=False)
        if not np.isfinite(inputs).all():
            raise ValueError(f"{split} inputs hold NaN or infinity")
    return np.ascontiguousarray(inputs), labels.astype(np.int64)
