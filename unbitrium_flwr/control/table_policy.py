"""The default policy. docs/control.md gives it as a table."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from unbitrium_flwr.control.policy import Decision, Signal
from unbitrium_flwr.metrics import Severity

LEVERS = ("lr", "epochs", "mu")
_GENTLE_MU = 0.01
_USUAL_CUT = 4
_FORGETTING = 1.02  # by which the rate may come nearer to one that failed, in a calm round
_FALLEN = 0.7
_HUGE = 1e300  # JSON has no infinity
# As shares of a band's lower edge. A rate that has failed once does harm well below High,
# and nearing it again is safe only well inside Low.
_EASE_OFF_AT, _CALM_BELOW = 0.6, 0.7
_FASTEST_RECOVERY = 1.5


@dataclass(frozen=True)
class TablePolicy:
    """Leave a run alone until harm shows; then go back, and steer by the severity table.

    Without "lr" among the levers, the table drives the others from the first round on.

    Parameters
    ----------
    levers : collection of "lr", "epochs" and "mu"
        What the policy may change.

    Examples
    --------
    >>> TablePolicy()(Signal(drift=3.0), Decision()).is_neutral
    True
    >>> decision = TablePolicy()(Signal(drift=0.2, harm=3.0), Decision())
    >>> decision.discard, decision.lr_scale
    (True, 0.25)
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
        drift = max(signal.drift, signal.harm)
        mild = drift < severe and not signal.harm
        cut = 2 if mild else _USUAL_CUT if drift < 10 * severe else 2 * _USUAL_CUT
        if "lr" in self.levers and (signal.harm or (drift >= high and _fails_again(drift, last))):
            return self._cut_rate(signal, last, cut)
        forgetting = _FORGETTING if drift < _CALM_BELOW * moderate else 1.0
        ceiling = min(1.0, last.memory.get("ceiling", 1.0) * forgetting)
        memory = {"drift": min(drift, _HUGE), "ceiling": ceiling}
        kept = replace(last, discard=bool(signal.harm), memory=memory)
        if signal.harm or drift >= high:
            return kept if "lr" in self.levers else self._hold_back(signal, kept, cut)
        if kept.lr_scale < 1:
            eased = kept.lr_scale * _towards(_EASE_OFF_AT * high, drift)
            kept = replace(kept, lr_scale=min(ceiling, eased))
        if signal.severity is Severity.MODERATE:
            return self._steady(signal, kept)
        return self._recover(signal, kept, _towards(_CALM_BELOW * moderate, drift))

    def _cut_rate(self, signal: Signal, last: Decision, cut: int) -> Decision:
        failures = last.memory.get("failures", 0) + 1
        drift = min(signal.harm or signal.drift, _HUGE)
        ceiling = last.lr_scale / min(cut, _USUAL_CUT)  # A deeper cut is only a precaution.
        memory = {"failures": failures, "drift": drift, "cut": cut, "ceiling": ceiling}
        decision = replace(last, discard=True, lr_scale=last.lr_scale / cut, memory=memory)
        # Only a lower rate cures one that is too high; the other levers cost accuracy.
        return decision if failures < 3 else self._hold_back(signal, decision, cut)

    def _hold_back(self, signal: Signal, decision: Decision, cut: int) -> Decision:
        if "epochs" in self.levers:
            decision = replace(decision, epochs_scale=decision.epochs_scale / 2)
        if "mu" in self.levers:
            raised = (decision.mu or signal.mu) * 2 * cut
            decision = replace(decision, mu=max(raised, _GENTLE_MU * cut))
        return decision

    def _steady(self, signal: Signal, decision: Decision) -> Decision:
        if decision.is_neutral and set(self.levers) != {"mu"}:
            return decision
        if "mu" in self.levers and (decision.mu or signal.mu) < _GENTLE_MU:
            return replace(decision, mu=_GENTLE_MU)
        return decision

    def _recover(self, signal: Signal, decision: Decision, growth: float) -> Decision:
        mu = (decision.mu or 0.0) / 2
        return replace(
            decision,
            epochs_scale=min(1.0, decision.epochs_scale * max(growth, 1.1)),
            mu=mu if mu >= _GENTLE_MU and mu > signal.mu else None,
        )


def _towards(goal: float, drift: float) -> float:
    """Return the factor on a lever that brings drift down to a goal at once, or slowly up to it."""
    room = goal / drift if drift else math.inf
    return min(room, room ** (1 / 3), _FASTEST_RECOVERY)


def _fails_again(drift: float, last: Decision) -> bool:
    """Say whether High drift is a relapse. It can be only after the rate has done harm."""
    if last.lr_scale == 1:
        return False
    change = drift / (last.memory.get("drift") or drift)
    if not last.discard:
        return change > 1
    # Stable training drifts in proportion to the rate, however small the model that it began from.
    return not 0.5 / last.memory.get("cut", 1) <= change <= _FALLEN
