"""The drift specification's invariants, distributions and edge cases, with real training."""

import copy
import itertools

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.nn import functional

from tests.in_process import run_app, series
from tests.training.test_local_loop import train
from unbitrium_flwr.metrics import ClientDriftNorm
from unbitrium_flwr.training import LocalSettings
from unbitrium_flwr.training.data import load_dataset
from unbitrium_flwr.training.local.examples import Examples
from unbitrium_flwr.training.models import build_model


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())
    return lambda **settings: run_app(next(folders), **{"num_server_rounds": 3, **settings})


@pytest.fixture
def drift(run):
    return lambda **settings: np.mean(series(run(**settings), "drift-mean"))


def trained_copy(model, rows, lr=0.1, epochs=1):
    digits, client = load_dataset("digits"), copy.deepcopy(model)
    examples = Examples(digits.train_inputs, digits.train_labels, rows)
    train(client, examples, LocalSettings(lr, epochs, 0), batch_size=32)
    return client


def test_drift_of_trained_clients_is_a_metric():
    model, metric = build_model("mlp", (1, 8, 8), 10), ClientDriftNorm()
    a, b = (trained_copy(model, np.arange(start, start + 64), epochs=3) for start in (0, 64))
    assert metric.compute(a, a) == 0
    assert 0 < metric.compute(a, b) <= metric.compute(a, model) + metric.compute(model, b)


def test_zero_epochs_give_zero_drift(run):
    assert series(run(local_epochs=0), "drift-max") == [0, 0, 0]


@pytest.mark.parametrize("lr", [0.01, 0.3])
def test_one_step_drifts_by_lr_times_the_gradient_norm(lr):
    digits, model = load_dataset("digits"), build_model("lenet", (1, 8, 8), 10)
    scores = model(torch.tensor(digits.train_inputs[:32]))
    loss = functional.cross_entropy(scores, torch.tensor(digits.train_labels[:32]))
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
    measured = ClientDriftNorm().compute(trained_copy(model, np.arange(32), lr), model)
    assert measured == pytest.approx(lr * gradient.norm().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "values", "others"),
    [
        ("local_epochs", (1, 3, 10), {}),
        ("lr", (0.01, 0.05, 0.2), {}),
        ("batch_size", (64, 16, 4), {}),
        (
            "mixture",
            ("dirichlet:100", "dirichlet:1", "dirichlet:0.1"),
            {"local_epochs": 1, "batch_size": 32, "client_sizes": 32, "with_replacement": True},
        ),
        (
            "proximal_mu",
            (1.0, 0.1, 0.0),
            {"strategy": "fedprox", "local_epochs": 10, "mixture": "dirichlet:0.1"},
        ),
    ],
)
def test_drift_grows_with(drift, setting, values, others):
    low, middle, high = (drift(**others, **{setting: value}) for value in values)
    assert 0 < low < middle < high


def test_many_epochs_on_skewed_clients_diverge_significantly(run):
    store = run(local_epochs=10, mixture="dirichlet:0.1")
    assert min(series(store, "drift-severity")) >= 2
    assert min(series(store, "drift-dissimilarity")) > 3


def test_drift_settles_over_100_rounds_and_vanishes_at_convergence(run):
    settings = {"mixture": "dirichlet:100", "num_clients": 4, "client_sizes": 20, "lr": 0.3}
    store = run(
        num_server_rounds=100, eval_every=100, fraction_train=1.0, batch_size=20, **settings
    )
    early, _, _, late = np.array_split(series(store, "drift-mean"), 4)
    assert late.mean() < early.mean() / 4
    assert late.std() < early.std()
    assert series(store, "drift-severity")[-1] == 0


def test_a_zero_global_model_has_absolute_drift_only(run, tmp_path):
    (tmp_path / "zero_model.py").write_text(
        "from torch import nn\n"
        "def build(shape, classes):\n"
        "    layer = nn.Linear(64, classes)\n"
        "    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)\n"
        "    return nn.Sequential(nn.Flatten(), layer)\n"
    )
    store = run(model="zero_model:build", code_dir=str(tmp_path), controller="default", lr=1.0)
    _, first, second, _ = store.rounds()
    assert first["drift-mean"] > 0
    assert not {"relative-drift-mean", "drift-severity"} & first.keys()
    assert second["drift-severity"] == 4
    assert series(store, "control-lr-scale") == [1, 1, 1]


def test_exploding_drift_stops_early_and_the_controller_rescues_it(run):
    stopped = run(lr=50.0, num_server_rounds=15)
    assert stopped.outcome()["status"] == "stopped"
    assert stopped.outcome()["rounds"] == 3
    assert max(abs(array).max() for array in load_file(stopped.model_file).values()) < 1
    assert series(run(lr=50.0, num_server_rounds=15, controller="default"), "accuracy")[-1] > 0.8
