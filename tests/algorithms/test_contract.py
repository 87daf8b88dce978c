import inspect
import json
import random

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from safetensors.numpy import load_file

from tests.in_process import results, run_app, series
from unbitrium_flwr.algorithms import TITLES, ClientRule, ServerRule
from unbitrium_flwr.algorithms.parts import Algorithm
from unbitrium_flwr.app.checks import contract
from unbitrium_flwr.study import check_algorithm
from unbitrium_flwr.training import client_data

LIKE_FEDAVG = {
    "fedprox": {"proximal-mu": 0.0},
    "scaffold": {"num-clients": 1},
    "fednova": {"client-sizes": 16},
    "fedavgm": {"options": {"server-momentum": 0.0}},
    "fedacg": {"options": {"server-momentum": 0.0, "beta": 0.0}},
    "moon": {"options": {"mu": 0.0}},
    "fedsam": {"options": {"rho": 0.0}},
    "fedlc": {"options": {"tau": 0.0}},
}
TINY = {
    "dataset": f"{contract.__name__}:points",
    "model": f"{contract.__name__}:network",
    "num_clients": 4,
    "fraction_train": 1.0,
    "batch_size": 8,
    "local_epochs": 1,
    "num_server_rounds": 3,
    "mixture": "dirichlet:1",
}


def own(name):
    return f"{__name__}:{name}"


@pytest.mark.parametrize("name", TITLES)
def test_built_in_algorithms_keep_the_contract(name):
    check_algorithm({"strategy": name}, like_fedavg=LIKE_FEDAVG.get(name))


def test_the_default_options_are_those_that_stored_runs_rely_on():
    """A run stores only the options that it was given. Changing a default needs a migration."""
    adaptive = {"eta": 0.01, "tau": 0.001}
    stored_with = {
        "scaffold": {"server_lr": 1},
        "fedavgm": {"server_momentum": 0.9, "server_learning_rate": 1},
        **dict.fromkeys(("fedadam", "fedyogi"), adaptive | {"beta_1": 0.9, "beta_2": 0.99}),
        "fedadagrad": adaptive,
        "feddyn": {"alpha": 0.01},
        "fedacg": {"server_momentum": 0.85, "beta": 0.01},
        "moon": {"mu": 1, "temperature": 0.5},
        "fedsam": {"rho": 0.05},
        "fedlc": {"tau": 1},
    }
    for name in TITLES:
        algorithm = Algorithm.named(name)
        parts = map(inspect.signature, (algorithm.server, *algorithm.rules))
        options = [option for part in parts for option in part.parameters.values()]
        defaults = {(o.name, o.default) for o in options if o.default is not o.empty}
        assert defaults == set(stored_with.get(name, {}).items())


class Spy(ClientRule):
    def end(self, client):
        client.metrics["variance"] = client.model[1].running_var[0].item()


@pytest.mark.parametrize("name", TITLES)
def test_no_server_moves_the_statistics_and_any_takes_a_controller(tmp_path, name):
    store = run_app(tmp_path / "plain", strategy=name, client=own("Spy"), **TINY)
    model = load_file(store.model_file)
    assert model["1.running_var"][0] == pytest.approx(series(store, "variance")[-1], rel=1e-5)
    assert model["1.num_batches_tracked"] == 9 and model["1.num_batches_tracked"].dtype == np.int64

    config = TINY | {"strategy": name, "controller": "auto", "num_server_rounds": 5}
    steered = run_app(tmp_path / "steered", **config)
    run_app(tmp_path / "resumed", **config | {"num_server_rounds": 3})
    assert results(run_app(tmp_path / "resumed", **config)) == results(steered)
    assert series(steered, "loss")[-1] < series(steered, "loss")[0]


class Noisy(ServerRule):
    """It draws from each generator, sends and receives arrays, and keeps state."""

    def __init__(self, scale=0.01):
        super().__init__()
        self.scale, self.rng, self.total = scale, np.random.default_rng(random.getrandbits(8)), 0.0

    def extras(self, weights):
        return {"total": {"sum": np.float32([self.total])}}

    def step(self, round):
        self.total += sum(float(sent["one"][0]) for sent in round.received("count"))
        noise = self.rng.normal() + np.random.normal() + random.random()  # noqa: NPY002
        return {name: w + self.scale * noise for name, w in round.average.items()}


class Counting(ClientRule):
    def end(self, client):
        client.send("count", {"one": torch.ones(1)})
        client.metrics["told"] = client.received("total")["sum"].item()
        client.metrics["accuracy"] = 2.0


def test_a_users_algorithm_exchanges_arrays_and_keeps_the_contract(tmp_path):
    arm = {"strategy": own("Noisy"), "client": own("Counting")}
    check_algorithm(arm, like_fedavg={"options": {"scale": 0.0}})
    store = run_app(tmp_path, **arm, **TINY, eval_every=2)
    assert series(store, "told") == pytest.approx([0, 4, 8])
    assert max(series(store, "accuracy")) <= 1 and len(series(store, "train-accuracy")) == 3


