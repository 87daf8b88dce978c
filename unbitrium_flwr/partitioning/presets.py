"""The five scenarios of the MoDM specification, for any number of classes.

In each, the components together want about as much of one class as of any other, so clients
can use most of a balanced data set.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.mixture import Mixture

_BACKGROUND = 0.1


def _bands(weights: list[float], num_classes: int) -> NDArray[np.float64]:
    """Give each component a run of classes as wide as its weight: 1 inside, 0 outside."""
    edges = np.cumsum([0, *weights]) * num_classes
    covered = np.clip(edges[:, None] - np.arange(num_classes), 0, 1)
    return np.diff(covered, axis=0).round(9)


def _bimodal(num_classes: int) -> Mixture:
    """Two equal groups that favour complementary halves of the classes."""
    weights = [0.5, 0.5]
    return Mixture.of(weights, np.maximum(10 * _bands(weights, num_classes), _BACKGROUND))


def _geographic(num_classes: int) -> Mixture:
    """Four regions, the smaller the more alike. A third of the rows follow a shared prior."""
    weights = [0.4, 0.3, 0.2, 0.1]
    regional = _bands(weights, num_classes) / np.array(weights)[:, None]
    return Mixture.of(weights, np.array([[0.8], [1.0], [1.2], [1.5]]) * (0.5 + regional))


def _device_type(num_classes: int) -> Mixture:
    """Three kinds of device, by market share: broad, narrower and single-purpose use."""
    weights = [0.6, 0.3, 0.1]
    favoured = _bands(weights, num_classes) / np.array(weights)[:, None]
    return Mixture.of(weights, np.array([[3.0], [0.5], [0.05]]) * (1 + favoured) / 2)


def _temporal(num_classes: int) -> Mixture:
    """Four periods, over which popularity moves from the first classes to the last."""
    periods = (np.arange(4)[:, None] + 0.5) / 4
    trend = np.exp(-0.5 * ((periods - (np.arange(num_classes) + 0.5) / num_classes) / 0.2) ** 2)
    return Mixture.of([0.25] * 4, _BACKGROUND + 8 * trend / trend.sum(axis=0))


def _cross_domain(num_classes: int) -> Mixture:
    """Five domains (natural, urban, medical, sketch, satellite), each with its own classes."""
    weights = [0.2] * 5
    strength = np.array([[4.0], [6.0], [20.0], [8.0], [12.0]])
    return Mixture.of(weights, np.maximum(strength * _bands(weights, num_classes), _BACKGROUND))


PRESETS: dict[str, Callable[[int], Mixture]] = {
    "bimodal": _bimodal,
    "geographic": _geographic,
    "device-type": _device_type,
    "temporal": _temporal,
    "cross-domain": _cross_domain,
}
