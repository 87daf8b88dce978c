"""A strategy in a few lines: say how the weights move, given a round's replies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from unbitrium_flwr.strategies.flower.records import view_array
from unbitrium_flwr.strategies.flower.sampling import population
from unbitrium_flwr.strategies.weighted_updates import WeightedUpdates, trained_names

Weights = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class ServerRound:
    """A round's usable replies. Its arrays are read-only, and only those that train.

    Attributes
    ----------
    number
    start
        The global weights before the round.
    average
        The clients' weights, averaged by examples as in FedAvg.
    models, shares, replies
        Each client's weights, its share of the examples, and its whole message.
    num_clients
        All clients, sampled or not.
    """

    number: int
    start: Weights
    average: Weights
    models: list[Weights]
    shares: NDArray[np.float64]
    replies: Sequence[Message]
    num_clients: int

    def received(self, name: str) -> list[Weights]:
        """Return what each client sent with `client.send(name, ...)`."""
        records = [cast(ArrayRecord, reply.content[name]) for reply in self.replies]
        return [_views(record, record) for record in records]


class ServerRule(WeightedUpdates):
    """A Flower strategy that moves the trained weights by its `step`.

    Normalisation statistics and counters stay plain weighted averages. Keep state in attributes.
    The arguments are FedAvg's.
    """

    # Buffers whose names do not give them away. A study fills this in from the model.
    untrained: Collection[str] = ()

    def send(self, weights: Weights) -> Weights:
        """Return the weights that clients start from."""
        return weights

    def extras(self, weights: Weights) -> Mapping[str, Weights]:
        """Return further arrays for `client.received(name)`, by name."""
        return {}

    def step(self, round: ServerRound) -> Weights:
        """Return the next global weights."""
        return round.average

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample as FedAvg does, and send what `send` and `extras` return."""
        names = [name for name in trained_names(arrays) if name not in self.untrained]
        self._start, self._num_clients = _views(arrays, names), len(population(grid))
        sent = self.send(self._start)
        if sent is not self._start:
            arrays = _with_weights(arrays, sent)
        extras = {
            name: ArrayRecord({key: Array(np.asarray(array)) for key, array in extra.items()})
            for name, extra in self.extras(self._start).items()
        }
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message in messages:
            message.content = RecordDict({**message.content, **extras})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average, and take the step."""
        average, metrics = super().aggregate_train(server_round, replies)
        start, self._start = self._start, {}
        if average is None:
            return None, metrics
        usable, shares = vars(self).pop("_replies")
        models = [{**self._model, **reply.content[self.arrayrecord_key]} for reply in usable]
        facts = ServerRound(
            number=server_round,
            start=start,
            average=_views(average, start),
            models=[_views(model, start) for model in models],
            shares=shares,
            replies=usable,
            num_clients=self._num_clients,
        )
        self._model = ArrayRecord()  # Whatever is held now goes into each checkpoint.
        return _with_weights(average, self.step(facts)), metrics

    def _step_factors(self, replies: Sequence[Message], shares: np.ndarray) -> np.ndarray:
        self._replies = replies, shares
        return shares


def _views(record: Mapping[str, Any], names: Iterable[str]) -> Weights:
    return {name: view_array(record[name]) for name in names}


def _with_weights(model: ArrayRecord, weights: Weights) -> ArrayRecord:
    if not isinstance(weights, Mapping) or not weights.keys() <= model.keys():
        raise ValueError("a ServerRule must return a dict of arrays, by the model's names")
    new = {name: Array(np.asarray(value, model[name].dtype)) for name, value in weights.items()}
    return ArrayRecord({**model, **new})
