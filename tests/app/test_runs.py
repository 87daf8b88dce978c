import json
import tomllib

import numpy as np
import pytest
from flwr.app import RecordDict
from safetensors.numpy import load_file

from tests.in_process import LocalGrid, results, run_app, series
from tests.private_flower import ROOT
from unbitrium_flwr.app.settings import MODEL_NAMES, Host, RunSettings
from unbitrium_flwr.app.transport import dispatcher
from unbitrium_flwr.partitioning import MoDM, parse_mixture
from unbitrium_flwr.training.data import load_dataset
from unbitrium_flwr.training.models import MODELS

ARMS = {
    "fedprox": {"strategy": "fedprox", "stragglers": 0.5},
    "scaffold": {"strategy": "scaffold", "momentum": 0.5},
    "fednova": {"strategy": "fednova", "client_sizes": "lognormal"},
    "controller": {"controller": "default", "lr": 30.0},
    "diverging": {"lr": 50.0},
}
DROPOUT_MODEL = """
from torch import nn
def build(shape, classes):
    tied = nn.Linear(16, 16)
    layers = [nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.Dropout(), tied, tied]
    return nn.Sequential(*layers, nn.Linear(16, classes))
"""


def test_the_run_config_declares_every_setting_with_its_default():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    defaults = RunSettings().model_dump() | Host().model_dump()
    as_text = {"partitioner-options": "{}", "options": "{}", "augment": "", "metrics": ""}
    as_text |= {"ignore-columns": "", "lr": "auto"}
    declared = project["tool"]["flwr"]["app"]["config"]
    assert declared == defaults | as_text | {"out": ""}
    settings = {key: declared[key] for key in RunSettings.key_names()}
    assert RunSettings.parse(settings) == RunSettings()
    changes = [{"optimizer": "adam"}, {"task": "regression"}, {"optimizer": "adam", "lr": 0.1}]
    assert [RunSettings.parse(settings | change).lr for change in changes] == [0.001, 0.01, 0.1]
    assert tuple(MODELS) == MODEL_NAMES


@pytest.mark.parametrize("settings", ARMS.values(), ids=ARMS)
def test_a_run_repeats_exactly_on_other_workers_and_after_failures(tmp_path, settings):
    settings = settings | {"num_server_rounds": 6}
    whole = run_app(tmp_path / "whole", nodes=5, **settings)
    with pytest.raises(RuntimeError, match="power cut"):
        run_app(tmp_path / "broken", nodes=1, fail_after=2, **settings)
    (rounds_file,) = (tmp_path / "broken").glob("runs/*/rounds.jsonl")
    stored = rounds_file.read_text().count("\n")
    with rounds_file.open("a") as file:  # a row without its checkpoint, and half of another
        file.write(f'{{"round": {stored}}}\n{{"round": {stored + 1}, "accu')
    assert results(run_app(tmp_path / "broken", nodes=3, **settings)) == results(whole)
    assert not (tmp_path / "broken" / "damaged").exists()


class Deserted(LocalGrid):
    """A node leaves with its message, after or before it has answered."""

    def __init__(self, answers):
        super().__init__()
        self.answers, self.missed = answers, False

    def get_node_ids(self):
        gone = {message.metadata.dst_node_id for message in self.pending.values()}
        self.missed = bool(gone)
        return super().get_node_ids() - gone

    def pull_messages(self, message_ids):
        return super().pull_messages(message_ids) if self.answers and self.missed else []


def test_a_supernode_that_leaves_ends_the_wait_unless_it_has_answered(monkeypatch):
    monkeypatch.setattr(dispatcher, "_ROLL_CALL_SECONDS", 0.0)
    with dispatcher.Dispatcher(Deserted(answers=True)) as sender:
        assert sender.send("query.capacity", RecordDict()).result(30)["capacity"]["nodes"] == 2
    with (
        dispatcher.Dispatcher(Deserted(answers=False)) as sender,
        pytest.raises(dispatcher.ClientError, match=r"SuperNode \d+ is gone"),
    ):
        sender.send("query.capacity", RecordDict()).result(30)


