"""Keep the noise of Flower's differential-privacy wrappers right, whatever the clients send."""

import statistics as stats
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.selection import VARIANCE
from unbitrium_flwr.strategies.flower.callers import is_called_by
from unbitrium_flwr.strategies.flower.classes import PRIVACY_WRAPPERS, Inner, flower_classes
from unbitrium_flwr.strategies.flower.inbox import Handed
from unbitrium_flwr.strategies.screening import Model, Reply

_LEAST_UPDATE = 1e-15  # whose square float32 still holds
_LEAST_VARIANCE = 1e-5


def refuse_outer_wrapper(inner: Inner) -> None:
    """Raise ValueError inside a privacy wrapper, whose noise would not follow the screening."""
    if is_called_by(flower_classes(inner.api, *PRIVACY_WRAPPERS)):
        raise ValueError(
            "Put the drift strategy around the differential-privacy wrapper, not inside it. From "
            "the inside it would release drift without noise, and weaken the model's noise."
        )


def with_stand_ins(
    handed: Iterable[Handed], replies: Sequence[Reply], start: Model, inner: Inner
) -> Iterator[Handed]:
    """Let each rejected reply count as an update of zero, so that the noise does not tell of it."""
    for one in handed:
        yield one._replace(model=_clippable(one.model, start))
    usual = stats.median_low(reply.weight for reply in replies if not reply.fault)
    metrics = {**one.metrics, **dict.fromkeys(inner.needed_metrics, 0)}
    unmoved = one.model | {
        name: npy.encode(npy.view(start[name]).astype(npy.read_header(data).dtype))
        for name, data in one.model.items()
        if name in start
    }
    unmoved = _clippable(unmoved, start)
    for weight in sorted(reply.weight for reply in replies if reply.fault):
        yield Handed(
            one.like, unmoved, weight if weight and not inner.accounted else usual, metrics
        )


def _clippable(model: Model, start: Model) -> Model:
    """Move one value by a hair if none has moved, since server-side clipping divides by that."""
    pairs = {n: (npy.view(d), npy.view(start.get(n, d))) for n, d in model.items()}
    if not all(np.allclose(a, b, rtol=0, atol=_LEAST_UPDATE) for a, b in pairs.values()):
        return model
    name = max(pairs, key=lambda name: pairs[name][0].size)
    values = pairs[name][0].copy()
    values.flat[0] += max(abs(np.spacing(values.real.flat[0])), 2 * _LEAST_UPDATE)
    return model | {name: npy.encode(values)}


def noise_for(inner: Inner, replies: int) -> AbstractContextManager[None]:
    """Scale the noise to the replies that are averaged; Flower assumes that all have come.

    An accountant has booked the full sample already, and Flower then skips a short round.
    """
    sampled = inner.setting("num_sampled_clients")
    scaled = inner.private and not inner.accounted
    return inner.replacing("num_sampled_clients", min(sampled, replies) if scaled else sampled)


def floor_variances(model: Model, statistics: Mapping[str, str]) -> Model:
    """Raise the variances that noise has made negative."""
    variances = (name for name in model if statistics.get(name) == VARIANCE)
    return model | {
        n: npy.encode(np.maximum(npy.view(model[n]), _LEAST_VARIANCE)) for n in variances
    }
