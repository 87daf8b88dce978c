"""The wrapper for Flower's Message API, `flwr.serverapp.strategy`."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result, Strategy

from unbitrium_flwr.strategies.flower import records
from unbitrium_flwr.strategies.message_inbox import MessageInbox
from unbitrium_flwr.strategies.report import logger
from unbitrium_flwr.strategies.rounds import DriftOptions, Rounds
from unbitrium_flwr.strategies.traits import Traits
from unbitrium_flwr.strategies.wrapper import Wrapper

_HOPELESS_AFTER = 5  # rounds in which no client has ever succeeded


_Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]


class _Stopped(Exception):
    """Leaves `Strategy.start`, which has no other way out."""


def _recording(evaluate: _Evaluate, result: Result) -> _Evaluate:
    def evaluate_and_record(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if (metrics := evaluate(server_round, arrays)) is not None:
            result.evaluate_metrics_serverapp[server_round] = metrics
        return metrics

    return evaluate_and_record


class DriftStrategy(Wrapper, Strategy):
    """Add drift metrics and protection from broken clients to any Message API strategy.

    Parameters
    ----------
    inner : flwr.serverapp.strategy.Strategy
        The strategy that samples clients and aggregates their replies.
    controller : DriftController, optional
        Steers the clients' settings by drift, discards ruined rounds and rejects wild clients.
    early_stopping : bool
        Stop with the last good model when drift explodes and nothing helps; `stop_reason` then
        says why. On by default, except around a differential-privacy wrapper.
    include : str or iterable of str
        Names or glob patterns of arrays that count towards drift, whatever the defaults and
        `exclude` say. By default integers and normalisation statistics do not.
    exclude : str or iterable of str
        Names or glob patterns of arrays that do not count. They are aggregated all the same.
    min_clients : int, default 4
        With fewer usable replies than this, only the means and the severity are reported, and
        no drift at all for a single reply. 1 reports everything.
    by_layer : bool
        Also report each array's mean drift, as ``drift-layer/NAME``.
    normalize_rounds : bool
        Report drift as a multiple of the first round's mean, in place of raw magnitudes.
    band_edges : sequence of 4 floats
        The mean relative drift at which Low, Moderate, High and Severe begin.

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedProx
    >>> strategy = DriftStrategy(FedProx(proximal_mu=0.1), by_layer=True)
    >>> strategy.inner.proximal_mu
    0.1
    """

    def __init__(self, inner: Strategy, **options: Unpack[DriftOptions]) -> None:
        if not isinstance(inner, Strategy):
            raise TypeError(
                f"DriftStrategy wraps an instance of a flwr.serverapp.strategy class, got {inner!r}"
                ". For flwr.server.strategy, which has aggregate_fit, use LegacyDriftStrategy."
            )
        self.inner = inner
        traits = Traits(inner, FedAvg, hooks=("aggregate_train", "_check_and_log_replies"))
        self._rounds = Rounds(traits, options)
        self._model_key = ""
        self._also_sent: dict[str, ArrayRecord] = {}
        self._failed_rounds: int | None = None  # counted in start(), until a client succeeds
        self._so_far: Result | None = None  # in start(), what an early stop would return

    def summary(self) -> None:
        """Log the configuration."""
        logger.info("\t├──> Measuring client drift around %s", type(self.inner).__name__)
        self.inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the inner strategy's messages, and note the model that they carry."""
        if self.stop_reason:
            if self._so_far is not None:
                raise _Stopped
            return []
        model = records.to_tensors(arrays)
        messages = list(self.inner.configure_train(server_round, arrays, config, grid))
        key = self._rounds.traits.setting("arrayrecord_key", "arrays")
        self._also_sent = records.records_of(messages[0].content, ArrayRecord) if messages else {}
        if key not in self._also_sent:
            key = next((k for k, record in self._also_sent.items() if record is arrays), key)
        self._model_key, sent = key, self._also_sent.pop(key, arrays)
        # A subclass may send a part of the model, or a changed one, and clients start from that.
        if sent is not arrays and all(m.content.get(key) == sent for m in messages):
            model = (model if sent.keys() <= model.keys() else {}) | records.to_tensors(sent)
        self._rounds.begin(model, len(messages))
        if self._rounds.steering.controller:
            for message in messages:
                self._steer(message)
        return messages

    def _steer(self, message: Message) -> None:
        """Change a copy of the config: the user's own lives on into the next round."""
        configs = records.records_of(message.content, ConfigRecord)
        key = self._rounds.traits.setting("configrecord_key", "config")
        key = next(iter(configs)) if len(configs) == 1 else key
        config = configs.get(key, ConfigRecord())
        if changes := self._rounds.steering.changes(config, fit_api=False):
            steered = ConfigRecord({**config, **changes})
            message.content = RecordDict({**message.content, key: steered})

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Screen the replies, measure their drift, and aggregate the usable ones.

        Returns
        -------
        arrays : ArrayRecord or None
            The next global model, or None if the old one stays.
        metrics : MetricRecord or None
            The inner strategy's metrics and the drift metrics; None if nobody was asked.
        """
        if self.stop_reason:
            return None, None
        inbox = MessageInbox(self.inner, self._rounds.traits, replies)
        inbox.read_metrics(training=True)
        inbox.read_arrays(self._rounds.sent, self._model_key, self._also_sent)
        model, metrics = self._rounds.finish(server_round, inbox)
        if self._failed_rounds is not None and metrics:
            # Clients that diverge do work: the controller or the early stop deals with them.
            dealt_with = metrics.get("control-discarded") or self.stop_reason
            failed = self._rounds.failure and not dealt_with
            self._failed_rounds = self._failed_rounds + 1 if failed else None
            self._raise_after(_HOPELESS_AFTER)
        arrays = None if model is None else records.to_record(model, like=inbox.result)
        record = MetricRecord(metrics) if metrics else None
        if self._so_far is not None and record:
            self._so_far.train_metrics_clientapp[server_round] = record
            self._so_far.arrays = arrays or self._so_far.arrays
        return arrays, record

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the inner strategy's messages."""
        return self.inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Have the inner strategy aggregate the usable replies."""
        inbox = MessageInbox(self.inner, self._rounds.traits, replies)
        inbox.read_metrics(training=False)
        accepted = self._rounds.screen_evaluation(server_round, inbox.replies, inbox.tie_break)
        if accepted is None:
            return None
        messages = [inbox.message(reply) for reply in accepted]
        metrics = self.inner.aggregate_evaluate(server_round, messages + inbox.failed)
        if self._so_far is not None and metrics is not None:
            self._so_far.evaluate_metrics_clientapp[server_round] = metrics
        return metrics

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Run the rounds, with the arguments of the inner strategy's `start`.

        After an early stop the result holds the last good model, and the rounds up to then.

        Raises
        ------
        RuntimeError
            With the clients' error, if none gave a usable reply in the whole run or in its
            first five rounds.
        """
        overridden = type(self.inner).start is not Strategy.start
        start = self._inner_calling_back().start if overridden else super().start
        self._failed_rounds, self._so_far = 0, Result()
        call = inspect.signature(start).bind(grid, initial_arrays, *args, **kwargs)
        for arguments in (call.arguments, *(a for a in call.arguments.values() if type(a) is dict)):
            if arguments.get("evaluate_fn"):
                arguments["evaluate_fn"] = _recording(arguments["evaluate_fn"], self._so_far)
        try:
            result = start(*call.args, **call.kwargs)
            self._raise_after(1)
        except _Stopped:
            result = self._so_far
        finally:
            self._failed_rounds = self._so_far = None
        if isinstance(result, Result) and not result.arrays:
            result.arrays = initial_arrays
        return result

    def _raise_after(self, rounds: int) -> None:
        if (self._failed_rounds or 0) >= rounds:
            raise RuntimeError(
                f"Every client failed in all {self._failed_rounds} round(s): {self._rounds.failure}"
            )

    def _inner_calling_back(self) -> Strategy:
        """Return a twin of the inner strategy, sharing its state, whose steps are the wrapper's.

        A subclass's own `start` loop then runs as written, and still gets drift and screening.
        """
        steps = ("configure_train", "aggregate_train", "aggregate_evaluate")
        cls = type(self.inner)
        twin: Strategy = object.__new__(
            type(cls.__name__, (cls,), {step: staticmethod(getattr(self, step)) for step in steps})
        )
        twin.__dict__ = self.inner.__dict__
        return twin
