"""One round, for both Flower APIs: send, screen and measure, aggregate, judge, report."""

import math
from dataclasses import replace

from unbitrium_flwr.control import Signal
from unbitrium_flwr.control.acceleration import Pace
from unbitrium_flwr.control.harm import Move, is_rough
from unbitrium_flwr.control.verdict import Fate, Judge, Memory, Observation, Verdict
from unbitrium_flwr.metrics.selection import Selection, statistics
from unbitrium_flwr.strategies import moves, verdict_log
from unbitrium_flwr.strategies.aggregation import aggregate, skip
from unbitrium_flwr.strategies.client_metrics import mean_loss
from unbitrium_flwr.strategies.flower import privacy
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.inbox import Inbox, Metrics
from unbitrium_flwr.strategies.global_models import GlobalModels
from unbitrium_flwr.strategies.instructions import Instructions
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.reporting import Reporter
from unbitrium_flwr.strategies.screening import Model, Screened, SentModel, screen_training

_HOPELESS_AFTER = 5  # rounds in which no client has ever succeeded


class Rounds:
    """Runs the rounds of one wrapper."""

    def __init__(self, inner: Inner, options: Options) -> None:
        self.inner, self.options = inner, options
        self.reporter = Reporter(options, hides_drift=inner.private and not options.exact_drift)
        self._selection = Selection(options.include, options.exclude)
        self._judge = Judge(options.controller, options.early_stopping)
        self.memory, self.models = Memory(), GlobalModels()
        self.instructions = Instructions(options.controller, self.memory.control, None)
        self.stop_reason: str | None = None
        self._start: SentModel | None = None
        self._sent: dict[object, SentModel] = {}
        self._measured: set[str] = set()
        self._asked = 0
        self._failures: list[str] | None = []  # one for each round, until a client succeeds

    @property
    def start(self) -> SentModel:
        """The global model that this round began from."""
        if self._start is None:
            raise RuntimeError(
                "Drift is measured from the model that was sent: call the wrapper's "
                "configure_train or configure_fit before it aggregates."
            )
        return self._start

    def begin(self, given: Model) -> Model:
        """Return the model that the inner strategy is to send."""
        privacy.refuse_outer_wrapper(self.inner)
        self._start = start = SentModel(self.models.to_send(given))
        if self.inner.needs_like_models and (odd := start.tensors.keys() - start.arrays.keys()):
            raise ValueError(
                f"Drift needs a model of numeric NumPy arrays, and {min(odd)!r} is none"
            )
        self._measured = set(self._selection.choose(start.arrays)) if start.arrays else set()
        self._sent, self._asked = {}, 0
        clients_lr = self.instructions.clients_lr
        self.instructions = Instructions(self.options.controller, self.memory.control, clients_lr)
        return start.tensors

    def note_sent(self, clients: list[object], tensors: Model) -> None:
        """Note the arrays that some clients get, which a subclass may have changed."""
        known = self.start, next(reversed(self._sent.values()), self.start)
        sent = next((model for model in known if model.tensors == tensors), None)
        if sent is None:
            sent = SentModel(tensors)
            self._measured |= {*Selection().choose(sent.arrays)} - self.start.arrays.keys()
        self._sent |= dict.fromkeys(clients, sent)
        self._asked += len(clients)

    def sent_to(self, client: object) -> SentModel:
        """Return the arrays that a client got."""
        return self._sent.get(client) or self.start

    def finish(self, server_round: int, inbox: Inbox) -> tuple[Model | None, Metrics]:
        """Return the model that users get (None to keep the old one) and the round's metrics."""
        start = self.start
        if not (self._asked or inbox.replies or inbox.errors):
            skip(server_round, self.inner, inbox)
            return None, {}
        measured = () if inbox.masked else self._measured
        screened = screen_training(inbox.replies, self.inner, measured, self.options.band_edges)
        drift_metrics, failure = self.reporter.round(server_round, inbox, screened, self._asked)
        seen, confirmed = self._observe_replies(inbox, screened)

        if self._judge.refuses(self.memory, seen):
            result, metrics, obstacle = skip(server_round, self.inner, inbox)
        else:
            result, metrics, obstacle = aggregate(server_round, self.inner, inbox, screened, start)
        if result is not None:
            seen = self._observe_result(seen, screened, result)
            if seen.move and math.isinf(seen.move.length):
                result, obstacle = None, "the strategy's result holds NaN or infinite values"
        self.reporter.obstacle(server_round, obstacle)

        before = self.memory
        self.memory, verdict = self._judge.decide(before, seen)
        model = self._carry_out(verdict, result, before.pace if seen.move else None)
        verdict_log.log(
            server_round, self.options.controller, before, self.memory, verdict, self.reporter
        )
        if verdict.fate is Fate.STOPPED:
            self.stop_reason = verdict_log.stop(
                server_round, self.options.controller, seen, verdict
            )
        if self._failures is not None:
            dealt_with = verdict.fate in (Fate.UNDONE, Fate.STOPPED)
            self._failures = [*self._failures, failure] if failure and not dealt_with else None
        steering = verdict_log.metrics(
            self.options.controller, self.memory, seen, verdict, confirmed
        )
        return model, metrics | drift_metrics | steering

    def _observe_replies(self, inbox: Inbox, screened: Screened) -> tuple[Observation, float]:
        """Gather what decisions may use. Under differential privacy that is nothing, by default."""
        controller, summary = self.options.controller, screened.summary
        signal = Signal(drift=math.nan, edges=self.options.band_edges, **self.instructions.own)
        if self.inner.private and not (controller and controller.allow_dp):
            return Observation(signal=signal), 0.0
        diverged = [reply for reply in inbox.replies if reply.diverged]
        heard = screened.replies or diverged
        confirmed = self.instructions.confirmed_share(heard)
        signal = replace(
            signal,
            diverged_share=len(diverged) / (len(diverged) + len(screened.replies) or 1),
            loss=mean_loss(screened.replies),
            lr=signal.lr or self.instructions.clients_lr,
        )
        alone = len(screened.replies) == 1 and self.options.min_clients > 1
        if summary and not alone and (drift := summary.relative(summary.mean)) is not None:
            root = math.hypot(summary.mean, summary.std)
            signal = replace(signal, drift=drift, mean_square=root * root or None)
        return Observation(signal=signal, alone=alone, confirmed=confirmed > 0.5), confirmed

    def _observe_result(self, seen: Observation, screened: Screened, result: Model) -> Observation:
        """Add how the result differs from the global model."""
        inner, summary, step = self.inner, screened.summary, screened.step_norm
        if (
            inner.plain_average
            and summary
            and step is not None
            and screened.replies[0].sent is self.start
        ):
            layers = screened.layers
            move = Move(norm=summary.global_norm, length=step, new_norm=summary.global_norm)
        else:
            layers = moves.layers_between(self.start, result, self._measured)
            move = moves.measure_move(layers, result)
        if math.isinf(move.length):
            return replace(seen, move=move)
        if not any(layer.measured for layer in layers):
            return seen
        holding = self.memory.suspicion.held_norm is not None
        if holding or is_rough(move.norm, move.length, seen.signal.edges[1]):
            move = moves.look_closer(move, layers, result, result | (screened.average or {}))
        examples = math.fsum(reply.weight for reply in screened.replies) or 1.0
        seen = replace(seen, move=replace(move, loss=seen.signal.loss, examples=examples))
        if not (self.options.controller and self.options.controller.acceleration):
            return seen
        plain = False if inner.optimises else None
        if plain is None and not (inner.flowers_own or inner.private or summary is None):
            plain = math.isclose(step or 0.0, move.length, rel_tol=1e-3, abs_tol=1e-6 * move.norm)
        return replace(seen, agreement=self.models.agreement(self.start, result), plain=plain)

    def _carry_out(self, verdict: Verdict, result: Model | None, pace: Pace | None) -> Model | None:
        holding = self.memory.suspicion.held_norm is not None
        acceleration = self.options.controller and self.options.controller.acceleration
        if acceleration and pace and result is not None and verdict.fate is Fate.KEPT:
            trained = self._measured - statistics(self.start.arrays).keys()
            paces = pace, self.memory.pace
            return self.models.accelerate(
                verdict, self.start, result, holding, trained, paces, acceleration.smoothing
            )
        model = self.models.settle(verdict, result, holding)
        if verdict.fate is Fate.UNDONE and (model or result) is not None:
            self.inner.restart_optimiser(SentModel(self.models.shown).arrays)
        return model

    def raise_if_all_failed(self, last_round: bool) -> None:
        """Raise RuntimeError with the clients' error, if none has ever sent a usable reply."""
        if self._failures and (last_round or len(self._failures) >= _HOPELESS_AFTER):
            failures, self._failures = self._failures, []
            raise RuntimeError(
                f"Every client failed in all {len(failures)} round(s): {failures[-1]}"
            )
