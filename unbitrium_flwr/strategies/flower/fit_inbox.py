"""Present the fit API's unnamed lists of arrays to the round, and hand them to the strategy."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.client_metrics import tolerantly
from unbitrium_flwr.strategies.flower.inbox import Handed, Metrics
from unbitrium_flwr.strategies.flower.records import NUMPY_STYPE
from unbitrium_flwr.strategies.rounds import Rounds
from unbitrium_flwr.strategies.screening import Model, Reply, SentModel

Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]

_FUNCTION = "fit_metrics_aggregation_fn"


class FitInbox:
    """A round's FitRes, with their arrays named after the model's."""

    def __init__(self, rounds: Rounds, results: Results, failures: Failures) -> None:
        self._rounds, self._inner, self._failures = rounds, rounds.inner, failures
        self.errors = [
            (str(f) or repr(f)) if isinstance(f, BaseException) else f[1].status.message
            for f in failures
        ]
        self.tensor_type: str | None = None  # of the inner strategy's result
        self.replies = [reply_of(pair) for pair in results]
        for reply in self.replies:
            parameters = reply.source[1].parameters
            reply.sent = rounds.sent_to(reply.sender)
            reply.tensors = decode(parameters, self._inner.raw_float32)
            reply.names = names_for(reply.tensors, reply.sent)
            reply.labelled_numpy = parameters.tensor_type == NUMPY_STYPE

    def _all_failures(self) -> Failures:
        # A DP wrapper skips any round with a failure, so one broken client would stall it.
        rejected = [] if self._inner.private else [r.source for r in self.replies if r.fault]
        return [*self._failures, *rejected]

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics | None:
        """Aggregate the clients' metrics as the inner FedAvg would; None if it skips the round."""
        if not self._inner.setting("accept_failures") and self._all_failures():
            return None
        return metrics_function(self._rounds, _FUNCTION)(replies)

    def pass_on(self, server_round: int, replies: Sequence[Reply]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies as they came."""
        return self._aggregate(server_round, [reply.source for reply in replies])

    def delegate(self, server_round: int, handed: Iterable[Handed]) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate these in place of the replies."""
        results, stands_for = [], {}
        for one in handed:
            (proxy, result), metrics = one.like.source, dict(one.metrics)
            parameters = encode(one.model, result.parameters.tensor_type, self._inner.raw_float32)
            count = int(one.weight) if one.weight == int(one.weight) else one.weight
            results.append(
                (proxy, replace(result, parameters=parameters, num_examples=count, metrics=metrics))
            )
            stands_for[id(metrics)] = one.stands_for
        if not (self._inner.flowers_own and self._inner.setting(_FUNCTION)):
            return self._aggregate(server_round, results)
        function = metrics_function(self._rounds, _FUNCTION)

        def true_metrics(pairs: list[tuple[int, Metrics]]) -> Metrics:
            return function([reply for _, metrics in pairs for reply in stands_for[id(metrics)]])

        with self._inner.replacing(_FUNCTION, true_metrics):
            return self._aggregate(server_round, results)

    def _aggregate(self, server_round: int, results: Results) -> tuple[Model | None, Metrics]:
        strategy = self._inner.strategy
        parameters, metrics = strategy.aggregate_fit(server_round, results, self._all_failures())
        if parameters is None:
            return None, dict(metrics or {})
        self.tensor_type = parameters.tensor_type
        tensors = decode(parameters, self._inner.raw_float32)
        return named(tensors, self._rounds.start.names), dict(metrics or {})


def reply_of(pair: tuple[ClientProxy, Any]) -> Reply:
    """Start a reply from a client's FitRes or EvaluateRes."""
    return Reply(pair, getattr(pair[0], "cid", "a client"), pair[1].num_examples, pair[1].metrics)


def metrics_function(rounds: Rounds, setting: str) -> Callable[[Sequence[Reply]], Metrics]:
    """Return the user's function for the clients' metrics, made to take replies."""
    function = rounds.inner.setting(setting)

    def call(replies: Sequence[Reply], names: Collection[str] | None) -> Metrics:
        results = [reply.source[1] for reply in replies]
        if names is None:
            return function([(result.num_examples, result.metrics) for result in results])
        return function([(r.num_examples, {n: r.metrics[n] for n in names}) for r in results])

    return lambda replies: tolerantly(call, replies, rounds.reporter) if function else {}


def decode(parameters: Parameters, raw_float32: bool) -> list[bytes]:
    """Return `.npy` bytes; FedAvgAndroid exchanges bare float32 values."""
    if raw_float32:
        return [d if len(d) % 4 else npy.encode(np.frombuffer(d, "f4")) for d in parameters.tensors]
    return parameters.tensors


def encode(model: Model, tensor_type: str, raw_float32: bool) -> Parameters:
    """Undo `decode`."""
    tensors = [npy.view(data).tobytes() if raw_float32 else data for data in model.values()]
    return Parameters(tensors, tensor_type)


def named(tensors: Sequence[bytes], names: Sequence[str]) -> Model:
    """Name a list of arrays, by their positions if the names do not fit."""
    fitting = names if len(names) == len(tensors) else map(str, range(len(tensors)))
    return dict(zip(fitting, tensors, strict=True))


def names_for(tensors: Sequence[bytes], sent: SentModel) -> Sequence[str]:
    """Name a reply's arrays. A shorter list is a part of the model if it fits in just one way."""
    if len(tensors) == len(sent.names):
        return sent.names
    others = tuple(f"#{position}" for position in range(len(tensors)))
    try:
        shapes = [npy.read_header(data).shape for data in tensors]
    except ValueError:
        return others

    def fit(step: int) -> list[str | None]:
        arrays = iter(list(sent.arrays.items())[::step])
        return [next((n for n, a in arrays if a.shape == s), None) for s in shapes[::step]][::step]

    earliest = fit(1)
    return others if None in earliest or earliest != fit(-1) else tuple(map(str, earliest))
