"""Networks that die of a high rate although their drift is never High."""

import json
import logging

import numpy as np
import pytest

from tests.control.federation import START, Federation, descend, distance_to_optimum
from tests.in_process import results, run_app, series
from tests.strategies.harness import Client, bits
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import TablePolicy
from unbitrium_flwr.control.collapse import Vitals, weight_share
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.study import load_rounds

NET = START | {"bias": np.zeros(1)}


def fragile(model, config, index):
    """A rate above 1 makes the bias negative, and from then on nothing else moves."""
    weights = {name: model[name] for name in START}
    if model["bias"][0] < 0:
        return Client(weights | {"bias": model["bias"] - 0.01})
    if config["lr"] > 1:
        return Client({name: 0.8 * array for name, array in model.items()} | {"bias": -np.ones(1)})
    client = descend(weights, config, index)
    return Client(client.model | {"bias": model["bias"]}, client.weight, client.metrics)


def scripted(*moves):
    """Clients that move each weight and the bias by the next pair of amounts."""

    def train(model, config, index):
        weights, bias = moves[config["step"]]
        return Client({n: a + (bias if n == "bias" else weights) for n, a in model.items()})

    return train


def federation(api, train=fragile, inner=None, policy=None, model=NET):
    controller = DriftController(policy or TablePolicy())
    strategy = api.wrap(inner or api.make(), controller=controller)
    return Federation(api, strategy, train, model=dict(model))


def at(lr):
    return lambda number: {"lr": lr, "step": number - 1}


def test_a_dead_network_is_brought_back_and_trained_at_a_lower_rate(api, caplog):
    caplog.set_level(logging.INFO, logger="flwr")
    run = federation(api).play(2, at(2.0))
    assert run.series("drift-severity") == [2, 0]
    assert run.series("control-discarded") == run.series("control-rolled-back") == [0, 1]
    assert bits(run.model) == bits(NET)
    assert (
        "Controller, round 2: Minimal drift, which has left the weights: the network has died; "
        "round discarded, and the last good model is back; next: lr x0.25"
    ) in caplog.messages
    run.play(2, at(2.0))
    assert distance_to_optimum({name: run.model[name] for name in START}) < 0.02


def test_a_late_death_loses_only_the_round_that_caused_it(api):
    run = federation(api).play(3, at(0.2))
    trained = run.model
    assert bits(run.play(2, at(2.0)).model) == bits(trained)


ROUGH, SAGGING, DEAD, CALM = (0.2, 0), (0.01, 0.08), (0, 0.08), (0.01, 0)


def test_a_slow_death_goes_back_to_before_it_began(api):
    run = federation(api, scripted(CALM, ROUGH, SAGGING, SAGGING, DEAD)).play(1, at(0.1))
    before = run.model
    assert run.play(4, at(0.1)).series("control-rolled-back") == [0, 0, 0, 0, 1]
    assert bits(run.model) == bits(before)


@pytest.mark.parametrize(
    "moves",
    [
        pytest.param([ROUGH, (1e-5, 0)], id="converged"),
        pytest.param([ROUGH, (0, 0)], id="rate of zero"),
        pytest.param([ROUGH, SAGGING, CALM], id="recovered by itself"),
        pytest.param([CALM, DEAD], id="no round was rough enough to kill"),
        pytest.param([ROUGH, SAGGING, SAGGING, SAGGING, DEAD], id="too long ago"),
        pytest.param([(0.02, 1), (0.005, 1), (0.02, 0.1)], id="statistics outweigh the weights"),
    ],
)
def test_other_falls_in_drift_are_left_alone(api, moves):
    run = federation(api, scripted(*moves)).play(len(moves), at(0.1))
    assert not any(run.series("control-discarded"))
    assert run.strategy.fallback is None


def test_freezing_a_layer_is_no_death(api):
    def head_only_from_round_two(model, config, index):
        moved = {"b": model["b"] + 0.2, "bias": model["bias"] + 0.1}
        return Client(model | moved | ({} if config["step"] else {"a": model["a"] + 0.2}))

    run = federation(api, head_only_from_round_two).play(3, at(0.1))
    assert run.series("control-discarded") == [0, 0, 0]


def test_nothing_is_rolled_back_under_a_stateful_strategy_or_without_the_rate_as_a_lever(api):
    momentum = api.make("FedAvgM", NET, server_momentum=0.9)
    for run in (federation(api, inner=momentum), federation(api, policy=TablePolicy("mu"))):
        assert run.play(3, at(2.0)).series("control-discarded") == [0, 0, 0]


def test_clients_that_ignore_the_rate_are_not_rolled_back_forever(api):
    def stubborn(model, config, index):
        return fragile(model, {"lr": 2.0}, index)

    rolled_back = federation(api, stubborn).play(20, at(2.0)).series("control-rolled-back")
    assert any(rolled_back)
    assert not any(rolled_back[14:])


@pytest.mark.parametrize("with_fallback", [True, False])
def test_a_restored_state_rolls_back_if_it_has_the_model_for_it(api, with_fallback):
    run = federation(api).play(1, at(2.0))
    state, fallback = json.loads(json.dumps(run.strategy.state_dict())), run.strategy.fallback
    run.strategy = federation(api).strategy
    run.strategy.load_state_dict(state, fallback if with_fallback else None)
    assert run.play(1, at(2.0)).history[1]["control-discarded"] == with_fallback


def test_a_state_from_before_deaths_were_watched_for_loads(api):
    run = federation(api).play(1, at(0.2))
    state = run.strategy.state_dict()
    del state["steering"]["vitals"]
    run.strategy.load_state_dict(state)
    assert run.play(2, at(2.0)).series("control-rolled-back") == [0, 0, 1]


def test_a_linear_model_cannot_die():
    assert weight_share({"w": 0.0, "bias": 1.0}, matrices={"w"}) is None
    assert not Vitals(1.0).has_collapsed(None)


def test_a_real_network_that_dies_is_rescued_and_resumes_exactly(tmp_path, monkeypatch):
    def lenet(folder, **settings):
        data = {"dataset": "digits", "partitioner": "iid", "num_clients": 4, "fraction_train": 1.0}
        training = {"model": "lenet", "lr": 3.0, "batch_size": 20, "local_epochs": 1}
        return run_app(tmp_path / folder, 1, **data, **training, num_server_rounds=12, **settings)

    plain, steered = lenet("plain"), lenet("steered", controller="default")
    assert max(series(plain, "relative-drift-mean")) < 0.5
    assert max(series(plain, "accuracy")) < 0.2 < 0.4 < max(series(steered, "accuracy"))
    assert series(steered, "control-rolled-back")[:2] == [0, 1]

    def commit_up_to_the_death(store, row, checkpoint, commit=RunStore.commit):
        if row["round"] > 1:
            raise RuntimeError("power cut")
        commit(store, row, checkpoint)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power cut"):
        patch.setattr(RunStore, "commit", commit_up_to_the_death)
        lenet("broken", controller="default")
    assert load_rounds(tmp_path / "broken")["round"].max() == 1
    assert results(lenet("broken", controller="default")) == results(steered)
