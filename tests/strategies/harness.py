"""Drive a strategy of either Flower API through a round, with replies made to order."""

import io
import random
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status

from unbitrium_flwr import DriftStrategy, LegacyDriftStrategy

with suppress(ImportError):  # newer Flower builds messages only inside a run
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


@dataclass
class Client:
    """What a client answers. A model's values are arrays, or bytes to be sent as they are."""

    model: dict = field(default_factory=dict)
    weight: object = 1
    metrics: dict = field(default_factory=dict)
    error: str | None = None
    silent: bool = False
    records: dict = field(default_factory=dict)  # Message API: added, or removed if None


def to_bytes(value):
    if isinstance(value, bytes):
        return value
    stream = io.BytesIO()
    np.save(stream, value)
    return stream.getvalue()


def load(data):
    return np.load(io.BytesIO(data))


def record(model):
    return ArrayRecord(
        {name: Array("float32", (), "numpy.ndarray", to_bytes(v)) for name, v in model.items()}
    )


@dataclass(frozen=True)
class Proxy:
    cid: str


class Nodes:
    """A Grid and a ClientManager with random ids, as in a real run."""

    def __init__(self, count, answer=None):
        self.ids = [random.getrandbits(62) for _ in range(count)]
        self.answer, self._replies = answer, {}

    def get_node_ids(self):
        return self.ids

    def num_available(self):
        return len(self.ids)

    def sample(self, num_clients, min_num_clients=None):
        return [Proxy(str(node)) for node in self.ids]

    def send_and_receive(self, messages, timeout=None):
        return [MessageApi().reply(m, self.answer(m, i)) for i, m in enumerate(messages)]

    def push_messages(self, messages):
        sent = {uuid.uuid4().hex: message for message in messages}
        for message_id, message in sent.items():
            message.metadata.__dict__["_message_id"] = message_id  # as Flower's grids do
        self._replies |= zip(sent, self.send_and_receive(sent.values()), strict=True)
        return list(sent)

    def pull_messages(self, message_ids):
        return [self._replies.pop(message_id) for message_id in message_ids]


class MessageApi:
    name = "message"
    flower = flwr.serverapp.strategy
    wrap = DriftStrategy

    def make(self, cls="FedAvg", model=None, **options):
        cls = getattr(self.flower, cls) if isinstance(cls, str) else cls
        return cls(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1, **options)

    def reply(self, message, client):
        if client.error:
            return Message(Error(2, client.error), reply_to=message)
        weight = {} if client.weight is None else {"num-examples": client.weight}
        content = {"arrays": record(client.model), "metrics": MetricRecord(weight | client.metrics)}
        content = {k: v for k, v in (content | client.records).items() if v is not None}
        return Message(RecordDict(content), reply_to=message)

    def prepare(self, strategy, model, clients, number=1):
        """Configure a round, and return the call that aggregates it."""
        sent = strategy.configure_train(number, record(model), ConfigRecord(), Nodes(len(clients)))
        replies = [self.reply(m, c) for m, c in zip(sent, clients, strict=True) if not c.silent]
        return lambda: strategy.aggregate_train(number, replies)

    def run(self, strategy, model, clients, number=1):
        arrays, metrics = self.prepare(strategy, model, clients, number)()
        result = None if arrays is None else {name: a.numpy() for name, a in arrays.items()}
        return result, dict(metrics or {})


class FitApi:
    name = "fit"
    flower = flwr.server.strategy
    wrap = LegacyDriftStrategy

    def make(self, cls="FedAvg", model=None, **options):
        cls = getattr(self.flower, cls) if isinstance(cls, str) else cls
        if model is not None:
            options["initial_parameters"] = self.parameters(model)
        return cls(**options)

    def parameters(self, model):
        return Parameters([to_bytes(value) for value in model.values()], "numpy.ndarray")

    def prepare(self, strategy, model, clients, number=1):
        sent = strategy.configure_fit(number, self.parameters(model), Nodes(len(clients)))
        results = [
            (proxy, FitRes(Status(Code.OK, ""), self.parameters(c.model), c.weight, c.metrics))
            for (proxy, _), c in zip(sent, clients, strict=True)
            if not (c.error or c.silent)
        ]
        failures = [RuntimeError(c.error) for c in clients if c.error]
        return lambda: strategy.aggregate_fit(number, results, failures)

    def run(self, strategy, model, clients, number=1):
        parameters, metrics = self.prepare(strategy, model, clients, number)()
        if parameters is None:
            return None, metrics
        names = model or clients[0].model
        return dict(zip(names, map(load, parameters.tensors), strict=True)), metrics


APIS = [MessageApi(), FitApi()]


def small_model(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (4, 3), "b": (4,), "head": (2, 4)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def trained(model, count, seed=0, step=0.1):
    """Clients that each moved the model a little, with unequal weights."""
    rng = np.random.default_rng(seed)

    def moved(array):
        if array.dtype.kind != "f":
            return np.asarray(array + 1)
        return np.asarray(array + step * rng.normal(size=array.shape), array.dtype)

    return [
        Client(
            {name: moved(array) for name, array in model.items()},
            int(rng.integers(1, 100)),
            {"train_loss": float(rng.uniform(0.5, 2)), "norm_bit": 1, "dpfedavg_norm_bit": 1},
        )
        for _ in range(count)
    ]


def reference(model, clients, names=None):
    """The weighted average and the drift metrics, straight from their definitions in float64."""
    shares = np.array([client.weight for client in clients], float)
    shares /= shares.sum()
    average = {
        name: sum(p * c.model[name].astype(float) for p, c in zip(shares, clients, strict=True))
        for name in clients[0].model
    }

    def flat(arrays):
        return np.concatenate([arrays[n].astype(float).ravel() for n in names or average])

    updates = np.array([flat(client.model) - flat(model) for client in clients])
    drifts = np.sqrt((updates**2).sum(axis=1))
    metrics = {"drift-mean": drifts.mean(), "drift-max": drifts.max(), "drift-std": drifts.std()}
    if size := np.linalg.norm(flat(model)):
        metrics |= {f"relative-{key}": value / size for key, value in metrics.items()}
    if step := ((shares @ updates) ** 2).sum():
        metrics["drift-dissimilarity"] = shares @ drifts**2 / step
    return average, metrics, drifts


def assert_models_close(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert actual[name].shape == np.shape(array)
        np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance)


def assert_reports(metrics, expected, tolerance=1e-5):
    for key, value in expected.items():
        np.testing.assert_allclose(metrics[key], value, rtol=tolerance, err_msg=key)


def bits(model):
    return {name: (array.dtype, array.tobytes()) for name, array in model.items()}
