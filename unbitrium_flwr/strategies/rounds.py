"""One round's logic, for both Flower APIs: screen and measure, summarise, aggregate."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Protocol, TypedDict

import numpy as np

from unbitrium_flwr.control import DriftController
from unbitrium_flwr.control.watch import wild_clients
from unbitrium_flwr.metrics import BAND_EDGES, DriftSummary, norms
from unbitrium_flwr.metrics.selection import Patterns, Selection
from unbitrium_flwr.metrics.severity import check_edges
from unbitrium_flwr.strategies import handover
from unbitrium_flwr.strategies.layout import Layer, SentModel, agree_on_layers, mark_measured
from unbitrium_flwr.strategies.reply import Reply, by_content, usable
from unbitrium_flwr.strategies.report import Reporter, log_round
from unbitrium_flwr.strategies.steering import Model, Observation, Steering, Verdict
from unbitrium_flwr.strategies.sweep import sweep
from unbitrium_flwr.strategies.traits import Traits

Metrics = dict[str, Any]


class Inbox(Protocol):
    """A round's replies as one Flower API delivers them, and the way to its inner strategy."""

    replies: list[Reply]
    errors: list[str]
    measurable: bool

    def tie_break(self, reply: Reply) -> str:
        """Spell out what a reply holds beside its model."""

    def reported(self, reply: Reply) -> Mapping[str, Any]:
        """Return a reply's own metrics."""

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics | None:
        """Aggregate the clients' metrics as the inner FedAvg would; None if it skips the round."""

    def delegate(
        self, server_round: int, replies: Sequence[Reply], models: Iterable[Model]
    ) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies, with these models in them."""


@dataclass
class Measurement:
    """A round after screening. Nothing outside it has changed yet, so it can be dropped."""

    replies: list[Reply]  # the accepted ones, in canonical order
    layers: list[Layer]
    summary: DriftSummary | None
    average: Model | None  # if the inner strategy is a plain average
    tame_mean: float  # mean drift without wild clients


class DriftOptions(TypedDict, total=False):
    """The options of both wrappers, which `DriftStrategy` describes."""

    controller: DriftController | None
    early_stopping: bool
    include: Patterns
    exclude: Patterns
    min_clients: int
    by_layer: bool
    normalize_rounds: bool
    band_edges: Sequence[float]


class Rounds:
    """Runs the rounds of one wrapper."""

    def __init__(self, traits: Traits, options: DriftOptions) -> None:
        known = DriftOptions.__annotations__
        if unknown := sorted(options.keys() - known.keys()):
            raise TypeError(f"Unknown option {unknown[0]!r}; the options are {', '.join(known)}")
        self.traits = traits
        self.reporter = Reporter(
            options.get("min_clients", 4),
            options.get("by_layer", False),
            options.get("normalize_rounds", False),
        )
        self._selection = Selection(options.get("include", ()), options.get("exclude", ()))
        self._edges = check_edges(options.get("band_edges", BAND_EDGES))
        self.steering = Steering(
            options.get("controller"),
            options.get("early_stopping"),
            self._edges,
            traits,
            self.reporter,
        )
        self._sent: SentModel | None = None
        self._chosen: set[str] = set()
        self._asked = 0
        self.failure: str | None = None
        """Why the last round had no usable reply; None if it had one, or asked nobody."""

    @property
    def sent(self) -> SentModel:
        """The model that this round's clients received."""
        if self._sent is None:
            raise RuntimeError(
                "Drift is measured from the model that was sent: call the wrapper's "
                "configure_train or configure_fit before it aggregates."
            )
        return self._sent

    def begin(self, model: Mapping[str, bytes], asked: int) -> None:
        """Note the model that goes out, and to how many clients."""
        self._sent, self._asked = SentModel(model), asked
        self._chosen = set(self._selection.choose(self._sent.arrays)) if model else set()
        if not self._chosen:
            self.reporter.warn(
                "nothing to measure",
                "The global model has no trained floating-point arrays, so it has no drift. "
                "include= names other arrays to measure.",
            )
        else:
            self.steering.begin({name: self._sent.arrays[name] for name in sorted(self._chosen)})
        if self.traits.private:
            self.reporter.warn(
                "differential privacy",
                "Drift metrics get no noise: they lie outside the differential-privacy guarantee.",
            )

    def finish(self, server_round: int, inbox: Inbox) -> tuple[Model | None, Metrics]:
        """Return the next global model (None to keep the old one) and the round's metrics."""
        self.failure = None
        if not (self._asked or inbox.replies or inbox.errors):
            return None, {}
        measurement = self.measure(inbox)
        drift_metrics = self._report(server_round, inbox, measurement)
        verdict = self._judge(server_round, inbox, measurement)
        if not verdict.keep:
            return verdict.model, drift_metrics | verdict.metrics
        model, metrics = self.aggregate(server_round, inbox, measurement)
        if model is not None:
            self.reporter.resolved("kept")
        return model, metrics | drift_metrics | verdict.metrics

    def measure(self, inbox: Inbox) -> Measurement:
        """Screen the replies and summarise their drift, without touching the inner strategy."""
        layers = agree_on_layers(self.sent, inbox.replies)
        self.traits.screen_for_privacy(layers, inbox.replies)
        replies = in_order(inbox.replies, inbox.tie_break)
        mark_measured(layers, self._chosen if inbox.measurable else (), replies)
        averaging = self.traits.plain_average
        go = partial(sweep, layers, replies, average=averaging, max_drift=self.traits.max_drift)
        found = go()
        summary, tame_mean = None, 0.0
        if found and found.layer_means:
            wild = wild_clients(
                found.drifts, found.shares, found.global_norm, self.steering.watch, self._edges[2]
            )
            tame = found.drifts[~wild]
            tame_mean = float((tame / len(tame)).sum())
            if self.steering.controller and wild.any():
                for reply in compress(usable(replies), wild):
                    reply.reject("it drifted far beyond the other clients", diverged=True)
                found = None  # frees the first average
                found = go()
        if found and found.layer_means:
            summary = DriftSummary.of(
                found.drifts,
                found.global_norm,
                shares=found.shares,
                step_norm=found.step_norm,
                layers=found.layer_means,
                edges=self._edges,
            )
        average = self.sent.tensors | found.average if found and averaging else None
        return Measurement(usable(replies), layers, summary, average, tame_mean)

    def _judge(self, server_round: int, inbox: Inbox, measurement: Measurement) -> Verdict:
        summary, kept = measurement.summary, measurement.replies
        diverged = sum(reply.diverged for reply in inbox.replies)
        norm = summary.global_norm if summary else self._sent_norm()
        heard = kept or [reply for reply in inbox.replies if reply.diverged]
        seen = Observation(
            summary if summary and self.reporter.may_tell(summary) else None,
            measurement.tame_mean,
            diverged / (diverged + len(kept) or 1),
            [(r.weight, inbox.reported(r)) for r in heard] if self.steering.controller else [],
        )
        return self.steering.judge(server_round, seen, self.sent.tensors, norm)

    def _sent_norm(self) -> float:
        arrays = (np.abs(self.sent.arrays[name]) for name in sorted(self._chosen))
        return math.hypot(*(norms.scaled_norm(a[np.isfinite(a)].astype(float)) for a in arrays))

    def aggregate(
        self, server_round: int, inbox: Inbox, measurement: Measurement
    ) -> tuple[Model | None, Metrics]:
        """Make the next model from the accepted replies, as the inner strategy would."""
        replies, layers = measurement.replies, measurement.layers
        if not replies:
            return self._keep(server_round, "no client sent a usable reply")
        if not any(reply.weight for reply in replies):
            return self._keep(server_round, "every reply has a weight (number of examples) of 0")
        if len(replies) < self.traits.fewest_replies:
            return self._keep(server_round, "the strategy needs more usable replies")
        if measurement.average is not None:
            averaged = inbox.client_metrics(replies)
            if averaged is None:
                return self._keep(server_round, "the strategy does not accept failures")
            return measurement.average, averaged
        own = self.traits.flowers_own
        with self.traits.noise_for_fewer(len(inbox.replies) - len(replies)):
            models = handover.whole_models(self.sent, layers, replies, own)
            model, metrics = inbox.delegate(server_round, replies, models)
        try:
            return model and handover.restore(self.sent, layers, model, own), metrics
        except FloatingPointError as error:
            return self._keep(server_round, f"in the strategy's result, {error}")

    def _keep(self, server_round: int, reason: str) -> tuple[None, Metrics]:
        text = f"Round {server_round}: the global model stays as it is, because {reason}."
        self.reporter.warn("kept", text, about=reason)
        return None, {}

    def _report(self, server_round: int, inbox: Inbox, measurement: Measurement) -> Metrics:
        reasons = self.reporter.rejections("training", server_round, inbox.replies)
        error = self.reporter.errors(server_round, inbox.errors)
        accepted, summary = len(measurement.replies), measurement.summary
        if not accepted:
            self.failure = "\n".join(filter(None, (reasons, error))) or "no client replied in time"
        metrics = self.reporter.metrics(summary) if summary else {}
        metrics["drift-clients"] = accepted
        metrics["drift-rejected"] = len(inbox.replies) - accepted
        metrics["drift-failed"] = max(len(inbox.errors), self._asked - len(inbox.replies))
        log_round(server_round, metrics, summary)
        return metrics

    def screen_evaluation(
        self, server_round: int, replies: Sequence[Reply], tie_break: Callable[[Reply], str]
    ) -> list[Reply] | None:
        """Return the usable evaluation replies in order, or None if they weigh nothing."""
        self.reporter.rejections("evaluation", server_round, replies)
        accepted = in_order(replies, tie_break)
        if accepted and not any(reply.weight for reply in accepted):
            self.reporter.warn("evaluation", "Evaluation is skipped: every reply has weight 0.")
            return None
        return accepted


def in_order(replies: Iterable[Reply], tie_break: Callable[[Reply], str]) -> list[Reply]:
    """Return the usable replies in an order that depends on their content alone."""
    return by_content(
        usable(replies), lambda reply: reply.tensors, lambda r: f"{r.weight!r} {tie_break(r)}"
    )
