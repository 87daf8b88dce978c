"""A policy within bounds, which gives up when steering does not help."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from unbitrium_flwr.control.acceleration import Acceleration
from unbitrium_flwr.control.keys import ConfigKeys, scale_epochs
from unbitrium_flwr.control.policy import Decision, Policy, Signal
from unbitrium_flwr.control.table_policy import TablePolicy

_DISCARDS_TO_SUSPECT_CLIENTS = 3
_LARGEST_LR_TIMES_MU = 0.5  # At 1 the proximal step overshoots, and at 2 it diverges.


@dataclass(frozen=True)
class ControlState:
    """All that a controller remembers."""

    decision: Decision = field(default_factory=Decision)
    discards: int = 0  # since training last recovered
    first_discarded_drift: float | None = None
    gave_up: bool = False
    ignored: bool = False


@dataclass(frozen=True)
class DriftController:
    """Rescue a run that goes wrong, and leave any other alone. Give it to a drift strategy.

    `DriftController.auto()` also wins back the accuracy that skewed clients cost.
    It holds settings only, so one controller can serve many strategies.

    Parameters
    ----------
    policy : Policy
        `TablePolicy()` by default; `TablePolicy("mu")` and the like use one lever.
    min_lr_scale : float
        The lowest factor on the learning rate. Neither it nor the epochs ever exceed the user's.
    min_epochs : int
        The fewest local epochs.
    max_mu : float
        The highest mu. It also stays below 0.5 / lr.
    max_discards : int
        After this many discarded rounds without a recovery, rounds are kept again or the
        run is stopped.
    keys : ConfigKeys
        The names under which the settings reach the clients.
    allow_dp : bool
        Around a differential-privacy wrapper, steer by the clients' exact drift and loss, although
        that voids its guarantee. By default only the noised global models are used.
    acceleration : Acceleration, optional
        Look-ahead momentum and averaging on the server.

    Examples
    --------
    >>> controller = DriftController()
    >>> state = controller.update(ControlState(), Signal(drift=2.0, harm=2.0), confirmed=True)
    >>> controller.changes(state, {"lr": 0.4, "local-epochs": 5}, mu_key="proximal-mu")
    {'lr': 0.1}
    """

    policy: Policy = field(default_factory=TablePolicy)
    _: KW_ONLY
    min_lr_scale: float = 1e-4
    min_epochs: int = 1
    max_mu: float = 10.0
    max_discards: int = 6
    keys: ConfigKeys = field(default_factory=ConfigKeys)
    allow_dp: bool = False
    acceleration: Acceleration | None = None

    @classmethod
    def auto(cls, **options: Any) -> DriftController:
        """Return a controller that also speeds up and steadies training, on the server alone."""
        return cls(acceleration=Acceleration(), **options)

    def __post_init__(self) -> None:
        if not callable(self.policy) or isinstance(self.policy, type):
            raise TypeError(f"policy must be a function or a policy instance, got {self.policy!r}")
        limits = {
            "min_lr_scale": (0 < self.min_lr_scale <= 1, "above 0 and at most 1"),
            "min_epochs": (isinstance(self.min_epochs, int) and self.min_epochs >= 1, "1 or more"),
            "max_mu": (0 <= self.max_mu < math.inf, "finite and 0 or more"),
            "max_discards": (0 <= self.max_discards < math.inf, "finite and 0 or more"),
        }
        for name, (holds, limit) in limits.items():
            if not holds:
                raise ValueError(f"{name} must be {limit}, got {getattr(self, name)!r}")

    def update(
        self, state: ControlState, signal: Signal, confirmed: bool, recovered: bool = True
    ) -> ControlState:
        """Return the state after a round.

        `confirmed`: most clients said that they used the settings. `recovered`: the round began
        from a model that is beyond suspicion, and newer than the last discarded round.
        """
        decision = self._bounded(self.policy(signal, state.decision), signal)
        if not decision.discard:
            return ControlState(decision) if recovered else replace(state, decision=decision)
        if state.gave_up:
            return state
        drift = signal.harm or signal.drift
        first = state.first_discarded_drift or drift
        # Clients may obey without saying so; then their drift falls.
        unmoved = drift > 0.7 * first and math.isfinite(drift)
        if state.discards >= _DISCARDS_TO_SUSPECT_CLIENTS and not confirmed and unmoved:
            return ControlState(gave_up=True, ignored=True)
        unchanged = self._in_effect(decision, signal) == self._in_effect(state.decision, signal)
        if state.discards >= self.max_discards or (unchanged and state.discards):
            return ControlState(replace(decision, discard=False), gave_up=True)
        return ControlState(decision, state.discards + 1, first if math.isfinite(first) else None)

    def changes(
        self, state: ControlState, config: Mapping[str, Any], mu_key: str, lr: float | None = None
    ) -> dict[str, float]:
        """Return the entries to put into a client's config. `lr` stands in if it has none."""
        decision, keys, changes = state.decision, self.keys, {}
        if decision.lr_scale != 1:
            key = keys.lr if keys.lr in config else keys.lr_scale
            changes[key] = float(config.get(key, 1.0)) * decision.lr_scale
        if decision.epochs_scale != 1 and keys.epochs in config:
            changes[keys.epochs] = scale_epochs(int(config[keys.epochs]), decision.epochs_scale)
        elif decision.epochs_scale != 1:
            changes[keys.epochs_scale] = decision.epochs_scale
        if decision.mu is not None:
            changes[mu_key] = _stable(decision, float(config.get(keys.lr, lr or 0.0)))
        return changes

    def _bounded(self, decision: Decision, signal: Signal) -> Decision:
        if not isinstance(decision, Decision):
            raise TypeError(f"a policy must return a Decision, got {decision!r}")
        if any(math.isnan(value or 0) for value in decision.settings):
            raise ValueError(f"the policy returned NaN: {decision}")
        fewest = self.min_epochs / signal.epochs if signal.epochs else self.min_lr_scale
        highest_mu = max(self.max_mu, signal.mu)
        bounded = replace(
            decision,
            lr_scale=float(min(max(decision.lr_scale, self.min_lr_scale), 1)),
            epochs_scale=float(min(max(decision.epochs_scale, fewest), 1)),
            mu=None if decision.mu is None else float(min(max(decision.mu, 0), highest_mu)),
        )
        return bounded if bounded.mu is None else replace(bounded, mu=_stable(bounded, signal.lr))

    def _in_effect(self, decision: Decision, signal: Signal) -> tuple[float | None, ...]:
        epochs = signal.epochs and scale_epochs(signal.epochs, decision.epochs_scale)
        return decision.lr_scale, epochs or decision.epochs_scale, decision.mu


def _stable(decision: Decision, own_lr: float | None) -> float:
    mu = decision.mu or 0.0
    return min(mu, _LARGEST_LR_TIMES_MU / (own_lr * decision.lr_scale)) if own_lr else mu
