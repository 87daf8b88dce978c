"""Keep the noise of Flower's differential-privacy wrappers right, whatever the clients send."""

import math
import statistics as stats
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from flwr import serverapp
from flwr.serverapp import exception

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.metrics.selection import VARIANCE
from unbitrium_flwr.strategies.flower.callers import is_called_by, secure_workflow
from unbitrium_flwr.strategies.flower.classes import PRIVACY_WRAPPERS, Inner, flower_classes
from unbitrium_flwr.strategies.flower.inbox import Handed
from unbitrium_flwr.strategies.screening import Model, Reply
from unbitrium_flwr.strategies.screening.reply import usable

_LEAST_UPDATE = 1e-15  # whose square float32 still holds
_LEAST_VARIANCE = 1e-5
_ADAPTIVE = tuple(name for name in PRIVACY_WRAPPERS if "Adaptive" in name)
_SERVER_SIDE = tuple(name for name in PRIVACY_WRAPPERS if "ServerSide" in name)


def refuse_outer_wrapper(inner: Inner) -> None:
    """Raise ValueError inside a privacy wrapper, whose noise would not follow the screening."""
    if is_called_by(flower_classes(inner.api, *PRIVACY_WRAPPERS)):
        raise ValueError(
            "Put the drift strategy around the differential-privacy wrapper, not inside it. From "
            "the inside it would release drift without noise, and weaken the model's noise."
        )


def refuse_server_side_clipping(inner: Inner) -> None:
    """Raise ValueError if the strategy means to clip updates that secure aggregation hides."""
    if inner.has(*_SERVER_SIDE):
        raise ValueError(
            "Under secure aggregation the server can clip only the average, so its noise would "
            "not cover a client. Use a client-side clipping wrapper, and its mod."
        )


def with_stand_ins(
    handed: Iterable[Handed], replies: Sequence[Reply], start: Model, inner: Inner
) -> Iterator[Handed]:
    """Let each rejected reply count as an update of zero, so that the noise does not tell of it."""
    for one in handed:
        yield one._replace(model=_clippable(one.model, start))
    metrics = {**one.metrics, **dict.fromkeys(inner.needed_metrics, 0)}
    unmoved = one.model | {
        name: npy.encode(npy.view(start[name]).astype(npy.read_header(data).dtype))
        for name, data in one.model.items()
        if name in start
    }
    unmoved = _clippable(unmoved, start)
    for weight in _stand_in_weights(replies, inner):
        yield Handed(one.like, unmoved, weight, metrics)


def _stand_in_weights(replies: Sequence[Reply], inner: Inner) -> list[float]:
    usual = stats.median_low(reply.weight for reply in usable(replies))
    weights = sorted(reply.weight for reply in replies if reply.fault)
    return [weight if weight and not inner.accounted else usual for weight in weights]


def _clippable(model: Model, start: Model) -> Model:
    """Move one value by a hair if none has moved, since server-side clipping divides by that."""
    pairs = {n: (npy.view(d), npy.view(start.get(n, d))) for n, d in model.items()}
    if not all(np.allclose(a, b, rtol=0, atol=_LEAST_UPDATE) for a, b in pairs.values()):
        return model
    name = max(pairs, key=lambda name: pairs[name][0].size)
    values = pairs[name][0].copy()
    values.flat[0] += max(abs(np.spacing(values.real.flat[0])), 2 * _LEAST_UPDATE)
    return model | {name: npy.encode(values)}


@contextmanager
def noise_for(inner: Inner, replies: Sequence[Reply]) -> Iterator[None]:
    """Scale the noise to the replies that are averaged; Flower assumes a full, equal sample.

    An accountant has booked the full sample already, and Flower then skips a short round.
    """
    settings: dict[str, float] = {}
    if inner.private and not inner.accounted:
        settings["num_sampled_clients"] = _cohort(inner, replies)
        settings["noise_multiplier"] = inner.setting("noise_multiplier") * extra_noise(
            inner, replies
        )
    if is_adaptive(inner):
        settings["clip_norm_lr"] = 0.0  # See adapt_clipping_norm.
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(inner.replacing(name, value))
        yield


