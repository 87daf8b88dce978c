"""The default policy. docs/control.md gives it as a table, and the evidence for it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from unbitrium_flwr.control.policy import Decision, Signal
from unbitrium_flwr.metrics import Severity

LEVERS = ("lr", "epochs", "mu")
_GENTLE_MU = 0.01
_MANY_DIVERGED = 0.4
# As shares of a band's lower edge. A rate that has failed once does harm well below High,
# and raising it again is safe only well inside Low.
_EASE_OFF_AT, _RECOVER_BELOW = 0.6, 0.7
_FASTEST_RECOVERY = 1.5


@dataclass(frozen=True)
class TablePolicy:
    """Leave a run alone until a round is High or Severe; then discard it and hold back.

    Parameters
    ----------
    levers : collection of "lr", "epochs" and "mu"
        What the policy may change.

    Examples
    --------
    >>> decision = TablePolicy()(Signal(drift=0.7), Decision())
    >>> decision.discard, decision.lr_scale
    (True, 0.5)
    """

    levers: Collection[str] = LEVERS

    def __post_init__(self) -> None:
        levers = (self.levers,) if isinstance(self.levers, str) else tuple(self.levers)
        if not levers or not set(levers) <= set(LEVERS):
            raise ValueError(f"levers must be some of {LEVERS}, got {self.levers!r}")
        object.__setattr__(self, "levers", levers)

    def __call__(self, signal: Signal, last: Decision) -> Decision:
        """Decide on a round."""
        _, moderate, high, severe = signal.edges
        drift = signal.drift
        many_diverged = signal.diverged_share >= _MANY_DIVERGED and drift >= moderate
        if many_diverged or (signal.collapsed and "lr" in self.levers):
            drift = max(drift, severe)
        if drift >= high:
            cut = 2 if drift < severe else 4 if drift < 10 * severe else 8
            return self._hold_back(signal, last, cut)
        kept = replace(last, discard=False, memory={})
        if signal.severity is Severity.MODERATE:
            return self._steady(signal, kept)
        growth = (_RECOVER_BELOW * moderate / drift) ** (1 / 3) if drift else _FASTEST_RECOVERY
        return self._recover(signal, kept, min(max(growth, 1.0), _FASTEST_RECOVERY))

    def _hold_back(self, signal: Signal, last: Decision, cut: int) -> Decision:
        failures = last.memory.get("failures", 0) + 1
        decision = replace(last, discard=True, memory={"failures": failures})
        if "lr" in self.levers:
            decision = replace(decision, lr_scale=last.lr_scale / cut)
            # Only a lower rate cures one that is too high; the others cost accuracy.
            if failures < 3:
                return decision
        if "epochs" in self.levers:
            decision = replace(decision, epochs_scale=last.epochs_scale / 2)
        if "mu" in self.levers:
            raised = (last.mu or signal.mu) * 2 * cut
            decision = replace(decision, mu=max(raised, _GENTLE_MU * cut))
        return decision

    def _steady(self, signal: Signal, decision: Decision) -> Decision:
        if decision.is_neutral and set(self.levers) != {"mu"}:
            return decision
        if "mu" in self.levers and (decision.mu or signal.mu) < _GENTLE_MU:
            decision = replace(decision, mu=_GENTLE_MU)
        if decision.lr_scale < 1:
            easing = min(1.0, _EASE_OFF_AT * signal.edges[2] / signal.drift)
            decision = replace(decision, lr_scale=decision.lr_scale * easing)
        return decision

    def _recover(self, signal: Signal, decision: Decision, growth: float) -> Decision:
        mu = (decision.mu or 0.0) / 2
        return replace(
            decision,
            lr_scale=min(1.0, decision.lr_scale * growth),
            epochs_scale=min(1.0, decision.epochs_scale * max(growth, 1.1)),
            mu=mu if mu >= _GENTLE_MU and mu > signal.mu else None,
        )
