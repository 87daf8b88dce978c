"""One controller's, or none's, view of the rounds and its hold on the global model."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from unbitrium_flwr.control import DriftController, Signal
from unbitrium_flwr.control.harm import Move, is_rough
from unbitrium_flwr.control.verdict import Fate, Judge, Memory, Observation, Verdict
from unbitrium_flwr.metrics.selection import statistics
from unbitrium_flwr.strategies import moves
from unbitrium_flwr.strategies.client_metrics import mean_loss
from unbitrium_flwr.strategies.flower import privacy
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.global_models import GlobalModels
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.reporting import Drift
from unbitrium_flwr.strategies.screening import Model, Reply, Screened, SentModel
from unbitrium_flwr.strategies.steering import verdict_log
from unbitrium_flwr.strategies.steering.instructions import Instructions


@dataclass(frozen=True)
class Round:
    """A round whose replies are in and screened."""

    start: SentModel
    measured: Set[str]  # the arrays that count towards drift
    replies: Sequence[Reply]  # the rejected ones too
    screened: Screened
    drift: Drift


class Steering:
    """Holds what the decisions remember, and the models that they choose between."""

    def __init__(self, inner: Inner, options: Options, controller: DriftController | None) -> None:
        self._inner, self._options, self.controller = inner, options, controller
        self.judge = Judge(controller, options.early_stopping)
        self.memory, self.models = Memory(), GlobalModels()
        self.instructions = Instructions(controller, self.memory.control, None)
        self._confirmed = 0.0

    def begin(self) -> None:
        """Prepare the clients' settings for a new round."""
        clients_lr = self.instructions.clients_lr
        self.instructions = Instructions(self.controller, self.memory.control, clients_lr)

    def observe_replies(self, this: Round) -> Observation:
        """Gather what decisions may use. Under differential privacy that is nothing, by default."""
        accepted, drift = this.screened.replies, this.drift
        signal = Signal(drift=math.nan, edges=self._options.band_edges, **self.instructions.own)
        if self._inner.private and not (self.controller and self.controller.allow_dp):
            return Observation(signal=signal)
        diverged = [reply for reply in this.replies if reply.diverged]
        self._confirmed = self.instructions.confirmed_share(accepted or diverged)
        signal = replace(
            signal,
            diverged_share=(len(diverged) + drift.set_aside) / (len(diverged) + len(accepted) or 1),
            loss=mean_loss(accepted),
            lr=signal.lr or self.instructions.clients_lr,
        )
        alone = len(accepted) - drift.set_aside == 1 and self._options.min_clients > 1
        summary = drift.summary
        if summary and not alone and (relative := summary.relative(summary.mean)) is not None:
            square = summary.mean * summary.mean + summary.std * summary.std
            signal = replace(signal, drift=relative, mean_square=square if square > 0 else None)
        return Observation(signal=signal, alone=alone, confirmed=self._confirmed > 0.5)

    def observe_result(self, seen: Observation, this: Round, result: Model | None) -> Observation:
        """Add how the result differs from the global model."""
        if result is None:
            return seen
        inner, screened, start = self._inner, this.screened, this.start
        summary, step = screened.summary, screened.step_norm
        if (
            inner.plain_average
            and summary
            and step is not None
            and screened.replies[0].sent is start
        ):
            layers = screened.layers
            move = Move(norm=summary.global_norm, length=step, new_norm=summary.global_norm)
        else:
            layers = moves.layers_between(start, result, this.measured)
            move = moves.measure_move(layers, result)
        if math.isinf(move.length):
            return replace(seen, move=move)
        if not any(layer.measured for layer in layers):
            return seen
        if self._is_holding or is_rough(move.norm, move.length, seen.signal.edges[1]):
            move = moves.look_closer(move, layers, result, result | (screened.average or {}))
        examples = math.fsum(reply.weight for reply in screened.replies) or 1.0
        seen = replace(seen, move=replace(move, loss=seen.signal.loss, examples=examples))
        if not (self.controller and self.controller.acceleration):
            return seen
        plain = False if inner.optimises else None
        if plain is None and not (inner.flowers_own or inner.private or summary is None):
            plain = math.isclose(step or 0.0, move.length, rel_tol=1e-3, abs_tol=1e-6 * move.norm)
        if inner.private and move.length:
            size = sum(layer.size for layer in layers if layer.measured)
            noise = privacy.deviation(inner, this.replies) * math.sqrt(size)
            seen = replace(seen, noise=min(noise / move.length, 1.0) ** 2)
        return replace(seen, agreement=self.models.agreement(start, result), plain=plain)

    def settle(
        self, seen: Observation, this: Round, result: Model | None
    ) -> tuple[Verdict, Model | None]:
        """Decide on the round. Return the model that users get, or None if they keep theirs."""
        pace = self.memory.pace
        self.memory, verdict = self.judge.decide(self.memory, seen)
        acceleration = self.controller and self.controller.acceleration
        if not (acceleration and seen.move and result is not None and verdict.fate is Fate.KEPT):
            return verdict, self.models.settle(verdict, result, self._is_holding)
        trained = this.measured - statistics(this.start.arrays).keys()
        paces, smoothing = (pace, self.memory.pace), acceleration.smoothing
        return verdict, self.models.accelerate(
            verdict, this.start, result, self._is_holding, trained, paces, smoothing
        )

    def metrics(self, seen: Observation, verdict: Verdict) -> dict[str, float]:
        """Return the round's decisions, with the settings of the next."""
        return verdict_log.metrics(self.controller, self.memory, seen, verdict, self._confirmed)

    @property
    def _is_holding(self) -> bool:
        return self.memory.suspicion.held_norm is not None
