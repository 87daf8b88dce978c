"""Present the fit API's unnamed lists of arrays to the round."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import FitRes, Parameters
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from unbitrium_flwr.metrics import npy
from unbitrium_flwr.strategies.layout import SentModel
from unbitrium_flwr.strategies.reply import Reply, held_by_most, spelled_out
from unbitrium_flwr.strategies.rounds import Metrics, Model, Rounds

Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]


class FitInbox:
    """A round's FitRes, with their arrays named after the model's."""

    def __init__(
        self, inner: Strategy, rounds: Rounds, results: Results, failures: Failures
    ) -> None:
        self._inner, self._rounds, self._failures = inner, rounds, failures
        self._traits = rounds.traits
        self.errors = [
            (str(f) or repr(f)) if isinstance(f, BaseException) else f[1].status.message
            for f in failures
        ]
        self.tensor_type: str | None = None  # of the inner strategy's result
        # Flower's secure aggregation puts one and the same average in every result.
        self.measurable = len(results) < 2 or any(
            result.parameters is not results[0][1].parameters for _, result in results
        )
        if not self.measurable:
            rounds.reporter.warn(
                "secure aggregation",
                "Every result holds the same Parameters object, as under secure aggregation. The "
                "server then sees no single client's update, so drift cannot be measured.",
            )
        self.replies = [weighed(pair) for pair in results]
        for reply in self.replies:
            result = reply.source[1]
            self._traits.screen(reply, result.metrics)
            try:
                reply.tensors = decode(result.parameters, self._traits.raw_float32)
                reply.names = _names_for(reply.tensors, rounds.sent)
            except ValueError as error:
                reply.reject(str(error))

    def tie_break(self, reply: Reply) -> str:
        """Spell out what a reply holds beside its model."""
        return spelled_out(reply.source[1].metrics)

    def reported(self, reply: Reply) -> Metrics:
        """Return a reply's own metrics."""
        return reply.source[1].metrics

    def _all_failures(self) -> Failures:
        # A DP wrapper skips any round with a failure, so one broken client would stall it.
        rejected = [] if self._traits.private else [r.source for r in self.replies if r.fault]
        return [*self._failures, *rejected]

    def client_metrics(self, replies: Sequence[Reply]) -> Metrics | None:
        """Aggregate the clients' metrics as the inner FedAvg would; None if it skips the round."""
        if not self._traits.setting("accept_failures") and self._all_failures():
            return None
        aggregate = tolerant(self._rounds, "fit_metrics_aggregation_fn")
        pairs = [(reply.source[1].num_examples, reply.source[1].metrics) for reply in replies]
        return dict(aggregate(pairs) or {}) if aggregate else {}

    def delegate(
        self, server_round: int, replies: Sequence[Reply], models: Iterable[Model]
    ) -> tuple[Model | None, Metrics]:
        """Have the inner strategy aggregate the replies, with these models in them."""
        raw, results = self._traits.raw_float32, []
        for reply, model in zip(replies, models, strict=True):
            proxy, result = reply.source
            handed = encode(model, result.parameters.tensor_type, raw)
            results.append((proxy, replace(result, parameters=handed)))
        name = "fit_metrics_aggregation_fn"
        with self._traits.replacing(name, tolerant(self._rounds, name)):
            parameters, metrics = self._inner.aggregate_fit(
                server_round, results, self._all_failures()
            )
        if parameters is None:
            return None, dict(metrics or {})
        self.tensor_type = parameters.tensor_type
        tensors, names = decode(parameters, raw), self._rounds.sent.names
        if len(tensors) != len(names):
            names = _positions(len(tensors), names)
        return dict(zip(names, tensors, strict=True)), dict(metrics or {})


def weighed(pair: tuple[ClientProxy, Any]) -> Reply:
    """Start a reply from a client's FitRes or EvaluateRes."""
    reply = Reply(pair, getattr(pair[0], "cid", "a client"))
    reply.weigh("num_examples", pair[1].num_examples)
    return reply


def decode(parameters: Parameters, raw_float32: bool) -> list[bytes]:
    """Return `.npy` bytes; FedAvgAndroid exchanges bare float32 values."""
    if raw_float32:
        return [npy.encode(np.frombuffer(data, np.float32)) for data in parameters.tensors]
    return parameters.tensors


def encode(model: Model, tensor_type: str, raw_float32: bool) -> Parameters:
    """Undo `decode`."""
    tensors = [npy.view(data).tobytes() if raw_float32 else data for data in model.values()]
    return Parameters(tensors, tensor_type)


def _positions(count: int, names: Sequence[str]) -> tuple[str, ...]:
    """Name a list that is not the model's: by position, after the model's names if it is longer."""
    known = names if count > len(names) else ()
    return (*known, *map(str, range(len(known), count)))


def _names_for(tensors: Sequence[bytes], sent: SentModel) -> Sequence[str]:
    """Name a reply's arrays. A shorter list must fit the model's shapes in just one way."""
    if len(tensors) == len(sent.names):
        return sent.names
    if len(tensors) > len(sent.names):
        return _positions(len(tensors), sent.names)
    shapes = [npy.read_header(data).shape for data in tensors]

    def fit(step: int) -> list[str | None]:
        names = iter(sent.names[::step])
        found = [
            next((n for n in names if sent.arrays[n].shape == s), None) for s in shapes[::step]
        ]
        return found[::step]

    earliest = fit(1)
    if None in earliest or earliest != fit(-1):
        raise ValueError(
            f"it has {len(tensors)} arrays, not {len(sent.names)}, and their shapes do not tell "
            "which they are"
        )
    return tuple(map(str, earliest))


def tolerant(rounds: Rounds, setting: str) -> Callable[[list], Metrics] | None:
    """Wrap the user's metrics function, so that one client's odd metrics do not end the run.

    The fit API lets metrics differ between clients, so the function sees all of them first.
    """
    aggregate = rounds.traits.setting(setting)

    def aggregate_usual(pairs: list[tuple[int, Metrics]]) -> Metrics:
        try:
            return aggregate(pairs)
        except (KeyError, TypeError, ValueError) as error:
            forms = [{(k, isinstance(v, str | bytes)) for k, v in m.items()} for _, m in pairs]
            if all(form == forms[0] for form in forms):
                raise
            usual = held_by_most(forms) or max(forms, key=len)
            kept = [pair for pair, form in zip(pairs, forms, strict=True) if usual <= form]
            rounds.reporter.warn(
                setting, f"{setting} raised {error!r}; clients with unusual metrics are left out."
            )
        try:
            return aggregate([(n, {key: metrics[key] for key, _ in usual}) for n, metrics in kept])
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return {}

    return aggregate_usual if aggregate else None
