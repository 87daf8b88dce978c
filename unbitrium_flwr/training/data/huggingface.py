"""Hugging Face image data sets, from the hub or a folder, through flwr-datasets."""

from collections import Counter
from typing import Any

import datasets
import numpy as np
from flwr_datasets import FederatedDataset
from numpy.typing import NDArray

from unbitrium_flwr.training.data.dataset import Dataset

_SIDE_FOR_MIXED_SIZES = 64
_PROBED_IMAGES = 200


def load_huggingface(name: str, label: str = "") -> Dataset:
    """Decode a data set. `label` names the label column where that is not plain."""
    federated = FederatedDataset(dataset=name, partitioners={}, shuffle=False)
    train, test = _splits(federated)
    image = _only_column(train, datasets.Image, "image", "keep one image column")
    label = label or _only_column(train, datasets.ClassLabel, "label", f"write hf:{name}#COLUMN")
    if label not in train.features:
        raise ValueError(f"{name} has no column {label!r}, only {train.column_names}")

    values = [split.with_format("arrow")[label] for split in (train, test)]
    if missing := sum(column.null_count for column in values):
        raise ValueError(f"{missing} rows of {name} have no {label!r}")
    labels = np.concatenate([column.to_numpy() for column in values])
    if isinstance(train.features[label], datasets.ClassLabel):
        class_names = train.features[label].names
    else:
        class_names, labels = np.unique(labels, return_inverse=True)

    mode, size = _common_format(train, image)
    return Dataset.of(
        (_decode(train, image, mode, size), labels[: len(train)]),
        (_decode(test, image, mode, size), labels[len(train) :]),
        list(class_names),
    )


def _splits(federated: FederatedDataset) -> tuple[Any, Any]:
    """Use the data set's own held-out split if it is labelled, or else every fifth row."""
    train = federated.load_split("train")
    for name in ("test", "validation", "valid"):
        try:
            split = federated.load_split(name)
        except ValueError:
            continue
        class_columns = _columns(split, datasets.ClassLabel)
        hidden = (split.with_format("arrow")[0][c][0].as_py() in (None, -1) for c in class_columns)
        if not any(hidden):
            return train, split
    held_out = np.arange(len(train)) % 5 == 0
    return train.select(np.flatnonzero(~held_out)), train.select(np.flatnonzero(held_out))


def _columns(split: Any, kind: type) -> list[str]:
    return [name for name, feature in split.features.items() if isinstance(feature, kind)]


def _only_column(split: Any, kind: type, usual_name: str, remedy: str) -> str:
    if usual_name in split.features:
        return usual_name
    columns = _columns(split, kind)
    if len(columns) != 1:
        raise ValueError(f"cannot tell the {usual_name} column in {split.column_names}: {remedy}")
    return columns[0]


def _common_format(split: Any, column: str) -> tuple[str, tuple[int, int]]:
    rows = np.unique(np.linspace(0, len(split) - 1, _PROBED_IMAGES).astype(int))
    images = split.select_columns(column)[rows.tolist()][column]
    sizes = Counter(image.size for image in images)
    grey = all(image.mode in ("1", "L") for image in images)
    size = images[0].size if len(sizes) == 1 else (_SIDE_FOR_MIXED_SIZES, _SIDE_FOR_MIXED_SIZES)
    return "L" if grey else "RGB", size


def _decode(split: Any, column: str, mode: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    pixels = np.empty((len(split), len(mode), size[1], size[0]), np.uint8)
    for row, example in enumerate(split.select_columns(column)):
        image = example[column].convert(mode).resize(size)
        pixels[row] = np.atleast_3d(image).transpose(2, 0, 1)
    return pixels
