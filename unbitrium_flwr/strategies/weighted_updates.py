"""A base for strategies that move the global model by a weighted sum of the clients' updates."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from unbitrium_flwr.metrics.selection import Selection
from unbitrium_flwr.strategies.client_metrics import finite_means
from unbitrium_flwr.strategies.flower.records import canonical_order, records_of, view_array

logger = logging.getLogger("flwr")

_VALUES_IN_CACHE = 15_000


def metrics_of(content: RecordDict) -> dict[str, Any]:
    """Return a reply's metrics, whatever their records are called."""
    records = records_of(content, MetricRecord).values()
    return {name: value for record in records for name, value in record.items()}


def _mean_metrics(contents: list[RecordDict], weight_key: str) -> MetricRecord:
    reports = map(metrics_of, contents)
    return MetricRecord(finite_means((report.pop(weight_key), report) for report in reports))


def trained_names(model: ArrayRecord) -> list[str]:
    """Return the names of the arrays that gradients move: no counters, no statistics."""
    return Selection().choose({name: view_array(array) for name, array in model.items()})


def combine(start: Array, own_factor: float, terms: Iterable[tuple[float, Array]]) -> Array:
    """Return own_factor * start + sum(factor * array), rounded once to the type of `start`."""
    base = view_array(start)
    rows = [(factor, view_array(array).reshape(base.size)) for factor, array in terms]
    rows.append((own_factor, base.ravel()))
    result, wide = np.empty(base.size, base.dtype), np.result_type(base, np.float64)
    for first in range(0, base.size, _VALUES_IN_CACHE):
        span = slice(first, first + _VALUES_IN_CACHE)
        total = np.zeros(len(result[span]), wide)
        for factor, row in rows:
            total += np.multiply(row[span], factor, dtype=wide)
        result[span] = total if base.dtype.kind in "fc" else np.rint(total)
    return Array(result.reshape(base.shape))


def mismatch(returned: ArrayRecord, sent: ArrayRecord) -> str | None:
    """Say why arrays are not finite values for some of those that were sent."""
    for name, array in returned.items():
        if name not in sent:
            return f"the array {name!r} was not sent"
        try:
            values, expected = view_array(array), view_array(sent[name])
        except ValueError as error:
            return f"the array {name!r} is damaged: {error}"
        if values.shape != expected.shape:
            return f"the array {name!r} has shape {values.shape}, not {expected.shape}"
        if expected.dtype.kind in "fc" and values.dtype.kind != expected.dtype.kind:
            return f"the array {name!r} holds {values.dtype}, not {expected.dtype}"
        # A mask of minus infinity may be part of a model.
        if not np.isfinite(values).all() and not np.array_equal(values, expected):
            return f"the array {name!r} is not finite"
    return None


class WeightedUpdates(FedAvg):
    """FedAvg's sampling, with the step left to a subclass. Unusable replies are left out."""

    _model: ArrayRecord

    def __init__(self, *fedavg_arguments: Any, **fedavg_options: Any) -> None:
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            fedavg_options[name] = fedavg_options.get(name) or _mean_metrics
        super().__init__(*fedavg_arguments, **fedavg_options)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample as FedAvg does, and remember the model that goes out."""
        self._model = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Take the step. Counters and normalisation statistics are averaged as in FedAvg."""
        usable = self._usable(server_round, replies, self._fault)
        if not usable:
            return None, None
        contents = [reply.content for reply in usable]
        weights = np.array([self._weight(content) for content in contents], dtype=float)
        shares = weights / weights.sum()
        factors = self._step_factors(usable, shares)
        trained = set(trained_names(self._model))
        models = [cast(ArrayRecord, content[self.arrayrecord_key]) for content in contents]
        stepped = ArrayRecord()
        for name, start in self._model.items():
            pairs = zip(factors if name in trained else shares, models, strict=True)
            terms = [(factor, model[name]) for factor, model in pairs if name in model]
            if all(array.data == start.data for _, array in terms):
                stepped[name] = start
            else:
                stepped[name] = combine(start, 1 - sum(factor for factor, _ in terms), terms)
        return stepped, self.train_metrics_aggr_fn(contents, self.weighted_by_key)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Average the metrics, also where clients report different ones."""
        contents = [r.content for r in self._usable(server_round, replies, self._weight_fault)]
        return self.evaluate_metrics_aggr_fn(contents, self.weighted_by_key) if contents else None

    def _weight(self, content: RecordDict) -> Any:
        return metrics_of(content).get(self.weighted_by_key)

    def _usable(
        self,
        server_round: int,
        replies: Iterable[Message],
        fault_of: Callable[[RecordDict], str | None],
    ) -> list[Message]:
        usable, faults = [], []
        for reply in canonical_order(replies):
            fault = reply.error.reason if reply.has_error() else fault_of(reply.content)
            if fault is None:
                usable.append(reply)
            else:
                faults.append(fault)
        if faults:
            name, count = type(self).__name__, len(faults)
            logger.warning(
                "Round %s: %s left out %d replies: %s", server_round, name, count, faults[0]
            )
        return usable

    def _weight_fault(self, content: RecordDict) -> str | None:
        weight = self._weight(content)
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            return f"the metric {self.weighted_by_key!r} is missing or not above 0"
        return None

    def _fault(self, content: RecordDict) -> str | None:
        """Say why a training reply cannot be used."""
        arrays = content.get(self.arrayrecord_key)
        if not (isinstance(arrays, ArrayRecord) and arrays):
            return f"no {self.arrayrecord_key!r} record"
        return self._weight_fault(content) or mismatch(arrays, self._model)

    def _step_factors(self, replies: Sequence[Message], shares: np.ndarray) -> np.ndarray:
        """Return the factor of each client's update, given its share of the examples."""
        raise NotImplementedError
