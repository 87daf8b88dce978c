"""The five scenarios of the MoDM specification, and the plain Dirichlet, for any classes.

Each is a function of the classes' widths: their numbers of rows, scaled to a mean of 1. The
components together want each class about as often as it occurs, so clients can use all the rows.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from unbitrium_flwr.partitioning.mixture import ALPHA_RANGE, Mixture

Floats = NDArray[np.float64]

_BACKGROUND = 0.1


def _bands(weights: list[float], widths: Floats) -> Floats:
    """Lay the classes end to end, and give each component a stretch as long as its weight."""
    edges = np.cumsum([0, *weights]) * np.count_nonzero(widths)
    covered = np.clip(edges[:, None] - (np.cumsum(widths) - widths), 0, widths)
    return np.diff(covered, axis=0).round(9)


def _bimodal(widths: Floats) -> Mixture:
    """Two equal groups that favour complementary halves of the classes."""
    weights = [0.5, 0.5]
    return Mixture.of(weights, np.maximum(10 * _bands(weights, widths), _BACKGROUND * widths))


def _geographic(widths: Floats) -> Mixture:
    """Four regions, the smaller the more alike. A third of the rows follow a shared prior."""
    weights = [0.4, 0.3, 0.2, 0.1]
    regional = _bands(weights, widths) / np.array(weights)[:, None]
    return Mixture.of(weights, np.array([[0.8], [1.0], [1.2], [1.5]]) * (0.5 * widths + regional))


def _device_type(widths: Floats) -> Mixture:
    """Three kinds of device, by market share: broad, narrower and single-purpose use."""
    weights = [0.6, 0.3, 0.1]
    favoured = _bands(weights, widths) / np.array(weights)[:, None]
    return Mixture.of(weights, np.array([[3.0], [0.5], [0.05]]) * (widths + favoured) / 2)


def _temporal(widths: Floats) -> Mixture:
    """Four periods, over which popularity moves from the first classes to the last."""
    periods = (np.arange(4)[:, None] + 0.5) / 4
    centres = (np.cumsum(widths) - widths / 2) / np.count_nonzero(widths)
    trend = np.exp(-0.5 * ((periods - centres) / 0.2) ** 2)
    # A wide class spans several periods, and its centre alone would give it to the middle ones.
    spread = np.clip(widths - 1, 0, None)
    alphas = 8 * trend / trend.sum(axis=0) * (widths - spread)
    alphas += 8 * _bands([0.25] * 4, widths) * spread / np.maximum(widths, 1)
    return Mixture.of([0.25] * 4, _BACKGROUND * widths + alphas)


def _cross_domain(widths: Floats) -> Mixture:
    """Five domains (natural, urban, medical, sketch, satellite), each with its own classes."""
    weights = [0.2] * 5
    strength = np.array([[4.0], [6.0], [20.0], [8.0], [12.0]])
    return Mixture.of(weights, np.maximum(strength * _bands(weights, widths), _BACKGROUND * widths))


def _dirichlet(alpha: float, widths: Floats) -> Mixture:
    return Mixture.of([1], [np.clip(alpha * widths, *ALPHA_RANGE)])


def _preset(recipe: Callable[[Floats], Mixture], num_classes: int) -> Mixture:
    return replace(recipe(np.ones(num_classes)), recipe=recipe)


def dirichlet(alpha: float) -> Mixture:
    """Return one Dirichlet, whose alphas are `alpha` on average."""
    return replace(Mixture.of([1], [alpha]), recipe=partial(_dirichlet, alpha))


PRESETS: dict[str, Callable[[int], Mixture]] = {
    "bimodal": partial(_preset, _bimodal),
    "geographic": partial(_preset, _geographic),
    "device-type": partial(_preset, _device_type),
    "temporal": partial(_preset, _temporal),
    "cross-domain": partial(_preset, _cross_domain),
}
