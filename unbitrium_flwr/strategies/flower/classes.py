"""What the wrapper knows about the strategy inside it.

This module and `privacy` are the only ones that rely on the attributes of Flower's strategies.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
from flwr.common import ndarrays_to_parameters

PRIVACY_WRAPPERS = (
    "DifferentialPrivacyServerSideFixedClipping",
    "DifferentialPrivacyServerSideAdaptiveClipping",
    "DifferentialPrivacyClientSideFixedClipping",
    "DifferentialPrivacyClientSideAdaptiveClipping",
    "DPFedAvgFixed",
)
_ADAPTIVE_OPTIMISERS = ("FedAdam", "FedYogi", "FedAdagrad")
# They square updates in float32, and an overflow would ruin their state for good.
_MAX_SQUARABLE_DRIFT = 1e15


def flower_classes(api: ModuleType, *names: str) -> tuple[type, ...]:
    """Return those of the named classes that this API has in the installed release."""
    return tuple(getattr(api, name) for name in names if hasattr(api, name))


class Inner:
    """Facts about a strategy of either API, and about those that it holds in turn.

    Attributes
    ----------
    private : bool
        One of them is a differential-privacy wrapper.
    optimises : bool
        One of them is a server optimiser of Flower's.
    selects : bool
        One of them picks a few replies, and divides by the weight of those.
    needed_metrics : list of str
        The clients' metrics that they compute with.
    """

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self.fit_api = isinstance(strategy, flwr.server.strategy.Strategy)
        self.api: ModuleType = flwr.server.strategy if self.fit_api else flwr.serverapp.strategy
        self._hooks = ("aggregate_train", "_check_and_log_replies")
        if self.fit_api:
            self._hooks = ("aggregate_fit",) * 2
        self.chain = [strategy]
        for holder in self.chain:  # grows while it finds strategies held by strategies
            held = [v for v in vars(holder).values() if isinstance(v, self.api.Strategy)]
            self.chain += [v for v in held if not any(v is known for known in self.chain)]
        bases = {base for strategy in self.chain for base in type(strategy).__mro__}
        self._classes = {b.__name__ for b in bases if getattr(self.api, b.__name__, None) is b}
        if self.has("FedXgbBagging", "FedXgbCyclic", "FedXgbNnAvg"):
            raise ValueError(
                f"{type(self.chain[-1]).__name__} exchanges XGBoost trees. Drift is a distance "
                "between parameter vectors, which trees lack: use the strategy without the wrapper."
            )
        self.private = self.has(*PRIVACY_WRAPPERS)
        self.accounted = self.private and self.setting("accountant") is not None
        self.optimises = self.has(*_ADAPTIVE_OPTIMISERS, "QFedAvg") or (
            self.has("FedAvgM") and self.setting("server_opt")
        )
        self.selects = self.has("Krum", "MultiKrum", "Bulyan")
        self.raw_float32 = self.has("FedAvgAndroid")
        squares = self.has(*_ADAPTIVE_OPTIMISERS, "QFedAvg")
        self.max_drift = _MAX_SQUARABLE_DRIFT if squares else sys.float_info.max
        self.weight_key: str = self.setting(
            "weighted_by_key", "num_examples" if self.fit_api else "num-examples"
        )
        needs = {
            "QFedAvg": self.setting("train_loss_key"),
            "DifferentialPrivacyClientSideAdaptiveClipping": "norm_bit",
            "DPFedAvgAdaptive": "dpfedavg_norm_bit",
        }
        self.needed_metrics = [key for name, key in needs.items() if key and self.has(name)]

    @property
    def name(self) -> str:
        """The strategies' classes, from the outside in."""
        names = [type(strategy).__name__ for strategy in self.chain]
        return "(".join(names) + ")" * (len(names) - 1) + " with an accountant" * self.accounted

    def has(self, *names: str) -> bool:
        """Say whether any of the strategies is an instance of one of Flower's named classes."""
        return not self._classes.isdisjoint(names)

    def setting(self, name: str, default: Any = None) -> Any:
        """Return an attribute of the outermost strategy that has it."""
        return next((getattr(s, name) for s in self.chain if hasattr(s, name)), default)

    def is_flowers(self, hook: str) -> bool:
        """Say whether a method is Flower's own in every strategy that has it."""
        return all(_is_flowers(_method(s, hook)) for s in self.chain if hasattr(s, hook))

    @property
    def flowers_own(self) -> bool:
        """Whether no user's code takes part in aggregating models."""
        return all(map(self.is_flowers, self._hooks))

    @property
    def plain_average(self) -> bool:
        """Whether aggregation is FedAvg's own, so that the kernel's average may stand in for it."""
        fedavg = self.api.FedAvg
        return all(_method(self.strategy, h) is getattr(fedavg, h, None) for h in self._hooks)

    @property
    def needs_like_models(self) -> bool:
        """Whether the replies go to Flower's code first, which needs whole models of one form."""
        outermost = _is_flowers(_method(self.strategy, self._hooks[0]))
        return self.flowers_own or (outermost and self.private)

    @property
    def uses_average(self) -> bool:
        """Whether the plain average is the result, or a part of it."""
        return self.plain_average or (self.flowers_own and self.optimises and not self.private)

    @property
    def needs_only_average(self) -> bool:
        """Whether one reply that holds the average gives the same result as all the replies."""
        return self.uses_average and not self.has("QFedAvg")

    @property
    def fewest_replies(self) -> int:
        """How many replies the strategy needs; the fit API's Bulyan raises an error below it."""
        return 4 * self.setting("num_malicious_clients", 0) + 3 if self.has("Bulyan") else 1

    def own_function(self, setting: str) -> Any:
        """Return the user's function for the clients' metrics, or None for Flower's default."""
        function = self.setting(setting)
        is_default = _is_flowers(function) and function.__name__ == "aggregate_metricrecords"
        return None if is_default else function

    @contextmanager
    def replacing(self, name: str, value: Any) -> Iterator[None]:
        """Give an attribute another value for one call, on whichever strategy holds it."""
        with ExitStack() as restore:
            for strategy in self.chain:
                if name in vars(strategy):
                    restore.callback(setattr, strategy, name, getattr(strategy, name))
                    setattr(strategy, name, value)
            yield

    def restart_optimiser(self, model: Mapping[str, np.ndarray]) -> None:
        """Make a server optimiser of Flower's begin anew from an earlier model."""
        for strategy in self.chain:
            if isinstance(strategy, flower_classes(self.api, *_ADAPTIVE_OPTIMISERS)):
                vars(strategy).update(m_t=None, v_t=None)
                if self.fit_api:
                    vars(strategy).update(current_weights=list(model.values()))
            elif isinstance(strategy, self.api.FedAvgM):
                strategy.momentum_vector = None
                if self.fit_api:
                    strategy.initial_parameters = ndarrays_to_parameters(list(model.values()))
                else:
                    strategy.current_arrays = None

    def start_momentum(self, model: Mapping[str, np.ndarray]) -> None:
        """Give the fit API's FedAvgM the momentum that it expects from a first round."""
        for strategy in self.chain if self.fit_api else ():
            if isinstance(strategy, self.api.FedAvgM) and strategy.momentum_vector is None:
                strategy.momentum_vector = [np.zeros((), np.float32)] * len(model)


def _method(strategy: Any, hook: str) -> Any:
    method = getattr(strategy, hook, None)
    return getattr(method, "__func__", method)


def _is_flowers(code: object) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] == "flwr"
