"""Screen the records of Message API replies, and present the replies to the round."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from zlib import crc32

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import Strategy

from unbitrium_flwr.strategies.flower import records
from unbitrium_flwr.strategies.flower.records import records_of
from unbitrium_flwr.strategies.layout import SentModel, agree_on_layers
from unbitrium_flwr.strategies.reply import Reply, held_by_most, quoted, usable
from unbitrium_flwr.strategies.rounds import Metrics, Model
from unbitrium_flwr.strategies.sweep import sweep
from unbitrium_flwr.strategies.traits import Traits

# A metric's record, name, and length if it is a list.
_Metric = tuple[str, str, int | None]


class MessageInbox:
    """Replies whose metrics agree, as Flower's strategies demand of them.

    A reply that lacks a metric which most replies have is rejected. A metric that only a few
    have is left out.
    """

    measurable = True

    def __init__(self, inner: Strategy, traits: Traits, messages: Iterable[Message]) -> None:
        self._inner, self._traits = inner, traits
        self.replies: list[Reply] = []
        failed = []
        for message in messages:
            if message.has_error():
                failed.append(message)
            else:
                self.replies.append(Reply(message, message.metadata.src_node_id))
        self.failed = records.canonical_order(failed)
        self.errors = [m.error.reason or f"error code {m.error.code}" for m in self.failed]
        self._weight_key: str = traits.setting("weighted_by_key", "num-examples")
        self._reply_key = ""
        self._extra_keys: list[str] = []
        self.result: ArrayRecord | None = None  # as the inner strategy returned it
        self._metrics: set[_Metric] | None = None  # those to keep, if the replies differ

    def read_metrics(self, training: bool) -> None:
        """Weigh the replies, and reject those whose metrics cannot be aggregated."""
        own = (
            self._traits.flowers_own if training else self._traits.is_flowers("aggregate_evaluate")
        )
        key = self._weight_key
        forms: dict[frozenset[_Metric], list[Reply]] = {}
        # A user's aggregation may need no weights: then no reply has any, and all count alike.
        weighted = own or any(key in _values(_metric_records(reply)) for reply in self.replies)
        for reply in self.replies:
            found = _metric_records(reply)
            values = _values(found)
            reply.weigh(key, values.get(key) if weighted else 1)
            if training:
                self._traits.screen(reply, values)
            if own and len(found) > 1:
                reply.reject("it has more than one MetricRecord")
            if not reply.fault:
                forms.setdefault(_metrics_of(found, finite_only=not training), []).append(reply)
        if len(forms) > 1:
            self._metrics = held_by_most([form for form, group in forms.items() for _ in group])
            if weighted and not any(name == key for _, name, _ in self._metrics):
                self._metrics = set(max(forms, key=lambda f: (len(forms[f]), sorted(map(str, f)))))
            for form, group in forms.items():
                for record, name, _ in sorted(self._metrics - form, key=str)[:1]:
                    for reply in group:
                        reply.reject(f"{quoted(name)} in {quoted(record)} is missing or unusable")

    def read_arrays(
        self, sent: SentModel, model_key: str, also_sent: Mapping[str, ArrayRecord]
    ) -> None:
        """Find each reply's model, and screen the other ArrayRecords that the replies share."""
        keys: Counter[str] = Counter()
        others: Counter[str] = Counter()
        replies = usable(self.replies)
        for reply in replies:
            found = records_of(reply.source.content, ArrayRecord)
            candidates = [key for key in found if key not in also_sent] or list(found)
            if model_key in found or len(candidates) == 1:
                key = model_key if model_key in found else candidates[0]
                _take_arrays(reply, found.pop(key), sent)
                keys[key] += 1
                others.update(found.keys())
            else:
                reply.reject(f"it has no ArrayRecord {model_key!r}")
        self._reply_key = max(sorted(keys), key=keys.__getitem__, default=model_key)
        if others and not self._traits.flowers_own:
            # Half of the replies suffice for a record that was sent; any other needs most.
            shared = (k for k, n in others.items() if 2 * n + (k in also_sent) > len(replies))
            self._extra_keys = sorted(shared)
            for key in self._extra_keys:
                self._screen_record(key, also_sent.get(key, ArrayRecord()))

    def _screen_record(self, key: str, record: ArrayRecord) -> None:
        sent = SentModel(records.to_tensors(record))
        parts = [Reply(reply, reply.sender, 1) for reply in usable(self.replies)]
        for part in parts:
            found = part.source.source.content.get(key)
            _take_arrays(part, found if isinstance(found, ArrayRecord) else ArrayRecord(), sent)
        if record or 2 * sum(bool(part.tensors) for part in parts) > len(parts):
            sweep(agree_on_layers(sent, parts), parts, average=False, max_drift=math.inf)
        for part in parts:
            if part.fault:
                part.source.reject(f"in record {quoted(key)}, {part.fault}")

    def tie_break(self, reply: Reply) -> str:
        """Spell out what a reply holds beside its model."""
        content = reply.source.content
        extras = [sorted(records.to_tensors(content[key]).items()) for key in self._extra_keys]
        sums = [crc32(data) for extra in extras for _, data in extra]
        return f"{sums} {records.other_values(content)}"

    def reported(self, reply: Reply) -> Metrics:
        """Return a reply's own metrics."""
        return _values(_metric_records(reply))

    def content(self, reply: Reply) -> RecordDict:
        """Return a reply's content without the metrics that most replies lack."""
        if self._metrics is None:
            return reply.source.content
        content = RecordDict(dict(reply.source.content))
        kept = {(record, name) for record, name, _ in self._metrics}
        for key, record in records_of(content, MetricRecord).items():
            content[key] = MetricRecord({n: v for n, v in record.items() if (key, n) in kept})
            if not content[key]:
                del content[key]
        return content

    def message(self, reply: Reply, model: Model | None = None) -> Message:
        """Return a copy of a reply's message, which the inner strategy is free to overwrite."""
        content = dict(self.content(reply))
        if model is not None:
            arrays = records_of(reply.source.content, ArrayRecord)
            content = {
                self._reply_key: records.to_record(model),
                **{key: arrays[key] for key in self._extra_keys if key in arrays},
                **{k: r for k, r in content.items() if k not in arrays and k != self._reply_key},
            }
        message = copy.copy(reply.source)
        message.content = RecordDict(content)
        return message

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics:
        """Aggregate the clients' metrics with the inner FedAvg's function."""
        contents = [self.content(reply) for reply in replies]
        if not self._traits.default_metrics:
            aggregate = self._traits.setting("train_metrics_aggr_fn")
            return dict(aggregate(contents, self._weight_key) or {})
        # The same arithmetic as Flower's function, which takes as long as averaging a small model.
        total = sum(reply.weight for reply in replies)
        means: Metrics = {}
        for reply, content in zip(replies, contents, strict=True):
            share = reply.weight / total
            (record,) = records_of(content, MetricRecord).values()
            for name, value in record.items():
                if isinstance(value, list):
                    sums = means.get(name, [0.0] * len(value))
                    means[name] = [s + v * share for s, v in zip(sums, value, strict=True)]
                elif name != self._weight_key:
                    means[name] = means.get(name, 0.0) + value * share
        return means

    def delegate(
        self, server_round: int, replies: Sequence[Reply], models: Iterable[Model]
    ) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies, with these models in them."""
        messages = list(map(self.message, replies, models))
        self.result, metrics = self._inner.aggregate_train(server_round, messages + self.failed)
        return None if self.result is None else records.to_tensors(self.result), dict(metrics or {})


def _metric_records(reply: Reply) -> dict[str, MetricRecord]:
    return records_of(reply.source.content, MetricRecord)


def _values(found: Mapping[str, MetricRecord]) -> Metrics:
    return {name: value for key in sorted(found) for name, value in found[key].items()}


def _metrics_of(found: Mapping[str, MetricRecord], finite_only: bool) -> frozenset[_Metric]:
    return frozenset(
        (key, name, len(value) if isinstance(value, list) else None)
        for key, record in found.items()
        for name, value in record.items()
        if not (finite_only and isinstance(value, float) and not math.isfinite(value))
    )


def _take_arrays(reply: Reply, record: ArrayRecord, sent: SentModel) -> None:
    names, arrays = tuple(record), record.values()
    reply.names = sent.names if names == sent.names else names
    reply.tensors = tuple([array.data for array in arrays if array.stype == records.NUMPY_STYPE])
    if len(reply.tensors) < len(names):
        reply.reject("it has an array that is not serialised by NumPy")
