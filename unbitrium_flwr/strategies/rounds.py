"""One round's logic, for both Flower APIs: screen and measure, summarise, aggregate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

from unbitrium_flwr.metrics import BAND_EDGES, DriftSummary
from unbitrium_flwr.metrics.selection import Patterns, Selection
from unbitrium_flwr.metrics.severity import check_edges
from unbitrium_flwr.strategies import handover
from unbitrium_flwr.strategies.layout import Layer, SentModel, agree_on_layers, mark_measured
from unbitrium_flwr.strategies.reply import Reply, by_content, usable
from unbitrium_flwr.strategies.report import Reporter, log_round
from unbitrium_flwr.strategies.sweep import sweep
from unbitrium_flwr.strategies.traits import Traits

Model = dict[str, bytes]
Metrics = dict[str, Any]


class Inbox(Protocol):
    """A round's replies as one Flower API delivers them, and the way to its inner strategy."""

    replies: list[Reply]
    errors: list[str]
    measurable: bool

    def tie_break(self, reply: Reply) -> str:
        """Spell out what a reply holds beside its model."""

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


class DriftOptions(TypedDict, total=False):
    """The options of both wrappers, which `DriftStrategy` describes."""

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
        model, metrics = self.aggregate(server_round, inbox, measurement)
        if model is not None:
            self.reporter.resolved("kept")
        return model, metrics | drift_metrics

    def measure(self, inbox: Inbox) -> Measurement:
        """Screen the replies and summarise their drift, without touching the inner strategy."""
        layers = agree_on_layers(self.sent, inbox.replies)
        self.traits.screen_for_privacy(layers, inbox.replies)
        replies = in_order(inbox.replies, inbox.tie_break)
        mark_measured(layers, self._chosen if inbox.measurable else (), replies)
        averaging = self.traits.plain_average
        found = sweep(layers, replies, average=averaging, max_drift=self.traits.max_drift)
        summary = None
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
        return Measurement(usable(replies), layers, summary, average)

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


class Wrapper:
    """What the wrappers of both APIs offer beside their API's own methods."""

    inner: Any
    _rounds: Rounds

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapper's state as JSON-able values; the inner strategy's is not in it."""
        return self._rounds.reporter.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the result of `state_dict`."""
        self._rounds.reporter.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        # Code that read its strategy's attributes keeps working after the one-line change.
        if name == "inner" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.inner, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner!r})"
