"""Make the next model from the accepted replies, as the inner strategy would."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.kernel import cast_values
from unbitrium_flwr.metrics.selection import COUNTER, statistics
from unbitrium_flwr.strategies.flower import optimisers, privacy
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.inbox import Handed, Inbox, Metrics
from unbitrium_flwr.strategies.screening import Model, Screened, SentModel
from unbitrium_flwr.strategies.screening.forms import common_dtype

_NO_WEIGHT = "every reply has a weight (number of examples) of 0"


class Aggregate(NamedTuple):
    """The next model, or the `obstacle` to one if it is known."""

    model: Model | None
    metrics: Metrics
    obstacle: str | None = None


def aggregate(
    server_round: int, inner: Inner, inbox: Inbox, screened: Screened, start: SentModel
) -> Aggregate:
    """Aggregate a round that began from the global model `start`."""
    replies, strict = screened.replies, inner.needs_like_models
    weightless = not any(reply.weight for reply in replies)
    if not replies:
        return skip(server_round, inner, inbox, "no client sent a usable reply")
    if strict and weightless:
        return skip(server_round, inner, inbox, _NO_WEIGHT)
    if len(replies) < inner.fewest_replies:
        return skip(server_round, inner, inbox, "the strategy needs more usable replies")
    rest, average = _rest_of(start, screened), screened.average or {}
    plain = inner.plain_average
    kinds = statistics(start.arrays) if rest and not plain else {}
    step = None if plain else optimisers.own_step(inner, rest, average, kinds)
    if plain or step:
        if (metrics := inbox.client_metrics(replies)) is None:
            return Aggregate(None, {}, "the strategy does not accept failures")
        return Aggregate(step(server_round) if step else rest | average, metrics)
    inner.start_momentum(start.arrays)
    if strict:
        return _by_flower(server_round, inner, inbox, screened, rest, kinds)
    try:
        with privacy.noise_for(inner, replies):
            return Aggregate(*inbox.pass_on(server_round, replies))
    except ZeroDivisionError:
        if not weightless:
            raise
        return Aggregate(None, {}, _NO_WEIGHT)


def skip(server_round: int, inner: Inner, inbox: Inbox, obstacle: str | None = None) -> Aggregate:
    """Leave a round out. A privacy accountant is told, since it has booked the round."""
    if inner.accounted:
        inbox.pass_on(server_round, [])
    return Aggregate(None, {}, obstacle)


def _rest_of(start: SentModel, screened: Screened) -> Model:
    """Return the model that the replies update, or nothing if they replace it whole."""
    part = all(
        layer.name in start.arrays and layer.shape == start.arrays[layer.name].shape
        for layer in screened.layers
    )
    return start.tensors if part else {}


def _by_flower(
    server_round: int,
    inner: Inner,
    inbox: Inbox,
    screened: Screened,
    rest: Model,
    kinds: dict[str, str],
) -> Aggregate:
    """Hand one of Flower's strategies whole models, and take back the arrays that it may move."""
    # Neither an optimiser's nor a clipping's norm may count these.
    apart = {
        n for n, kind in kinds.items() if inner.uses_average or (inner.private and kind == COUNTER)
    }
    handed = _whole_models(inner, screened, rest, apart)
    if inner.private:
        handed = privacy.with_stand_ins(handed, inbox.replies, rest, inner)
    with privacy.noise_for(inner, inbox.replies):
        result, metrics = inbox.delegate(server_round, handed)
    if result is None:
        return Aggregate(None, metrics)
    result = dict(
        zip(rest or [layer.name for layer in screened.layers], result.values(), strict=True)
    )
    if inner.private:
        result = privacy.floor_variances(result, kinds)
    model = dict(rest)  # no momentum or noise on what nobody trained
    for layer in screened.layers:
        if layer.name not in apart:
            model[layer.name] = _as_type(result[layer.name], layer.dtype)
        elif screened.average:
            model[layer.name] = screened.average[layer.name]
    return Aggregate(model, metrics)


def _whole_models(
    inner: Inner, screened: Screened, rest: Mapping[str, bytes], apart: set[str]
) -> Iterator[Handed]:
    """Yield models with all arrays, in one order and in types of at least 32 bits.

    Flower's strategies pair arrays by position and compute in the type that they are given,
    which fails on integers and is too coarse in float16.
    """
    replies, names = screened.replies, [layer.name for layer in screened.layers]
    dtypes = {name: npy.read_header(data).dtype for name, data in rest.items()}
    dtypes |= {name: common_dtype(replies, index) for index, name in enumerate(names)}
    dtypes = {n: np.result_type(t, "f4" if t.kind in "fc" else "f8") for n, t in dtypes.items()}

    def whole(tensors: Sequence[bytes]) -> Model:
        own = {name: data for name, data in zip(names, tensors, strict=True) if name not in apart}
        return {name: _as_type(data, dtypes[name]) for name, data in {**rest, **own}.items()}

    if screened.average and inner.needs_only_average:
        yield Handed(replies[0], whole(list(screened.average.values())), 1, {}, replies)
        return
    for reply in replies:
        needed = {key: reply.metrics[key] for key in inner.needed_metrics}
        metrics = needed if inner.flowers_own else reply.metrics
        yield Handed(reply, whole(reply.tensors), reply.weight, metrics, [reply])


def _as_type(data: bytes, dtype: np.dtype) -> bytes:
    values = npy.view(data)
    if values.dtype == dtype:
        return data
    with np.errstate(all="ignore"):
        return npy.encode(cast_values(values, dtype))
