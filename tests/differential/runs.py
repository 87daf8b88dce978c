"""Draw whole training runs from a seed, and play them through Flower's own loops."""

import random
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from flwr.app import ConfigRecord
from flwr.common import Code, FitRes, Status
from flwr.server import Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy

from tests.differential import network
from tests.strategies.harness import APIS, Client, Nodes, record
from unbitrium_flwr.metrics import npy
from unbitrium_flwr.training import LocalSettings

FEATURES, CLASSES, BATCH = 8, 4, 16
SCHEDULES = {
    "constant": lambda number: 1.0,
    "decay": lambda number: 0.8**number,
    "linear warm-up": lambda number: min(1.0, number / 5),
    "steep warm-up": lambda number: min(1.0, 10.0 ** (number - 4)),
    "step warm-up": lambda number: 1.0 if number > 3 else 0.01,
    "restarts": lambda number: 0.25 ** ((number - 1) % 4),
}


@dataclass(frozen=True)
class Run:
    seed: int
    api: object
    task: str
    target_scale: float
    hidden: tuple
    batch_norm: bool
    start: float
    dtype: str
    partial: bool
    optimizer: str
    lr: float
    schedule: str
    steps: int
    rounds: int
    clients: int
    cohort: int
    size_ratio: int
    skew: float
    obeys: bool
    reports_loss: bool
    luck: int = 0  # another value draws other cohorts and batches

    @classmethod
    def draw(cls, seed):
        """Rates reach from far too low to too high, so some runs are not healthy."""
        rng = random.Random(seed)
        pick = rng.choice
        task, optimizer = pick(["classes", "values"]), pick(["sgd", "momentum", "adam"])
        hidden, clients = pick([(), (), (16,), (32,), (16, 16)]), pick([1, 2, 3, 5, 10, 30, 100])
        usual = {"sgd": 0.1, "momentum": 0.03, "adam": 0.03}[optimizer]
        scale = pick([1.0, 1.0, 30.0, 1e4]) if task == "values" and optimizer != "adam" else 1.0
        scale = min(scale, 30.0) if hidden else scale
        return cls(
            seed=seed,
            api=pick(APIS),
            task=task,
            target_scale=scale,
            hidden=hidden,
            batch_norm=bool(hidden) and rng.random() < 0.35,
            start=pick([1.0, 1.0, 1.0, 10.0, 0.1, 1e-2, 1e-6, 0.0]),
            dtype=pick(["float32", "float64"]),
            partial=bool(hidden) and rng.random() < 0.2,
            optimizer=optimizer,
            lr=usual * 10 ** rng.uniform(-1.3, 1.2) / (scale if hidden else 1),
            schedule=pick(["constant", "constant", *SCHEDULES]),
            steps=pick([1, 4, 10]),
            rounds=pick([1, 2, 3, 5, 8, 12, 20]),
            clients=clients,
            cohort=min(clients, pick([1, 2, 3, 5, 10] if seed % 50 else [100])),
            size_ratio=pick([1, 10, 300]),
            skew=pick([0.0, 1.0, 3.0]),
            obeys=rng.random() < 0.7,
            reports_loss=rng.random() < 0.5,
        )

    @cached_property
    def model(self):
        widths = FEATURES, *self.hidden, CLASSES if self.task == "classes" else 1
        rng = np.random.default_rng([self.seed, 0])
        return network.initial_model(rng, widths, self.start, self.batch_norm, self.dtype)

    def nudged(self, seed):
        """The same run from weights that differ in their last bit."""
        twin, rng = replace(self), np.random.default_rng(seed)
        vars(twin)["model"] = {
            name: a + np.spacing(a) * rng.choice([-1, 1], a.shape).astype(a.dtype) if a.ndim else a
            for name, a in self.model.items()
        }
        return twin

    @cached_property
    def returned(self):
        """The arrays that clients send back."""
        head = f"{len(self.hidden)}."
        return [name for name in self.model if not self.partial or name.startswith(head)]

    @cached_property
    def data(self):
        """Each client's rows, and the test rows. Skew tilts a client toward some targets."""
        rng = np.random.default_rng([self.seed, 1])
        x = rng.normal(size=(3000, FEATURES)).astype(self.dtype)
        signal = x @ rng.normal(size=(FEATURES, CLASSES)) / FEATURES**0.5
        signal += 0.2 * rng.normal(size=signal.shape)
        values = (self.target_scale * (signal[:, :1] + 1)).astype(self.dtype)
        y, parts = signal.argmax(1) if self.task == "classes" else values, []
        for client in range(self.clients):
            share = 1 if client == 0 else 0 if client == 1 else rng.random() ** 2
            size = round((60 if self.size_ratio == 1 else 8) * self.size_ratio**share)
            tilt = np.exp(self.skew * signal[:2000] @ rng.normal(size=CLASSES) / 3)
            rows = rng.choice(2000, size, p=tilt / tilt.sum())
            parts.append((x[rows], y[rows]))
        return parts, (x[2000:], y[2000:])

    def score(self, model):
        """Accuracy or R², in points."""
        x, y = self.data[1]
        with np.errstate(all="ignore"):
            outputs = network.forward(self.model | model, x)[0].astype(float)
            if self.task == "classes":
                return 100 * float((outputs.argmax(1) == y).mean())
            return 100 * float(1 - np.square(outputs - y).mean() / y.var())

    def is_healthy(self, scores):
        """The run ends with a good model, or with its best one and clearly on the way there."""
        good = scores[-1] > 70 and scores[-1] > np.nanmax(scores) - 5
        return good or (scores[-1] == np.max(scores) and scores[-1] > max(scores[0] + 1, 50))

    def train(self, index, model, config):
        """Larger clients take more steps, up to ten times as many."""
        number, (x, y) = config["server-round"], self.data[0][index]
        own = self.lr * SCHEDULES[self.schedule](number)
        settings = LocalSettings.read(config if self.obeys else {}, lr=own, epochs=1)
        rng = np.random.default_rng([self.seed, 2 + self.luck, number, index])
        steps = round(self.steps * np.clip(len(y) / 200, 1, 10))
        batches = [(x[rows], y[rows]) for rows in rng.integers(len(y), size=(steps, BATCH))]
        trained = [name for name in self.returned if name.endswith(("weight", "bias"))]
        model, loss = network.train(self.model | model, batches, trained, self.optimizer, settings)
        metrics = settings.confirmation() if self.obeys else {}
        metrics |= {"train_loss": loss} if self.reports_loss else {}
        return Client({name: model[name] for name in self.returned}, len(y), metrics)

    def play(self, wrap=lambda strategy: strategy):
        """Return the final model, the score after each round, and the rounds' metrics."""
        random.seed(self.seed + (self.luck << 32))
        play = self._with_messages if self.api.name == "message" else self._with_fit
        with np.errstate(all="ignore"):
            return play(
                wrap, (self.cohort + 0.5) / self.clients if self.cohort < self.clients else 1
            )

    def _with_messages(self, wrap, fraction):
        def arrays(record):
            return {name: npy.view(array.data) for name, array in record.items()}

        def answer(message, _):
            content = message.content
            node = message.metadata.dst_node_id
            return self.train(node - 2, arrays(content["arrays"]), content["config"])

        grid, scores = Nodes(self.clients, answer), []
        grid.ids = list(range(2, self.clients + 2))
        result = wrap(self.api.make(fraction_train=fraction, fraction_evaluate=0.0)).start(
            grid,
            record(self.model),
            self.rounds,
            train_config=ConfigRecord(),
            evaluate_fn=lambda _, model: scores.append(self.score(arrays(model))),
        )
        history = [dict(metrics) for metrics in result.train_metrics_clientapp.values()]
        return self.model | arrays(result.arrays), scores, history

    def _with_fit(self, wrap, fraction):
        def arrays(values):
            names = self.model if len(values) == len(self.model) else self.returned
            return dict(zip(names, values, strict=True))

        run, manager, scores = self, SimpleClientManager(), []

        class Proxy(ClientProxy):
            get_properties = get_parameters = evaluate = reconnect = None

            def fit(self, ins, timeout, group_id):
                model = arrays(list(map(npy.view, ins.parameters.tensors)))
                with np.errstate(all="ignore"):
                    client = run.train(int(self.cid), model, ins.config)
                parameters = run.api.parameters(client.model)
                return FitRes(Status(Code.OK, ""), parameters, client.weight, client.metrics)

        for index in range(self.clients):
            manager.register(Proxy(str(index)))
        inner = self.api.make(
            model=self.model,
            fraction_fit=fraction,
            fraction_evaluate=0.0,
            min_fit_clients=1,
            min_available_clients=1,
            on_fit_config_fn=lambda number: {"server-round": number},
            evaluate_fn=lambda _, values, config: scores.append(self.score(arrays(values))),
        )
        server = Server(client_manager=manager, strategy=wrap(inner))
        server.set_max_workers(1)
        series = server.fit(self.rounds, None)[0].metrics_distributed_fit
        history = [{} for _ in range(self.rounds)]
        for key, values in series.items():
            for number, value in values:
                history[number - 1][key] = value
        return self.model | arrays(list(map(npy.view, server.parameters.tensors))), scores, history
