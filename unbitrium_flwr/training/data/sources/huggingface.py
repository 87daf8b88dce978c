"""Hugging Face image data sets, from the hub or a folder."""

from collections import Counter
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray
from PIL.Image import fromarray

from unbitrium_flwr.training.data.dataset import Dataset, Targets

_SIDE_FOR_MIXED_SIZES = 64
_PROBED_IMAGES = 200


def load_huggingface(name: str, label: str, targets: Targets) -> Dataset:
    """Decode a data set. `label` names the label column where that is not plain."""
    train, test = _splits(name, _load_unreported(name))
    image = _only_column(train, datasets.Image, "image", "keep one image column")
    label = label or _only_column(train, datasets.ClassLabel, "label", f"write hf:{name}#COLUMN")
    if label not in train.features:
        raise ValueError(f"{name} has no column {label!r}, only {train.column_names}")

    values = [split.with_format("arrow")[label] for split in (train, test)]
    if missing := sum(column.null_count for column in values):
        raise ValueError(f"{missing} rows of {name} have no {label!r}")
    labels = np.concatenate([column.to_numpy() for column in values])
    labels, class_names = _classes_or_values(labels, train.features[label], label, targets)

    mode, size = _common_format(train, image)
    pixels = [_decode(split, image, mode, size) for split in (train, test)]
    if any(part.dtype != np.uint8 for part in pixels):
        # Scans seldom fill their range, so the training images say what is white.
        pixels = [_deepened(part) for part in pixels]
        white = np.abs(pixels[0]).max() or 1
        pixels = [part / white for part in pixels]
    return Dataset.of(
        (pixels[0], labels[: len(train)]), (pixels[1], labels[len(train) :]), class_names
    )


def _classes_or_values(
    labels: NDArray[Any], feature: Any, column: str, targets: Targets
) -> tuple[NDArray[Any], list[str] | None]:
    """Return class numbers with the classes' names, or real targets."""
    if isinstance(feature, datasets.ClassLabel):
        return labels, list(feature.names)
    has_fractions = labels.dtype.kind == "f" and (labels % 1 != 0).any()
    if targets == "classes" and has_fractions:
        raise ValueError(
            f'column {column!r} holds real numbers, not classes. Set task = "regression"'
        )
    if targets == "values" or has_fractions:
        if labels.dtype.kind not in "iubf":
            raise ValueError(f"column {column!r} holds no numbers, which a regression needs")
        return labels.astype(np.float32), None
    names, codes = np.unique(labels, return_inverse=True)
    return codes, list(names)


def _load_unreported(name: str) -> Any:
    """Flower's FederatedDataset would report the name, and `datasets` would count the load."""
    counting = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        return datasets.load_dataset(name)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting


def _splits(name: str, splits: Any) -> tuple[Any, Any]:
    """Use the data set's own held-out split if it is labelled, or else every fifth row."""
    if "train" not in splits:
        raise ValueError(f"{name} has no split called train, only {', '.join(splits)}")
    train = splits["train"]
    for split in (splits[key] for key in ("test", "validation", "valid") if key in splits):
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
    grey = all(image.mode in ("1", "L") or _is_deep(image) for image in images)
    size = images[0].size if len(sizes) == 1 else (_SIDE_FOR_MIXED_SIZES, _SIDE_FOR_MIXED_SIZES)
    return "L" if grey else "RGB", size


def _is_deep(image: Any) -> bool:
    """Say whether a pixel has over 8 bits, which Pillow's conversions would clip."""
    return image.mode.startswith(("I", "F"))


def _deepened(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Put bytes on the scale of 16 bits."""
    return pixels * np.float32(257) if pixels.dtype == np.uint8 else pixels


def _decode(split: Any, column: str, mode: str, size: tuple[int, int]) -> NDArray[Any]:
    """Return bytes, or floats on the scale of 16 bits if any image is deeper than bytes."""
    pixels: NDArray[Any] = np.zeros((len(split), len(mode), size[1], size[0]), np.uint8)
    for row, example in enumerate(split.select_columns(column)):
        if _is_deep(image := example[column]):
            pixels, image = _deepened(pixels), fromarray(np.asarray(image, np.float32))
        else:
            image = image.convert(mode)
        decoded = np.atleast_3d(image.resize(size)).transpose(2, 0, 1)
        pixels[row] = decoded if pixels.dtype == np.uint8 else _deepened(decoded)
    return pixels