def extra_noise(inner: Inner, replies: Sequence[Reply]) -> float:
    """Return how many times more the heaviest client counts than Flower's noise allows for."""
    if inner.accounted or (inner.has("DPFedAvgFixed") and not secure_workflow()):
        return 1.0  # They see to equal weights.
    weights = [reply.weight for reply in usable(replies)] + _stand_in_weights(replies, inner)
    return max(1.0, _cohort(inner, replies) * max(weights) / (math.fsum(weights) or 1.0))


def deviation(inner: Inner, replies: Sequence[Reply]) -> float:
    """Return the standard deviation of the noise on each of a round's values."""
    multiplier = inner.setting("noise_multiplier") * extra_noise(inner, replies)
    return multiplier * clipping_norm(inner) / _cohort(inner, replies)


def _cohort(inner: Inner, replies: Sequence[Reply]) -> int:
    return min(inner.setting("num_sampled_clients"), len(replies))


def averages(inner: Inner) -> bool:
    """Say whether no strategy of Flower's lets one client do more than its share."""
    return not (inner.optimises or inner.selects or inner.has("FedMedian", "FedTrimmedAvg"))


def is_adaptive(inner: Inner) -> bool:
    """Say whether the clipping norm follows a quantile of the updates."""
    return inner.has(*_ADAPTIVE)


def clipping_norm(inner: Inner) -> float:
    """Return the norm to which updates are clipped."""
    return inner.setting("clipping_norm") or inner.setting("clip_norm")


def adapt_clipping_norm(
    inner: Inner, replies: Sequence[Reply], length: Callable[[Reply], float]
) -> None:
    """Move the norm towards the quantile, as Andrew et al. (2021) do.

    This stands in for Flower's own step in every release. Older ones move the norm away from the
    quantile, and scale a round's noise by the next round's norm; all would count a rejected reply
    as an update that fits.
    """
    wrapper: Any = next(
        s for s in inner.chain if isinstance(s, flower_classes(inner.api, *_ADAPTIVE))
    )
    if inner.has("DifferentialPrivacyServerSideAdaptiveClipping"):
        clipped = [length(reply) > wrapper.clipping_norm for reply in usable(replies)]
    else:
        clipped = [bool(reply.metrics["norm_bit"]) for reply in usable(replies)]
    # Each client adds ±1/2, and a rejected one nothing. The noise is from Flower's own source.
    count = np.random.normal(sum(clipped) - len(clipped) / 2, wrapper.clipped_count_stddev)  # noqa: NPY002
    excess = 0.5 + count / len(replies) - wrapper.target_clipped_quantile
    wrapper.clipping_norm *= math.exp(wrapper.clip_norm_lr * excess)


def noise_multiplier(inner: Inner) -> float:
    """Return the multiplier of the one Gaussian release that a round's model amounts to."""
    model = inner.setting("noise_multiplier")
    count = inner.setting("clipped_count_stddev", inner.setting("clip_count_stddev"))
    return model if count is None else model and count and math.hypot(1 / model, 0.5 / count) ** -1


def book(inner: Inner, multiplier: float) -> bool:
    """Add a release to Flower's accountant, if there is one. Say whether its budget allows it."""
    if inner.accounted:
        accountant, sampled = inner.setting("accountant"), inner.setting("num_sampled_clients")
        event = serverapp.GaussianPrivacyEvent(
            multiplier, sampled, accountant.config.population_size
        )
        if accountant.config.max_epsilon is not None and accountant.would_exceed(event):
            return False
        accountant.compose(event)
    return True


def spent(inner: Inner) -> tuple[float, float]:
    """Return the epsilon and the delta of Flower's accountant."""
    so_far = inner.setting("accountant").get_privacy_spent()
    return so_far.epsilon, so_far.delta


def is_exhaustion(error: BaseException) -> bool:
    """Say whether Flower raised this because the privacy budget is spent."""
    return isinstance(error, flower_classes(exception, "PrivacyBudgetExhausted"))


def floor_variances(model: Model, statistics: Mapping[str, str]) -> Model:
    """Raise the variances that noise has made negative."""
    variances = (name for name in model if statistics.get(name) == VARIANCE)
    return model | {
        n: npy.encode(np.maximum(npy.view(model[n]), _LEAST_VARIANCE)) for n in variances
    }
