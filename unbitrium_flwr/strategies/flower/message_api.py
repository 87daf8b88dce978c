"""The wrapper for Flower's Message API, `flwr.serverapp.strategy`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from unbitrium_flwr._signature import signature
from unbitrium_flwr.strategies.flower import privacy, records
from unbitrium_flwr.strategies.flower.classes import Inner
from unbitrium_flwr.strategies.flower.message_inbox import MessageInbox
from unbitrium_flwr.strategies.live.journal import ON_CLIENTS, ON_SERVER, TRAINING, Journal
from unbitrium_flwr.strategies.options import Options
from unbitrium_flwr.strategies.reporting import logger
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import screen_evaluation
from unbitrium_flwr.strategies.wrapper import Wrapper

_STEPS = ("configure_train", "aggregate_train", "aggregate_evaluate")

_Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]
_Ask = Callable[[int, Result], bool]


class _Stopped(Exception):
    """Leaves a `start` loop: older Flower's and a subclass's own have no `should_stop`."""


class DriftStrategy(Wrapper, Strategy):
    """Add drift metrics and protection from broken clients to any Message API strategy.

    Parameters
    ----------
    inner : flwr.serverapp.strategy.Strategy
        The strategy that samples clients and aggregates their replies.
    controller : DriftController, optional
        Rescues a run that goes wrong; `DriftController.auto()` also makes a healthy one better.
    early_stopping : bool, default True
        Return the last good model in place of one that has blown up, and stop when training
        does not recover; `stop_reason` then says why.
    include : str or iterable of str
        Names or glob patterns of arrays that count towards drift, whatever the defaults and
        `exclude` say. By default integers and normalisation statistics do not.
    exclude : str or iterable of str
        Names or glob patterns of arrays that do not count. They are aggregated all the same.
    min_clients : int, default 5
        With fewer usable replies than this, only the means and the severity are reported, and
        no drift at all for a single reply. 1 reports everything.
    by_layer : bool
        Also report each array's mean drift, as ``drift-layer/NAME``.
    normalize_rounds : bool
        Report drift as a multiple of the first round's mean, in place of raw magnitudes.
    band_edges : sequence of 4 floats
        The mean relative drift at which Low, Moderate, High and Severe begin.
    on_round : callable, or an iterable of them
        Called as ``on_round(round_number, metrics)`` after each round. An error in it is logged.
    out : str or Path
        A folder that gets each round, for ``unbitrium-flwr report``. A run that is started again
        with the same folder, strategy and initial model resumes.
    dry_run : bool
        Only report what the controller would decide, as ``dry-run-*``.
    exact_drift : bool
        Report drift around a differential-privacy wrapper, although it gets no noise.
    drift_noise : float
        Around such a wrapper, release clipped drift with this noise multiplier, and count its cost.
    drift_clip : float
        The drift at which that release clips; by default the wrapper's clipping norm.
    delta : float
        Report the epsilon spent at this delta, where the wrapper has no accountant. With
        `drift_noise`, 1e-5 by default.

    Examples
    --------
    >>> from flwr.serverapp.strategy import FedProx
    >>> strategy = DriftStrategy(FedProx(proximal_mu=0.1), by_layer=True)
    >>> strategy.inner.proximal_mu
    0.1
    """

    def __init__(self, inner: Strategy, **options: Any) -> None:
        if not isinstance(inner, Strategy):
            raise TypeError(
                f"DriftStrategy wraps an instance of a flwr.serverapp.strategy class, got {inner!r}"
                ". For flwr.server.strategy, which has aggregate_fit, use LegacyDriftStrategy."
            )
        self.inner = inner
        self._rounds = Rounds(Inner(inner), Options.of(options))
        self._journal = Journal(self, self._rounds)
        self._model_key = ""
        self._also_sent: set[str] = set()
        self._so_far: Result | None = None  # in start(), what an early stop would return

    def summary(self) -> None:
        """Log the configuration."""
        logger.info("\t├──> Measuring client drift around %s", type(self.inner).__name__)
        self.inner.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Return the inner strategy's messages, and note the model that they carry."""
        rounds, journal, given = self._rounds, self._journal, records.to_tensors(arrays)
        journal.open(given)
        if journal.is_stored(server_round, TRAINING):
            return []
        if self.stop_reason:
            if self._so_far is not None:
                raise _Stopped
            return []
        current = journal.current(given)
        if (model := rounds.begin(current)) != given:
            arrays = records.to_record(model, like=arrays)
        messages = list(self.inner.configure_train(server_round, arrays, config, grid))
        journal.begin(server_round, current)  # only now: the privacy budget may refuse the round
        key = rounds.inner.setting("arrayrecord_key", "arrays")
        first = records.records_of(messages[0].content, ArrayRecord) if messages else {}
        if key not in first:
            key = next((k for k, sent in first.items() if sent is arrays or len(first) == 1), key)
        self._model_key, self._also_sent = key, first.keys() - {key}
        sharing: dict[int, tuple[ArrayRecord, list[object]]] = {}
        for message in messages:
            sent = message.content.get(key)
            sent = sent if isinstance(sent, ArrayRecord) else arrays
            sharing.setdefault(id(sent), (sent, []))[1].append(message.metadata.dst_node_id)
            self._give_own_config(message)
        for sent, clients in sharing.values():
            rounds.note_sent(clients, records.to_tensors(sent))
        return messages

    def _give_own_config(self, message: Message) -> None:
        """Steer a copy: Flower shares one config between all messages, and between rounds."""
        configs = records.records_of(message.content, ConfigRecord)
        key = self._rounds.inner.setting("configrecord_key", "config")
        key = next(iter(configs)) if len(configs) == 1 else key
        config, client = configs.get(key, ConfigRecord()), message.metadata.dst_node_id
        changes = self._rounds.changes(client, config)
        if changes or key in configs:
            message.content, own = message.content.copy(), config.copy()
            own.update(changes)
            message.content[key] = own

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
        journal, inbox = self._journal, MessageInbox(self._rounds, replies)
        if journal.is_stored(server_round, TRAINING):
            model, metrics = (
                journal.stored_model(server_round),
                journal.stored(server_round, TRAINING),
            )
        elif self.stop_reason:
            return None, None
        else:
            inbox.read_arrays(self._model_key, self._also_sent)
            finish = partial(self._rounds.finish, server_round, inbox)
            model, metrics = journal.train(server_round, finish)
        if self._so_far is not None:
            self._raise_if_all_failed(last_round=False)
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
        if self._journal.is_stored(server_round, ON_CLIENTS):
            return []
        return self.inner.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Have the inner strategy aggregate the usable replies."""
        metrics = self._evaluation(
            server_round, ON_CLIENTS, partial(self._average, server_round, replies)
        )
        if self._so_far is not None and metrics is not None:
            self._so_far.evaluate_metrics_clientapp[server_round] = metrics
        return metrics

    def _evaluate_on_server(
        self, evaluate: _Evaluate, server_round: int, arrays: ArrayRecord
    ) -> MetricRecord | None:
        metrics = self._evaluation(server_round, ON_SERVER, partial(evaluate, server_round, arrays))
        if self._so_far is not None and metrics is not None:
            self._so_far.evaluate_metrics_serverapp[server_round] = metrics
        return metrics

    def _should_stop(self, ask: _Ask, server_round: int, result: Result) -> bool:
        """Ask after stored rounds too, for a predicate that counts, but stop at the last only."""
        return ask(server_round, result) and not self._journal.is_stored(server_round + 1, TRAINING)

    def _evaluation(
        self, server_round: int, stage: str, evaluate: Callable[[], MetricRecord | None]
    ) -> MetricRecord | None:
        if self._journal.is_stored(server_round, stage):
            return MetricRecord(self._journal.stored(server_round, stage)) or None
        metrics = evaluate()
        self._journal.evaluated(server_round, stage, metrics)
        return metrics

    def _average(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        inbox, reporter = MessageInbox(self._rounds, replies, "evaluate"), self._rounds.reporter
        accepted = screen_evaluation(inbox.replies, self._rounds.inner)
        reporter.rejections("evaluation", server_round, inbox.replies)
        reporter.errors("evaluation", server_round, inbox.errors)
        metrics = None
        if not self._rounds.inner.is_flowers("aggregate_evaluate"):
            messages = [reply.source for reply in accepted]
            metrics = self.inner.aggregate_evaluate(server_round, messages + inbox.failed)
        elif any(reply.weight for reply in accepted):
            metrics = MetricRecord(inbox.client_metrics(accepted))
        elif accepted:
            reporter.warn("evaluation", "Evaluation is skipped: every reply has weight 0.")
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
        start = self.inner.start if overridden else super().start
        call = signature(start).bind(grid, initial_arrays, *args, **kwargs)
        call.apply_defaults()
        self._journal = journal = Journal(self, self._rounds)
        journal.last_stage = ON_CLIENTS
        for arguments in (call.arguments, *(a for a in call.arguments.values() if type(a) is dict)):
            if arguments.get("evaluate_fn"):
                arguments["evaluate_fn"] = partial(
                    self._evaluate_on_server, arguments["evaluate_fn"]
                )
                journal.last_stage = ON_SERVER
            if arguments.get("should_stop"):
                arguments["should_stop"] = partial(self._should_stop, arguments["should_stop"])
            journal.planned = arguments.get("num_rounds", journal.planned)
        journal.open(records.to_tensors(initial_arrays))
        self._so_far = Result()
        try:
            with self._called_back() if overridden else nullcontext():
                result = start(*call.args, **call.kwargs)
            self._raise_if_all_failed(last_round=True)
        except _Stopped:
            result = self._so_far
        except Exception as error:
            if privacy.is_exhaustion(error):
                journal.end("the privacy budget is spent")
            raise
        finally:
            self._so_far = None
        journal.end()
        if isinstance(result, Result) and not result.arrays:
            result.arrays = initial_arrays
        return result

    @contextmanager
    def _called_back(self) -> Iterator[None]:
        """Make the inner strategy's own `start` loop take the wrapper's steps.

        While the wrapper takes one, the strategy has its own steps back.
        """
        attributes = vars(self.inner)
        own = {step: attributes[step] for step in _STEPS if step in attributes}

        def restore() -> None:
            for step in _STEPS:
                del attributes[step]
            attributes.update(own)

        def take(step: str, *args: Any, **kwargs: Any) -> Any:
            restore()
            try:
                return getattr(self, step)(*args, **kwargs)
            finally:
                attributes.update(redirected)

        redirected = {step: partial(take, step) for step in _STEPS}
        attributes.update(redirected)
        try:
            yield
        finally:
            restore()
