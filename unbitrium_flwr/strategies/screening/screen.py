"""Screen a round's replies, in the same pass that measures and averages them.

Flower's own aggregation gets only replies that it can average. A user's own gets every reply
that is neither damaged nor infinite.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real
from zlib import crc32

import numpy as np

from unbitrium_flwr.metrics import DriftSummary, npy
from unbitrium_flwr.metrics.comparison import Comparison, Layer, compare
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.screening import forms
from unbitrium_flwr.strategies.screening.reply import (
    Form,
    Model,
    Reply,
    SentModel,
    by_content,
    held_by_most,
    quoted,
    spelled_out,
    usable,
)

_NUMBERS = (int, float, np.integer, np.floating)
_MAX_WEIGHT = 2**53  # beyond it, floats no longer count examples


@dataclass
class Screened:
    """A round after screening. It holds no client's own drift."""

    replies: list[Reply]  # the accepted ones, in canonical order
    summary: DriftSummary | None = None
    layers: list[Layer] = field(default_factory=list)  # if all replies have one form
    step_norm: float | None = None  # of the mean update, if all began from one model
    average: Model | None = None  # of the layers, if the strategy can use it


def screen_training(
    replies: Sequence[Reply], inner: Inner, measured: Collection[str], edges: Sequence[float]
) -> Screened:
    """Reject what cannot be used, and summarise the drift of the `measured` arrays."""
    strict, average = inner.needs_like_models, inner.uses_average
    _check_weights(replies, inner.weight_key, required=strict)
    _check_needs(replies, inner)
    if not strict:
        _check_other_arrays(replies)
    found = forms.read_forms(replies, strict)
    if strict:
        forms.keep_one_form(found)
    for reply in usable(found):
        forms.align(reply, found[reply])
    ordered = _in_order(replies)
    groups: defaultdict[tuple[SentModel, Form], list[Reply]] = defaultdict(list)
    for reply in ordered:
        groups[reply.sent, found[reply]].append(reply)

    compared, screened = [], Screened([])
    for (sent, form), group in groups.items():
        layers = forms.layers_of(sent, form, group, strict)
        forms.mark_measured(layers, measured if strict or form <= sent.form else (), group)
        comparison = _compare(layers, group, inner, average and len(groups) == 1)
        if comparison is not None:
            compared.append(comparison)
            if len(groups) == 1:
                screened = Screened([], None, layers, comparison.step_norm, comparison.average)
    screened.replies = accepted = usable(ordered)
    if strict and len(groups) > 1 and accepted:  # each client began from a model of its own
        screened.layers = forms.layers_of(SentModel({}), found[accepted[0]], accepted, strict)
        comparison = _compare(screened.layers, accepted, inner, average)
        screened.average = comparison.average if comparison else None
    screened.summary = _summary([c for c in compared if c.layer_means], edges)
    return screened


def screen_evaluation(replies: Sequence[Reply], inner: Inner) -> list[Reply]:
    """Return the evaluation replies that can be weighed, in canonical order."""
    _check_weights(replies, inner.weight_key, required=inner.is_flowers("aggregate_evaluate"))
    return _in_order(replies)


def _check_weights(replies: Sequence[Reply], key: str, required: bool) -> None:
    for reply in replies:
        weight = 1 if reply.weight is None and not required else reply.weight
        sound = isinstance(weight, _NUMBERS) and 0 <= weight <= _MAX_WEIGHT
        reply.weight = float(weight) if sound else 0.0
        if not sound:
            reply.reject(f"{key!r} is missing, negative or not a usable number")


def _check_needs(replies: Sequence[Reply], inner: Inner) -> None:
    """Reject the replies that lack what one of Flower's strategies computes with."""
    usual = held_by_most([[r.weight] for r in usable(replies)]) if inner.accounted else ()
    for reply in replies:
        for key in inner.needed_metrics:
            value = reply.metrics.get(key)
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                reply.reject(f"{key!r} is missing, negative or not finite")
        if inner.selects and not reply.weight:
            reply.reject("its weight is 0")
        if usual and reply.weight not in usual:
            reply.reject("the privacy accountant needs equal weights")


def _check_other_arrays(replies: Sequence[Reply]) -> None:
    for reply in usable(replies):
        for name, data in reply.other_arrays:
            try:
                if not np.isfinite(npy.view(data)).all():
                    reply.reject(f"{quoted(name)} holds NaN or infinite values", diverged=True)
            except npy.NotNumbers:
                continue
            except ValueError as error:
                reply.reject(f"{quoted(name)} is damaged: {error}")


def _compare(
    layers: Sequence[Layer], replies: Sequence[Reply], inner: Inner, average: bool
) -> Comparison | None:
    """Reject values that cannot be used. The result is as if those replies had never come."""
    # A diverged client shows in the first block, so the first pass gives up at once. Later
    # ones go on to the end, so that many broken clients do not cost a pass each.
    give_up = True
    while left := usable(replies):
        models, weights = [r.tensors for r in left], [r.weight for r in left]
        found = compare(layers, models, weights, average, give_up)
        for client, name in found.broken.items():
            left[client].reject(f"{quoted(name)} holds NaN or infinite values", diverged=True)
        for reply, drift in zip(left, () if found.broken else found.drifts, strict=False):
            if not drift <= inner.max_drift:
                reply.reject("its values are too large to aggregate", diverged=True)
        if usable(left) == left:
            return found
        give_up = False
        del found
    return None


def _summary(compared: Sequence[Comparison], edges: Sequence[float]) -> DriftSummary | None:
    if len(compared) == 1:
        (only,) = compared
        return DriftSummary.of(
            only.drifts,
            only.global_norm,
            shares=only.shares,
            step_norm=only.step_norm,
            layers=only.layer_means,
            edges=edges,
        )
    if not compared:
        return None
    drifts = [drift for part in compared for drift in part.drifts]
    norm = sum(part.global_norm * len(part.drifts) / len(drifts) for part in compared)
    return DriftSummary.of(drifts, norm, edges=edges)


def _in_order(replies: Sequence[Reply]) -> list[Reply]:
    """Return the usable replies in an order that depends on their content alone."""

    def rest(reply: Reply) -> str:
        sums = [crc32(data) for _, data in reply.other_arrays]
        return f"{reply.weight!r} {sums} {spelled_out(reply.metrics)}"

    return by_content(usable(replies), lambda reply: reply.tensors, rest)