def test_a_users_model_with_dropout_repeats_and_its_buffers_are_no_drift(tmp_path):
    (tmp_path / "dropout_model.py").write_text(DROPOUT_MODEL)
    settings = {"model": "dropout_model:build", "code_dir": str(tmp_path), "num_server_rounds": 2}
    one, other = (run_app(tmp_path / str(n), nodes=n, lr=1e-4, **settings) for n in (1, 4))
    assert results(one) == results(other)
    assert max(series(one, "drift-max")) < 0.01
    assert load_file(one.model_file)["2.num_batches_tracked"].dtype == np.int64

    (tmp_path / "dropout_model.py").write_text(DROPOUT_MODEL.replace("Dropout()", "Dropout(0.1)"))
    with pytest.raises(ValueError, match="code of the model changed"):
        run_app(tmp_path / "1", lr=1e-4, **settings)


def test_fedprox_at_mu_zero_is_fedavg_and_another_seed_is_not(tmp_path):
    fedavg = results(run_app(tmp_path / "a", num_server_rounds=3))
    assert (
        results(run_app(tmp_path / "b", num_server_rounds=3, strategy="fedprox", proximal_mu=0))
        == fedavg
    )
    assert results(run_app(tmp_path / "c", num_server_rounds=3, seed=1))[1] != fedavg[1]


def test_the_saved_model_has_the_reported_accuracy(tmp_path):
    store, digits = run_app(tmp_path, model="logistic", eval_every=4), load_dataset("digits")
    weights = load_file(store.model_file)
    scores = (
        digits.test_inputs.reshape(-1, 64) @ weights["layers.0.weight"].T + weights["layers.0.bias"]
    )
    assert series(store, "accuracy")[-1] == np.mean(scores.argmax(1) == digits.test_labels) > 0.7
    assert [row["round"] for row in store.rounds() if "accuracy" in row] == [0, 4, 8, 10]


def test_the_clients_are_those_of_the_modm_partitioner(tmp_path):
    store = run_app(tmp_path, num_server_rounds=1, mixture="bimodal", seed=7)
    modm = MoDM.from_mixture(parse_mixture("bimodal", 10), 20, seed=7, use_all_rows="auto")
    modm.partition(load_dataset("digits").train_labels)
    assert np.array_equal(store.clients()["label-counts"], modm.counts)


@pytest.mark.parametrize(("nodes", "clients"), [(2, 20), (7, 7)])
def test_clients_default_to_the_supernodes_if_there_are_enough(tmp_path, nodes, clients):
    store = run_app(tmp_path, nodes=nodes, num_clients=0, num_server_rounds=1)
    assert len(store.clients()["label-counts"]) == clients


def test_stragglers_do_less_or_are_dropped(tmp_path):
    base = {"num_server_rounds": 2, "local_epochs": 2, "client_sizes": 32}
    variants = [{}, {"stragglers": 0.5}, {"stragglers": 0.5, "drop_stragglers": True}]
    rows = [run_app(tmp_path / str(i), **base, **v).rounds()[1] for i, v in enumerate(variants)]
    assert [(r["drift-clients"], r["local-steps"]) for r in rows] == [(10, 40), (10, 30), (5, 20)]


@pytest.mark.parametrize(
    ("name", "options", "most_classes"),
    [("iid", {}, 10), ("pathological", {"num-classes-per-partition": 2}, 2)],
)
def test_flowers_partitioners_feed_a_run(tmp_path, name, options, most_classes):
    store = run_app(
        tmp_path, num_server_rounds=1, partitioner=name, partitioner_options=json.dumps(options)
    )
    counts = store.clients()["label-counts"]
    assert counts.sum() == 1437
    assert (counts > 0).sum(axis=1).max() == most_classes


def test_synthetic_data_bring_their_own_clients(tmp_path):
    settings = {"dataset": "synthetic:1,1", "model": "logistic", "num_clients": 0}
    store = run_app(tmp_path, num_server_rounds=1, fraction_train=0.333, batch_size=64, **settings)
    assert len(store.clients()["label-counts"]) == 30
    assert series(store, "drift-clients") == [10]


def test_a_plain_run_refuses_idle_settings_and_other_results(tmp_path):
    with pytest.raises(
        ValueError, match='proximal-mu has no effect here: it needs strategy = "fedprox"'
    ):
        run_app(tmp_path, proximal_mu=0.5)
    before = results(store := run_app(tmp_path, num_server_rounds=1))
    with pytest.raises(ValueError, match=r"lr was 0\.1, now 0\.2"):
        run_app(tmp_path, num_server_rounds=1, lr=0.2)
    assert results(store) == before
