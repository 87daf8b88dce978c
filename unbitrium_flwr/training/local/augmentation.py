"""Change training batches at random."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unbitrium_flwr.training.imports import import_function

Augmentation = Callable[[Any], Any]


def crop(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Shift each image by up to an eighth of its side, 4 of 32 pixels, and fill with zeros."""
    count, _, height, width = _shape("crop", images)
    margin = max(1, round(min(height, width) / 8))
    windows = functional.pad(images, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.from_numpy(rng.integers(2 * margin + 1, size=(2, count)))
    return windows[torch.arange(count), :, top, left]


def flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Mirror each image, left to right, with probability 1/2."""
    mirrored = torch.from_numpy(rng.random((_shape("flip", images)[0], 1, 1, 1)) < 0.5)
    return torch.where(mirrored.to(images.device), images.flip(3), images)


def _shape(name: str, images: Any) -> torch.Size:
    if not isinstance(images, Tensor) or images.ndim != 4:
        raise ValueError(f"augment: {name} needs images of shape (channels, height, width)")
    return images.shape


def build_augmentations(
    names: Sequence[str], code_dir: str, rng: np.random.Generator
) -> list[Augmentation]:
    """Return functions of a batch's inputs. The built-in ones draw from `rng` alone."""
    built_in = {"crop": partial(crop, rng=rng), "flip": partial(flip, rng=rng)}
    return [built_in.get(name) or import_function(name, code_dir) for name in names]
