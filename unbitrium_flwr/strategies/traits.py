"""What the wrapper needs to know about the strategy inside it.

This is the only module that relies on the class and attribute names of Flower's strategies.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.layout import Layer
from unbitrium_flwr.strategies.reply import Reply, held_by_most, usable

# FedOpt and QFedAvg square updates in float32; an overflow would ruin their state for good.
_MAX_SQUARABLE_DRIFT = 1e15
_MIN_SQUARABLE = 1e-22  # anything smaller squares to 0 in float32


class Traits:
    """Facts about a strategy and those that it wraps in turn.

    Parameters
    ----------
    inner : Strategy
        A strategy of either API.
    fedavg : type
        That API's FedAvg.
    hooks : sequence of str
        The methods through which a subclass changes aggregation, the public one first.
    """

    def __init__(self, inner: Any, fedavg: type, hooks: Sequence[str]) -> None:
        self._chain = [inner]
        for strategy in self._chain:  # grows while it finds strategies held by strategies
            held = [v for v in vars(strategy).values() if hasattr(type(v), hooks[0])]
            self._chain += [v for v in held if not any(v is known for known in self._chain)]
        self._fedavg, self._hooks = fedavg, hooks
        self._classes = {
            cls.__name__
            for strategy in self._chain
            for cls in type(strategy).__mro__
            if _is_flowers(cls)
        }
        if self._has("FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"):
            raise ValueError(
                f"{type(self._chain[-1]).__name__} exchanges XGBoost trees. Drift is a distance "
                "between parameter vectors, which trees lack: use the strategy without the wrapper."
            )
        self.private = any(n.startswith(("DifferentialPrivacy", "DPFedAvg")) for n in self._classes)
        self.raw_float32 = self._has("FedAvgAndroid")
        squares = self._has("FedOpt", "QFedAvg")
        self.max_drift = _MAX_SQUARABLE_DRIFT if squares else sys.float_info.max

    def _has(self, *names: str) -> bool:
        return not self._classes.isdisjoint(names)

    def _method(self, strategy: Any, hook: str) -> Any:
        method = getattr(strategy, hook, None)
        return getattr(method, "__func__", method)

    @property
    def plain_average(self) -> bool:
        """Whether aggregation is FedAvg's own, so that the wrapper's sweep may stand in for it."""
        return all(
            self._method(self._chain[0], hook) is getattr(self._fedavg, hook, None)
            for hook in self._hooks
        )

    @property
    def flowers_own(self) -> bool:
        """Whether no user's code takes part in aggregating models."""
        return all(map(self.is_flowers, self._hooks))

    def is_flowers(self, hook: str) -> bool:
        """Say whether a method is Flower's own in every strategy that has it."""
        return all(_is_flowers(self._method(s, hook)) for s in self._chain if hasattr(s, hook))

    @property
    def fewest_replies(self) -> int:
        """How many replies the strategy needs; the fit API's Bulyan raises an error below it."""
        return 4 * self.setting("num_malicious_clients", 0) + 3 if self._has("Bulyan") else 1

    def setting(self, name: str, default: Any = None) -> Any:
        """Return an attribute of the outermost strategy that has it."""
        return next((getattr(s, name) for s in self._chain if hasattr(s, name)), default)

    @property
    def default_metrics(self) -> bool:
        """Whether the clients' metrics get Flower's own weighted mean."""
        function = self.setting("train_metrics_aggr_fn")
        return _is_flowers(function) and function.__name__ == "aggregate_metricrecords"

    def screen(self, reply: Reply, metrics: Mapping[str, Any]) -> None:
        """Reject a reply that lacks what this strategy reads from it."""
        if self._has("QFedAvg") and (key := self.setting("train_loss_key")):
            loss = metrics.get(key)
            if not (isinstance(loss, Real) and 0 <= float(loss) < math.inf):
                reply.reject(f"{key!r} is missing, negative or not finite")
        for name, key in (
            ("DifferentialPrivacyClientSideAdaptiveClipping", "norm_bit"),
            ("DPFedAvgAdaptive", "dpfedavg_norm_bit"),
        ):
            if self._has(name) and key not in metrics:
                reply.reject(f"{key!r} is missing")
        # These select a few replies, and divide by the weight of those.
        if not reply.weight and self._has("Krum", "MultiKrum", "Bulyan"):
            reply.reject("its weight is 0")

    def screen_for_privacy(self, layers: Sequence[Layer], replies: Sequence[Reply]) -> None:
        """Reject the replies on which a differential-privacy wrapper would raise an error."""
        if not self.private:
            return
        usual = held_by_most([[reply.weight] for reply in usable(replies)])
        clips_here = any("ServerSide" in name for name in self._classes)
        for reply in usable(replies):
            if self.setting("accountant") is not None and usual and reply.weight not in usual:
                reply.reject("the privacy accountant needs equal weights")
            if clips_here and all(map(_unchanged, layers, reply.tensors)):
                reply.reject("its update is zero, which server-side clipping divides by")

    @contextmanager
    def replacing(self, name: str, value: Any) -> Iterator[None]:
        """Give an attribute another value for one call, on whichever strategy holds it."""
        with ExitStack() as restore:
            for strategy in self._chain:
                if name in vars(strategy):
                    restore.callback(setattr, strategy, name, getattr(strategy, name))
                    setattr(strategy, name, value)
            yield

    @contextmanager
    def noise_for_fewer(self, rejected: int) -> Iterator[None]:
        """Scale a DP wrapper's noise to the clients that remain, lest rejections weaken it.

        An accountant has booked the full sample already, and skips a short round by itself.
        """
        with ExitStack() as stack:
            if rejected and self.private and self.setting("accountant") is None:
                remaining = max(1, self.setting("num_sampled_clients") - rejected)
                stack.enter_context(self.replacing("num_sampled_clients", remaining))
            yield


def _unchanged(layer: Layer, data: bytes) -> bool:
    if layer.base is None:
        return False
    return np.allclose(npy.view(data), npy.view(layer.base), rtol=0, atol=_MIN_SQUARABLE)


def _is_flowers(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").startswith("flwr.")
