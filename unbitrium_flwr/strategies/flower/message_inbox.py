"""Present Message API replies to the round, and hand them to the inner strategy."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from unbitrium_flwr.strategies import client_metrics
from unbitrium_flwr.strategies.flower import records
from unbitrium_flwr.strategies.flower.inbox import Handed, Metrics
from unbitrium_flwr.strategies.flower.records import NUMPY_STYPE, records_of
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model, Reply


class MessageInbox:
    """A round's replies, of training or of evaluation."""

    def __init__(self, rounds: Rounds, messages: Iterable[Message], stage: str = "train") -> None:
        self._rounds, self._inner = rounds, rounds.inner
        self._function = f"{stage}_metrics_aggr_fn"
        self.replies: list[Reply] = []
        failed = []
        for message in messages:
            if message.has_error():
                failed.append(message)
                continue
            found = records_of(message.content, MetricRecord)
            metrics: Mapping[str, object]
            if len(found) == 1:  # a copy for each of many clients could outweigh a small model
                (metrics,) = found.values()
            else:
                metrics = {name: v for key in sorted(found) for name, v in found[key].items()}
            weight = metrics.get(self._inner.weight_key)
            self.replies.append(Reply(message, message.metadata.src_node_id, weight, metrics))
        self.failed = failed and records.canonical_order(failed)
        self.errors = [m.error.reason or f"error code {m.error.code}" for m in self.failed]
        self.result: ArrayRecord | None = None  # as the inner strategy returned it
        self._model_key = ""

    def read_arrays(self, model_key: str, also_sent: Collection[str]) -> None:
        """Find each reply's model: under the key that it was sent with, or the only new one."""
        self._model_key = model_key
        for reply in self.replies:
            reply.sent = sent = self._rounds.sent_to(reply.sender)
            found = records_of(reply.source.content, ArrayRecord)
            new = [key for key in found if key not in also_sent] or list(found)
            key = new[0] if model_key not in found and len(new) == 1 else model_key
            if key in found:
                names, arrays = tuple(found[key]), found.pop(key).values()
                reply.names = sent.names if names == sent.names else names
                reply.tensors = tuple([a.data for a in arrays if a.stype == NUMPY_STYPE])
                if len(reply.tensors) < len(names):
                    reply.labelled_numpy = False
                    reply.tensors = [
                        a.data if a.stype == NUMPY_STYPE else a.data[-64:] for a in arrays
                    ]
            if found:
                reply.other_arrays = sorted(
                    (f"{key}/{name}", array.data)
                    for key, record in found.items()
                    for name, array in record.items()
                    if array.stype == NUMPY_STYPE
                )

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics:
        """Aggregate the clients' metrics with the user's function, or average them."""
        return self._aggregate_metrics(self._inner.own_function(self._function), replies)

    def _aggregate_metrics(self, function: object, replies: Sequence[Reply]) -> Metrics:
        key = self._inner.weight_key
        if not callable(function):
            means = client_metrics.finite_means((r.weight, r.metrics) for r in replies)
            return {name: mean for name, mean in means.items() if name != key}

        def call(some: Sequence[Reply], names: Collection[str] | None) -> MetricRecord:
            return function([_content(reply, names) for reply in some], key)

        return client_metrics.tolerantly(call, replies, self._rounds.reporter)

    def pass_on(self, server_round: int, replies: Sequence[Reply]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies as they came."""
        return self._aggregate(server_round, [reply.source for reply in replies])

    def delegate(self, server_round: int, handed: Iterable[Handed]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate these in place of the replies."""
        messages, stands_for = [], {}
        for one in handed:
            message, content = copy.copy(one.like.source), one.like.source.content
            metrics_key = min(records_of(content, MetricRecord))
            metrics = MetricRecord({**one.metrics, self._inner.weight_key: one.weight})
            message.content = RecordDict(
                {**content.config_records, self._model_key: records.to_record(one.model)}
            )
            message.content[metrics_key] = metrics
            messages.append(message)
            stands_for[id(message.content)] = one.stands_for
        if not self._inner.flowers_own:
            return self._aggregate(server_round, messages)
        function = self._inner.own_function(self._function)

        def true_metrics(contents: list[RecordDict], key: str) -> MetricRecord:
            replies = [reply for content in contents for reply in stands_for[id(content)]]
            return MetricRecord(self._aggregate_metrics(function, replies))

        with self._inner.replacing(self._function, true_metrics):
            return self._aggregate(server_round, messages)

    def _aggregate(
        self, server_round: int, messages: list[Message]
    ) -> tuple[Model | None, Metrics]:
        strategy = self._inner.strategy
        self.result, metrics = strategy.aggregate_train(server_round, messages + self.failed)
        return None if self.result is None else records.to_tensors(self.result), dict(metrics or {})


def _content(reply: Reply, names: Collection[str] | None) -> RecordDict:
    """Return a reply's content, with only the named metrics if there are names."""
    content = reply.source.content
    if names is None:
        return content
    kept = {
        key: MetricRecord({name: value for name, value in record.items() if name in names})
        for key, record in records_of(content, MetricRecord).items()
    }
    return RecordDict({**content, **kept})
