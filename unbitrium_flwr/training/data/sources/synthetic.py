"""Synthetic(alpha, beta) from the FedProx paper (Li et al., MLSys 2020)."""

import math

import numpy as np

from unbitrium_flwr.training.data.dataset import Dataset

_FEATURES = 60
_CLASSES = 10
_TRAIN_SHARE = 0.9


def parse_synthetic(name: str) -> tuple[float, float] | None:
    """Return (alpha, beta), or None for the IID variant."""
    if name == "synthetic:iid":
        return None
    try:
        alpha, beta = map(float, name.removeprefix("synthetic:").split(","))
    except ValueError:
        alpha = beta = math.nan
    if not (0 <= alpha < math.inf and 0 <= beta < math.inf):
        raise ValueError(
            f"{name!r} should be synthetic:iid, or two numbers from 0 up as in synthetic:1,1"
        )
    return alpha, beta


def generate_synthetic(spread: tuple[float, float] | None, num_clients: int, seed: int) -> Dataset:
    """Give each client its own linear labelling rule (alpha) and input mean (beta)."""
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(4, 2, num_clients).astype(np.int64) + 50
    deviations = np.arange(1, _FEATURES + 1) ** -0.6
    rule, centre = rng.normal(size=(_FEATURES + 1, _CLASSES)), np.zeros(_FEATURES)
    inputs, labels = [], []
    for size in sizes:
        if spread is not None:
            rule = rng.normal(rng.normal(0, spread[0]), 1, rule.shape)
            centre = rng.normal(rng.normal(0, spread[1]), 1, _FEATURES)
        rows = rng.normal(centre, deviations, (size, _FEATURES))
        inputs.append(rows.astype(np.float32))
        labels.append((rows @ rule[:-1] + rule[-1]).argmax(axis=1))
    all_inputs, all_labels = np.concatenate(inputs), np.concatenate(labels)
    train = np.concatenate([np.arange(size) < int(size * _TRAIN_SHARE) for size in sizes])
    return Dataset.of(
        (all_inputs[train], all_labels[train]),
        (all_inputs[~train], all_labels[~train]),
        [str(label) for label in range(_CLASSES)],
        np.repeat(np.arange(num_clients), sizes)[train],
    )
