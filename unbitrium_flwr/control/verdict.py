"""What becomes of a round: the steps for harm, the controller and the pace, chained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from unbitrium_flwr.control.acceleration import Pace
from unbitrium_flwr.control.controller import ControlState, DriftController
from unbitrium_flwr.control.harm import CRIPPLED, Finding, Move, Suspicion, assess
from unbitrium_flwr.control.policy import Decision, Signal

_STRIKES_TO_STOP = 3


class Fate(Enum):
    """What happens to a round's result."""

    KEPT = auto()
    WITHHELD = auto()  # training goes on from it, but users get the last good model
    DISCARDED = auto()
    UNDONE = auto()  # training goes back to the last good model
    STOPPED = auto()


@dataclass(frozen=True)
class Memory:
    """All that the decisions remember, as numbers."""

    suspicion: Suspicion = field(default_factory=Suspicion)
    control: ControlState = field(default_factory=ControlState)
    pace: Pace = field(default_factory=Pace)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Memory:
        """Undo `dataclasses.asdict` and a trip through JSON."""
        suspicion, control = values["suspicion"], values["control"]
        return cls(
            Suspicion(**{**suspicion, "moving": tuple(suspicion.get("moving", ()))}),
            ControlState(**{**control, "decision": Decision(**control["decision"])}),
            Pace(**values["pace"]),
        )


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A round's aggregates.

    Attributes
    ----------
    signal : Signal
        Its drift is NaN where no mean over several clients may be used.
    alone : bool
        The round had one usable reply, so the model's step is that client's own drift.
    confirmed : bool
        Most clients said that they used their settings.
    move : Move or None
        None if there is no result to compare with the model that was sent.
    agreement, plain, noise
        As `Acceleration.step` takes them.
    """

    signal: Signal
    alone: bool = False
    confirmed: bool = False
    move: Move | None = None
    agreement: float | None = None
    plain: bool | None = None
    noise: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """A round's fate, and the grounds for it. `signal` is what the policy saw, if it was asked."""

    fate: Fate
    finding: Finding
    signal: Signal | None


@dataclass(frozen=True)
class Judge:
    """Decides on the rounds of one strategy."""

    controller: DriftController | None
    stops: bool

    def refuses(self, memory: Memory, seen: Observation) -> bool:
        """Say whether a round is discarded whatever its result, and so need not be aggregated."""
        if self.controller is None:
            return False
        return self.decide(memory, seen)[1].fate in (Fate.DISCARDED, Fate.UNDONE)

    def decide(self, memory: Memory, seen: Observation) -> tuple[Memory, Verdict]:
        """Return the memory after a round, and the verdict on it."""
        move, pacer = seen.move, self.controller and self.controller.acceleration
        # Without a controller that still tries, the sound replies make a model however few.
        trying = self.controller is not None and not memory.control.gave_up
        if move is None and seen.signal.diverged_share > (0.5 if trying else 1 - 1e-9):
            move = Move(norm=0.0, length=math.inf, new_norm=math.inf)
        suspicion = memory.suspicion
        finding = Finding(holds_older=suspicion.held_norm is not None)
        if move is not None:
            crippled = CRIPPLED
            if pacer and trying and seen.confirmed and (seen.agreement or 1) < pacer.steady:
                crippled = pacer.crippled
            suspicion, finding = assess(suspicion, move, seen.signal.edges[1], crippled)

        control, signal = memory.control, _signal(seen, move, finding) if self.controller else None
        if self.controller and signal:
            recovered = not (finding.holds_older or finding.harm or control.decision.discard)
            control = self.controller.update(control, signal, seen.confirmed, recovered)
            if control.decision.discard and finding.harm:
                return Memory(control=control), Verdict(Fate.UNDONE, finding, signal)
            if control.decision.discard:
                return replace(memory, control=control), Verdict(Fate.DISCARDED, finding, signal)

        fate, pace = Fate.KEPT, memory.pace
        if self.stops and suspicion.strikes >= _STRIKES_TO_STOP:
            fate = Fate.STOPPED
        elif self.stops and suspicion.blown_up:
            fate, pace = Fate.WITHHELD, Pace()
        elif pacer and seen.move:
            pace = pacer.step(pace, seen.agreement, seen.plain, seen.noise)
        return Memory(suspicion, control, pace), Verdict(fate, finding, signal)


def _signal(seen: Observation, move: Move | None, finding: Finding) -> Signal | None:
    """Complete the signal, or return None if there is nothing that a policy may act on."""
    drift = seen.signal.drift
    if finding.harm and (math.isnan(drift) or math.isinf(finding.size)):
        drift = finding.size
    elif math.isnan(drift) and move and move.norm and not seen.alone:
        drift = move.length / move.norm
    return None if math.isnan(drift) else replace(seen.signal, drift=drift, harm=finding.size)
