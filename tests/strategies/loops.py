"""Whole runs in this process, through Flower's own loops and real ClientApps."""

import copy
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow

from tests.strategies.harness import APIS, Nodes

MESSAGE, FIT = APIS


class PowerCut(BaseException):
    """Ends a run where it is, past every handler."""


def context(node):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class Grid(Nodes):
    """Node k runs `apps[k]`. `before(k, message)` may raise; all replies are kept in `heard`."""

    def __init__(self, apps, before=lambda index, message: None):
        super().__init__(len(apps))
        self.apps, self.before, self.heard = apps, before, []
        self.run, self.contexts = SimpleNamespace(run_id=1), [context(node) for node in self.ids]

    def send_and_receive(self, messages, timeout=None):
        replies = list(map(self._answer, messages))
        self.heard += copy.deepcopy(replies)
        return replies

    def _answer(self, message):
        index = self.ids.index(message.metadata.dst_node_id)
        try:
            self.before(index, message)
            return self.apps[index](copy.deepcopy(message), self.contexts[index])
        except Exception as error:
            return Message(Error(2, repr(error)), reply_to=message)


def fit_app(train, mods=()):
    """`train(arrays, config)` returns arrays and a weight."""

    class Client(NumPyClient):
        def fit(self, parameters, config):
            return *train(parameters, config), {}

        def evaluate(self, parameters, config):
            return float(parameters[0].sum()), 1, {}

    return ClientApp(client_fn=lambda context: Client().to_client(), mods=list(mods))


def message_app(train):
    app = ClientApp()

    @app.train()
    def _train(message, context):
        sent, config = message.content["arrays"], message.content["config"]
        arrays, weight = train(sent.to_numpy_ndarrays(), config)
        metrics = MetricRecord({"num-examples": weight, "train_loss": float(abs(arrays[0]).max())})
        content = {"arrays": ArrayRecord(arrays), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def _evaluate(message, context):
        loss = float(message.content["arrays"].to_numpy_ndarrays()[0].sum())
        metrics = MetricRecord({"num-examples": 1, "loss": loss})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def run_workflow(strategy, grid, rounds, fit_workflow=None):
    """Return the final arrays, and Flower's History."""
    server = LegacyContext(context(1), ServerConfig(num_rounds=rounds), strategy)
    stop = []
    try:
        DefaultWorkflow(fit_workflow=fit_workflow)(grid, server)
    except BaseException as error:  # Flower leaves its thread running, which would hold pytest up.
        frame = error.__traceback__
        while frame := frame.tb_next:
            stop += [event for name, event in frame.tb_frame.f_locals.items() if name == "f_stop"]
        for event in stop:
            event.set()
        raise
    (record,) = server.state.array_records.values()
    return [array.numpy() for array in record.values()], server.history


def make(api, start, name="FedAvg", **options):
    """Build one of Flower's strategies, which also evaluates on the server in the fit API."""
    if api is FIT:
        options["evaluate_fn"] = lambda number, arrays, config: (float(arrays[0].max()), {})
    return api.make(name, dict(enumerate(start)), **options)


def run(api, strategy, start, trainers, rounds, before=lambda index, message: None):
    """Return the final arrays, and Flower's Result or History."""
    if api is FIT:
        return run_workflow(strategy, Grid(list(map(fit_app, trainers)), before), rounds)
    result = strategy.start(
        Grid(list(map(message_app, trainers)), before),
        ArrayRecord(start),
        rounds,
        train_config=ConfigRecord(),
        evaluate_fn=lambda _, arrays: MetricRecord({"loss": float(arrays["0"].numpy().max())}),
    )
    return result.arrays.to_numpy_ndarrays(), result


def descents(count=5, lr=0.05, steps=5, size=6, heard=None):
    """Clients that take gradient steps on bowls of their own, and obey a controller's rate."""

    def trainer(seed):
        rng = np.random.default_rng(seed)
        best, curvature = rng.normal(size=size) / 4 + 1, rng.uniform(0.5, 1, size)

        def train(arrays, config):
            if heard is not None:
                heard.append((arrays[0].tobytes(), dict(config)))
            with np.errstate(all="ignore"):
                shrink = (1 - lr * config.get("lr-scale", 1) * curvature) ** steps
                return [best + shrink * (arrays[0] - best)], 100 + 50 * seed

        return train

    return list(map(trainer, range(count)))