class Exploding(ClientRule):
    """It grows the model for some rounds, and counts the client's rounds."""

    def end(self, client):
        visits = (client.kept("seen") or {"visits": torch.zeros(())})["visits"] + 1
        client.keep("seen", {"visits": visits})
        client.metrics["visits"] = visits.item()
        for weight in client.weights.values():
            weight *= {3: 30, 4: 30, 5: np.nan}.get(client.round, 1)


class Counter(ServerRule):
    steps = 0

    def step(self, round):
        self.steps += 1
        return round.average


def test_what_a_controller_undoes_leaves_no_state_behind(tmp_path):
    config = TINY | {
        "strategy": own("Counter"),
        "client": own("Exploding"),
        "controller": "default",
    }
    store = run_app(tmp_path, **config | {"num_server_rounds": 8})
    assert sum(series(store, "control-rolled-back")) == 1
    back = series(store, "control-rolled-back").index(1) + 1
    after = [row for row in store.rounds()[back + 1 :] if not row["control-discarded"]]
    assert [row["visits"] for row in after] == pytest.approx(range(1, len(after) + 1))
    assert after and f'"steps": {len(after)}' in store.checkpoint()["strategy-state"]["json"]


def private():
    inner = flower.FedAvgM(server_momentum=0.5)
    return flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.01, 3, 1.0)


@pytest.mark.parametrize("strategy", ["flwr.serverapp.strategy:FedMedian", own("private")])
def test_flowers_strategies_are_arms(strategy):
    check_algorithm({"strategy": strategy, "model": "logistic"})


SEEN = []


class Leaky(ClientRule):
    def end(self, client):
        SEEN.append(client.id)
        client.model[0].bias += len(SEEN)


class Opaque(ServerRule):
    def __init__(self):
        super().__init__()
        self.rates = (1 / n for n in range(1, 100))

    def step(self, round):
        rate = next(self.rates)
        return {k: w + rate * (round.average[k] - w) for k, w in round.start.items()}


@pytest.mark.parametrize(
    ("arm", "like_fedavg", "cause"),
    [
        ({"client": own("Leaky")}, None, "other results on other workers"),
        ({"strategy": own("Opaque")}, None, "state cannot be saved"),
        ({"strategy": "fedsam"}, {}, "is not FedAvg's"),
    ],
)
def test_the_contract_catches_faults(arm, like_fedavg, cause):
    with pytest.raises(AssertionError, match=cause):
        check_algorithm(arm, like_fedavg=like_fedavg)


def test_a_strategy_that_cannot_be_saved_starts_again(tmp_path, caplog):
    settings = TINY | {"strategy": own("Opaque"), "num_server_rounds": 5}
    with pytest.raises(RuntimeError, match="power cut"):
        run_app(tmp_path / "broken", nodes=1, fail_after=3, **settings)
    resumed = run_app(tmp_path / "broken", **settings)
    assert "starts again from round 0" in caplog.text and "Opaque.rates" in caplog.text
    assert results(resumed) == results(run_app(tmp_path / "whole", **settings))


def fit(model, lr):
    inputs, labels = client_data()
    torch.nn.functional.cross_entropy(model(inputs), labels).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= lr * weight.grad
    return len(labels)


def linear(shape, classes):
    return torch.nn.Linear(3, 3)


app = ClientApp()


@app.train()
def train(message, context):
    model = linear(None, None)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = fit(model, message.content["config"]["lr"] * context.run_config["boost"])
    visits = context.state.get("seen", {"visits": 0})["visits"] + 1
    context.state["seen"] = ConfigRecord({"visits": visits})
    metrics = {"num-examples": size, "visits": visits, **context.node_config}
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord(metrics)}
    return Message(RecordDict(content), reply_to=message)


class Listed(NumPyClient):
    def fit(self, parameters, config):
        model = linear(None, None)
        model.load_state_dict(
            dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True))
        )
        size = fit(model, 2 * config["lr"])
        return [tensor.numpy() for tensor in model.state_dict().values()], size, {"note": "text"}


numpy_app = ClientApp(client_fn=lambda context: Listed().to_client())


@pytest.mark.parametrize("name", ["app", "numpy_app"])
def test_a_users_client_app_is_an_arm_on_the_same_clients(tmp_path, name):
    settings = TINY | {"model": own("linear"), "batch_size": 100}
    ours = run_app(tmp_path / "ours", lr=0.2, **settings)
    arm = {"client": own(name), "options": json.dumps({"boost": 2})}
    theirs = run_app(tmp_path / "theirs", lr=0.1, **arm, **settings)
    for column in ("loss", "drift-mean"):
        assert series(theirs, column) == pytest.approx(series(ours, column), rel=1e-5)
    if name == "app":
        assert series(theirs, "visits") == pytest.approx([1, 2, 3])
        assert series(theirs, "partition-id") == pytest.approx([1.5] * 3)
        check_algorithm(arm | {"model": own("linear")})
