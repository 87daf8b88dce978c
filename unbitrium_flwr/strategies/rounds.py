"""One round, for both Flower APIs: send, screen and measure, aggregate, judge, report."""

import math
from collections.abc import Mapping
from typing import Any

from unbitrium_flwr.control.verdict import Fate
from unbitrium_flwr.metrics.selection import Selection
from unbitrium_flwr.strategies.aggregation import aggregate, skip
from unbitrium_flwr.strategies.flower import privacy
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.inbox import Inbox, Metrics
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.private.budget import Budget
from unbitrium_flwr.strategies.private.masked import Masked
from unbitrium_flwr.strategies.reporting import Drift, Reporter
from unbitrium_flwr.strategies.screening import Model, SentModel, screen_training
from unbitrium_flwr.strategies.steering import DryRun, Round, Steering, verdict_log

_HOPELESS_AFTER = 5  # rounds in which no client has ever succeeded


class Rounds:
    """Runs the rounds of one wrapper."""

    def __init__(self, inner: Inner, options: Options) -> None:
        self.inner, self.options = inner, options
        self.reporter = Reporter(options, hides_drift=inner.private and not options.exact_drift)
        self._selection = Selection(options.include, options.exclude)
        self.steering = Steering(inner, options, None if options.dry_run else options.controller)
        self.dry_run = DryRun(inner, options, options.controller) if options.dry_run else None
        self.budget = Budget(inner, options, self.reporter)
        self.stop_reason: str | None = None
        self._start: SentModel | None = None
        self._sent: dict[object, SentModel] = {}
        self.measured: set[str] = set()  # the arrays that count towards drift
        self.is_coarse = True  # secure aggregation, for the length of the last step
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

    @property
    def measured_size(self) -> int:
        """How many of the global model's values count towards drift."""
        return sum(a.size for name, a in self.start.arrays.items() if name in self.measured)

    def begin(self, given: Model) -> Model:
        """Return the model that the inner strategy is to send."""
        privacy.refuse_outer_wrapper(self.inner)
        self._start = start = SentModel(self.steering.models.to_send(given))
        if self.inner.needs_like_models and (odd := start.tensors.keys() - start.arrays.keys()):
            raise ValueError(
                f"Drift needs a model of numeric NumPy arrays, and {min(odd)!r} is none"
            )
        self.measured = set(self._selection.choose(start.arrays)) if start.arrays else set()
        self._sent, self._asked = {}, 0
        for steering in filter(None, (self.steering, self.dry_run)):
            steering.begin()
        return start.tensors

    def note_sent(self, clients: list[object], tensors: Model) -> None:
        """Note the arrays that some clients get, which a subclass may have changed."""
        known = self.start, next(reversed(self._sent.values()), self.start)
        sent = next((model for model in known if model.tensors == tensors), None)
        if sent is None:
            sent = SentModel(tensors)
            self.measured |= {*Selection().choose(sent.arrays)} - self.start.arrays.keys()
        self._sent |= dict.fromkeys(clients, sent)
        self._asked += len(clients)

    def sent_to(self, client: object) -> SentModel:
        """Return the arrays that a client got."""
        return self._sent.get(client) or self.start

    def changes(self, client: object, config: Mapping[str, Any]) -> dict[str, float]:
        """Return what to change in a client's config."""
        if self.dry_run:
            self.dry_run.note_config(config)
        return self.steering.instructions.changes(client, config, self.inner.fit_api)

    def finish(
        self, server_round: int, inbox: Inbox, masked: Masked | None = None
    ) -> tuple[Model | None, Metrics]:
        """Return the model that users get (None to keep the old one) and the round's metrics."""
        inner, steering, reporter, start = self.inner, self.steering, self.reporter, self.start
        if not (self._asked or inbox.replies or inbox.errors):
            skip(server_round, inner, inbox)
            return None, {}
        screened = screen_training(inbox.replies, inner, self.measured, self.options.band_edges)
        drift = Drift(screened.summary)
        if masked:
            drift = masked.drift(screened.summary, self.measured_size)
            if drift.step:
                self.is_coarse = masked.check(
                    server_round, drift.step.mean, self.measured_size, reporter
                )
        told, failure = reporter.round(server_round, inbox, screened, drift, self._asked)
        this = Round(start, self.measured, inbox.replies, screened, drift)

        before, seen = steering.memory, steering.observe_replies(this)
        if steering.judge.refuses(before, seen):
            result, metrics, obstacle = skip(server_round, inner, inbox)
        else:
            result, metrics, obstacle = aggregate(server_round, inner, inbox, screened, start)
        seen = steering.observe_result(seen, this, result)
        if inner.private and result is not None:
            told |= self.budget.book(server_round, this, masked)
        if self.dry_run:
            told |= self.dry_run.follow(server_round, this, result, before.suspicion, reporter)
        if seen.move and math.isinf(seen.move.length):
            result, obstacle = None, "the strategy's result holds NaN or infinite values"
        elif seen.move and inner.private:
            told |= reporter.step(seen.move.length, seen.move.norm)
        reporter.obstacle(server_round, obstacle)

        verdict, model = steering.settle(seen, this, result)
        if verdict.fate is Fate.UNDONE and (model or result) is not None:
            inner.restart_optimiser(SentModel(steering.models.shown).arrays)
        verdict_log.log(
            server_round, steering.controller, before, steering.memory, verdict, reporter
        )
        if verdict.fate is Fate.STOPPED:
            self.stop_reason = verdict_log.stop(server_round, steering.controller, seen, verdict)
        if self._failures is not None:
            dealt_with = verdict.fate in (Fate.UNDONE, Fate.STOPPED)
            self._failures = [*self._failures, failure] if failure and not dealt_with else None
        return model, metrics | told | steering.metrics(seen, verdict)

    @property
    def any_client_succeeded(self) -> bool:
        """Whether there has been a round that was more than a failure of all clients."""
        return self._failures is None

    def note_earlier_success(self) -> None:
        """Note that clients succeeded before a restart."""
        self._failures = None

    def raise_if_all_failed(self, last_round: bool) -> None:
        """Raise RuntimeError with the clients' error, if none has ever sent a usable reply."""
        if self._failures and (last_round or len(self._failures) >= _HOPELESS_AFTER):
            failures, self._failures = self._failures, []
            raise RuntimeError(
                f"Every client failed in all {len(failures)} round(s): {failures[-1]}"
            )
