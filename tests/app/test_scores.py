import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from sklearn import metrics

from tests.in_process import results, run_app, series
from unbitrium_flwr.app.clients import Clients, split_among_clients
from unbitrium_flwr.app.runs.federation import Federation
from unbitrium_flwr.app.settings import RunSettings
from unbitrium_flwr.training import Task
from unbitrium_flwr.training.data import Dataset, load_dataset


def logits(store, inputs):
    weights = load_file(store.model_file)
    return inputs.reshape(len(inputs), -1) @ weights["layers.0.weight"].T + weights["layers.0.bias"]


def top_two(labels, outputs):
    return metrics.top_k_accuracy_score(labels, outputs, k=2)


def test_every_score_is_that_of_the_stored_model(tmp_path):
    named = f"macro-f1 balanced-accuracy auc sklearn.metrics:cohen_kappa_score {__name__}:top_two"
    config = {"model": "logistic", "validation": 0.2, "metrics": named, "mixture": "bimodal"}
    store, data = run_app(tmp_path, nodes=3, num_server_rounds=2, **config), load_dataset("digits")
    run = RunSettings.parse(config | {"num-clients": 20})
    clients = split_among_clients(data, run)
    held = Federation.of(clients, run).validation

    expected = {}
    for prefix, inputs, labels in (
        ("validation-", data.train_inputs[held], data.train_labels[held]),
        ("", data.test_inputs, data.test_labels),
    ):
        outputs = logits(store, inputs).astype(float)
        guesses, chances = outputs.argmax(1), np.exp(outputs) / np.exp(outputs).sum(1)[:, None]
        scores = {
            "accuracy": metrics.accuracy_score(labels, guesses),
            "loss": metrics.log_loss(labels, chances),
            "macro-f1": metrics.f1_score(labels, guesses, average="macro"),
            "balanced-accuracy": metrics.balanced_accuracy_score(labels, guesses),
            "auc": metrics.roc_auc_score(labels, chances, multi_class="ovr"),
            "cohen_kappa_score": metrics.cohen_kappa_score(labels, guesses),
            "top_two": top_two(labels, outputs),
        }
        expected |= {prefix + name: score for name, score in scores.items()}
    recalls = metrics.recall_score(labels, guesses, average=None)
    by_client = np.array([recalls[data.train_labels[rows]].mean() for rows in clients.rows])
    expected["client-accuracy"] = by_client.mean()
    expected["worst-10-accuracy"] = np.sort(by_client)[:2].mean()
    for cluster in (0, 1):
        expected[f"cluster-{cluster}-accuracy"] = by_client[clients.components == cluster].mean()
    first, _, last = store.rounds()
    assert first.keys() == {"round", *expected}
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 40), min_size=2, max_size=8), st.booleans(), st.integers(0, 9))
def test_nobody_trains_on_a_validation_row(sizes, shared, seed):
    rows = np.split(np.arange(sum(sizes) + 30), np.cumsum(sizes))
    rows = [np.concatenate([own, rows[-1]]) if shared else own for own in rows]
    run = RunSettings.parse({"validation": 0.25, "seed": seed})
    plain, iid, pooled = (
        Federation.of(Clients(rows), arm)
        for arm in (run, run.as_reference("iid"), run.as_reference("centralized"))
    )
    trained = np.concatenate(plain.rows)
    assert sorted({*trained} | {*plain.validation}) == list(range(sum(sizes) + 30))
    assert not {*trained} & {*plain.validation}
    for before, after in zip(rows, plain.rows, strict=True):
        assert {*after} <= {*before} and (shared or abs(len(after) - 0.75 * len(before)) < 1)
    for reference in (iid, pooled):
        assert sorted(np.concatenate(reference.rows)) == sorted(trained)
        assert reference.validation.tolist() == plain.validation.tolist()
    assert list(map(len, iid.rows)) == list(map(len, plain.rows))


def test_centralised_training_goes_through_whole_epochs():
    run = RunSettings.parse({"reference": "centralized", "fraction-train": 0.2, "local-epochs": 3})
    pooled = Federation.of(Clients([np.arange(4), np.arange(4, 10)]), run)
    seen = np.concatenate([pooled.rows_in(number, 0) for number in range(1, 6)])
    assert np.sort(seen.reshape(3, 10)).tolist() == [list(range(10))] * 3


def test_references_do_the_same_work_without_the_skew(tmp_path):
    config = {"model": "logistic", "mixture": "dirichlet:0.05", "fraction_train": 1.0}
    skewed, iid, pooled = (
        run_app(tmp_path / f"-{kind}", reference=kind, num_server_rounds=2, **config).rounds()[-1]
        for kind in ("", "iid", "centralized")
    )
    assert skewed["local-examples"] == iid["local-examples"] == pooled["local-examples"] == 2874
    assert skewed["loss"] > iid["loss"] > pooled["loss"]


def prices(data_dir):
    inputs = np.random.default_rng(0).normal(size=(400, 3))
    price, site = 3e5 + inputs @ [5e4, -2e4, 0], np.arange(400) % 4
    price[300:][site[300:] == 3] += 1e4
    pairs = (inputs[:300], price[:300]), (inputs[300:], price[300:])
    return Dataset.of(*pairs, train_clients=site[:300], test_clients=site[300:])


def test_regression_learns_in_any_unit_and_scores_each_site_on_its_own_rows(tmp_path):
    config = {"dataset": f"{__name__}:prices", "partitioner": "natural", "num_clients": 0}
    store = run_app(tmp_path, task="regression", metrics="mae", model="logistic", lr=0.1, **config)
    about, data, last = store.inputs(), prices(None), store.rounds()[-1]
    guesses = logits(store, data.test_inputs)[:, 0] * about["target-std"] + about["target-mean"]
    assert last["r2"] == pytest.approx(metrics.r2_score(data.test_labels, guesses), rel=1e-5)
    expected = {"rmse": 5000, "mae": 2500, "client-rmse": 2500, "worst-10-rmse": 10_000}
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert (about["score"], about["higher-is-better"]) == ("rmse", False)


class Tags(Task):
    score, higher_is_better = "exact", True

    def loss(self, outputs, labels):
        return (outputs.sigmoid() - labels).square().mean()

    def metrics(self, labels, predictions):
        return {"exact": ((predictions > 0) == labels).all(1).mean()}


def tags(data_dir):
    inputs = np.random.default_rng(0).normal(size=(300, 3))
    return (inputs[:200], inputs[:200] > 0), (inputs[200:], inputs[200:] > 0)


def test_a_users_task_brings_its_loss_and_score(tmp_path):
    config = {"task": f"{__name__}:Tags", "dataset": f"{__name__}:tags", "num_clients": 4}
    store = run_app(tmp_path, optimizer="adam", lr=0.003, validation=0.2, **config)
    assert series(store, "exact")[-1] > 0.85 < series(store, "validation-exact")[-1]
    assert store.inputs()["score"] == "exact"


@pytest.mark.parametrize("strategy", ["feddyn", "fedadam"])
def test_more_rounds_continue_a_finished_run(tmp_path, strategy, caplog):
    config = {"strategy": strategy, "model": "logistic", "eval_every": 2, "num_clients": 4}
    short = run_app(tmp_path / "grown", num_server_rounds=3, **config)
    seconds = json.dumps(series(short, "seconds"))[:-1]
    grown = run_app(tmp_path / "grown", num_server_rounds=5, **config)
    assert json.dumps(series(grown, "seconds")).startswith(seconds)
    assert results(grown) == results(run_app(tmp_path / "long", num_server_rounds=5, **config))
