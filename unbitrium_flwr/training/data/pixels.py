"""Tell pixels from other uint8 inputs, such as one-hot features, which must not be scaled."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.training.data.dataset import Dataset

# Which uint8 inputs are pixels: those that look it, all of them, or none.
Pixels = Literal["auto", "uint8", "none"]


def keep_only_pixels_as_bytes(data: Dataset, pixels: Pixels) -> Dataset:
    """Turn the uint8 inputs that are not pixels into floats."""

    def converted(train: NDArray[Any], test: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        if np.uint8 not in (train.dtype, test.dtype) or pixels == "uint8":
            return train, test
        if pixels == "auto" and train.dtype == test.dtype and _look_like_pixels(train):
            return train, test
        return train.astype(np.float32), test.astype(np.float32)

    train: Any = data.train_inputs
    test: Any = data.test_inputs
    if isinstance(train, dict):
        pairs = {key: converted(train[key], test[key]) for key in train}
        train, test = ({key: pair[side] for key, pair in pairs.items()} for side in (0, 1))
    else:
        train, test = converted(train, test)
    return replace(data, train_inputs=train, test_inputs=test)


def _look_like_pixels(inputs: NDArray[np.uint8]) -> bool:
    """Pixels use a byte's range: somewhere in an image, or in most columns of a flattened one."""
    if inputs.ndim > 2:
        return bool(inputs.max() > 31)
    return inputs.ndim == 2 and bool(np.median(inputs.max(axis=0)) > 127)
