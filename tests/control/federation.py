"""A small federation whose clients really train, driven through either Flower API."""

from dataclasses import dataclass, field

import numpy as np
from flwr.app import ConfigRecord
from flwr.common import Code, FitRes, Status

from tests.strategies.harness import Client, Nodes, load, record
from unbitrium_flwr.training import LocalSettings

START = {"a": np.full((4, 4), 1.0), "b": np.full((4, 4), -1.0)}
OPTIMUM = {name: 1.2 * array for name, array in START.items()}


def descend(model, config, index, *, obey=True, confirm=True, lr=0.1, epochs=5, keys=None):
    """Gradient descent on a bowl of curvature 1, which diverges at a rate above 2."""
    settings = LocalSettings.read(config if obey else {}, lr=lr, epochs=epochs, keys=keys)
    rng, trained = np.random.default_rng(index), {}
    with np.errstate(all="ignore"):
        for name, start in model.items():
            own, weights = OPTIMUM[name] + 0.01 * rng.normal(size=start.shape), start
            for _ in range(settings.epochs):
                weights = weights - settings.lr * (weights - own + settings.mu * (weights - start))
            trained[name] = weights
    return Client(trained, 10, settings.confirmation() if obey and confirm else {})


def distance_to_optimum(model):
    return max(np.abs(model[name] - OPTIMUM[name]).max() for name in model)


@dataclass
class Federation:
    api: object
    strategy: object
    train: object = descend
    clients: int = 6
    model: dict = field(default_factory=lambda: dict(START))
    configs: list = field(default_factory=list)
    history: list = field(default_factory=list)

    def play(self, rounds, config=lambda number: {}):
        for _ in range(rounds):
            number = len(self.history) + 1
            play = self._message_round if self.api.name == "message" else self._fit_round
            model, metrics = play(number, config(number))
            self.model = model or self.model
            self.history.append(dict(metrics or {}))
        return self

    def series(self, key):
        return [metrics.get(key) for metrics in self.history]

    def _answer(self, tensors, config, index):
        if not index:
            self.configs.append(dict(config))
        return self.train(dict(zip(self.model, map(load, tensors), strict=True)), config, index)

    def _message_round(self, number, config):
        arrays, nodes = record(self.model), Nodes(self.clients)
        sent = self.strategy.configure_train(number, arrays, ConfigRecord(config), nodes)
        replies = []
        for index, message in enumerate(sent):
            tensors = [array.data for array in message.content["arrays"].values()]
            client = self._answer(tensors, message.content["config"], index)
            replies.append(self.api.reply(message, client))
        arrays, metrics = self.strategy.aggregate_train(number, replies)
        return arrays and {name: array.numpy() for name, array in arrays.items()}, metrics

    def _fit_round(self, number, config):
        innermost = getattr(self.strategy.inner, "strategy", self.strategy.inner)
        innermost.on_fit_config_fn = lambda _: config
        parameters, results = self.api.parameters(self.model), []
        sent = self.strategy.configure_fit(number, parameters, Nodes(self.clients))
        for index, (proxy, ins) in enumerate(sent):
            client = self._answer(ins.parameters.tensors, ins.config, index)
            reply = self.api.parameters(client.model), client.weight, client.metrics
            results.append((proxy, FitRes(Status(Code.OK, ""), *reply)))
        parameters, metrics = self.strategy.aggregate_fit(number, results, [])
        tensors = map(load, parameters.tensors) if parameters else ()
        return dict(zip(self.model, tensors, strict=False)), metrics
