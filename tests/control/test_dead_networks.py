"""Networks that die of a high rate although their drift is never High."""

import json
import logging

import numpy as np
import pytest

from tests.control.federation import Federation
from tests.in_process import results, run_app, series
from tests.strategies.harness import Client, bits
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import Signal
from unbitrium_flwr.control.harm import Move
from unbitrium_flwr.control.verdict import Fate, Judge, Memory, Observation
from unbitrium_flwr.results.store import RunStore
from unbitrium_flwr.study import load_rounds

UNITS = 50
RNG = np.random.default_rng(99)
NET = {"in": RNG.normal(size=(UNITS, 6)), "out": RNG.normal(size=(UNITS, 3)), "bias": np.zeros(3)}


def play(api, *rounds, controller=DriftController(), model=NET, decay=1.0):  # noqa: B008
    """Each round is a step's size, the units of each matrix that move, and optionally a loss."""

    def train(model, config, index):
        size, units, *loss = rounds[config["step"]]
        rng, moved = np.random.default_rng(config["step"]), {}
        for k, (name, array) in enumerate(model.items()):
            step = size * rng.normal(size=array.shape)
            if array.ndim > 1:
                step[units if isinstance(units, int) else units[k] :] = 0
            moved[name] = decay * array + step
        return Client(moved, 1, {"loss": loss[0]} if loss else {})

    run = Federation(api, api.wrap(api.make(), controller=controller), train, model=dict(model))
    return run.play(len(rounds), lambda number: {"lr": 1.0, "step": number - 1})


ROUGH, CALM, SAGGING, DEAD = (0.5, UNITS), (0.01, UNITS), (0.01, 20), (0.01, 0)


@pytest.mark.parametrize("decay", [1.0, 0.99])
@pytest.mark.parametrize("death", [[DEAD], [(0.01, 9)], [SAGGING, SAGGING, (0.01, 1)]])
def test_a_death_goes_back_to_the_model_before_it_began(api, caplog, death, decay):
    caplog.set_level(logging.INFO, logger="flwr")
    run = play(api, CALM, ROUGH, *death, decay=decay)
    assert run.series("control-rolled-back") == [0] * (len(death) + 1) + [1]
    assert bits(run.model) == bits(play(api, CALM, decay=decay).model)
    assert "the network died" in caplog.text
    assert run.history[-1]["control-lr-scale"] == 1 / 4


@pytest.mark.parametrize(
    "rounds",
    [
        pytest.param([ROUGH, (1e-5, UNITS)], id="converged"),
        pytest.param([ROUGH, (0, UNITS)], id="rate of zero"),
        pytest.param([ROUGH, SAGGING, CALM], id="recovered by itself"),
        pytest.param([CALM, DEAD], id="no round was rough enough to kill"),
        pytest.param([ROUGH, SAGGING, (0.01, 10), *[(0.01, 5)] * 3], id="grew sparse slowly"),
        pytest.param([ROUGH, (0.01, (0, UNITS))], id="a layer was frozen"),
        pytest.param([ROUGH, (0.01, (1, UNITS))], id="an embedding saw few tokens"),
    ],
)
def test_other_stillness_is_left_alone(api, rounds):
    run = play(api, *rounds)
    assert not any(run.series("control-discarded"))
    assert run.strategy.fallback is None


@pytest.mark.parametrize(("loss", "rolled_back"), [(1.8, 1), (0.4, 0)])
def test_the_loss_decides_on_a_network_that_has_lost_most_of_its_units(api, loss, rolled_back):
    run = play(api, (*ROUGH, 2.0), (0.01, 14, loss))
    assert run.series("control-rolled-back") == [0, rolled_back]


def test_without_a_controller_only_a_wholly_dead_network_is_stopped(api):
    dead = play(api, ROUGH, DEAD, DEAD, controller=None)
    assert "died" in dead.strategy.stop_reason
    assert bits(dead.model) == bits(NET)
    assert play(api, ROUGH, *[(0.01, 5)] * 9, controller=None).strategy.stop_reason is None


def test_clients_that_ignore_the_rate_are_not_rolled_back_forever(api):
    run = play(api, *[ROUGH, DEAD] * 4, *[DEAD] * 5)
    assert any(run.series("control-rolled-back"))
    assert "ignore" in run.strategy.stop_reason


@pytest.mark.parametrize("with_fallback", [True, False])
def test_a_restored_state_rolls_back_if_it_has_the_model_for_it(api, with_fallback):
    rough = play(api, ROUGH)
    run = play(api, CALM, DEAD)
    del run.history[1]
    state = json.loads(json.dumps(rough.strategy.state_dict()))
    run.strategy.load_state_dict(state, rough.strategy.fallback if with_fallback else None)
    assert run.play(1, lambda _: {"step": 1}).history[1]["control-discarded"] == with_fallback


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

    with monkeypatch.context() as patch, pytest.raises(Exception, match="power cut"):
        patch.setattr(RunStore, "commit", commit_up_to_the_death)
        lenet("broken", controller="default")
    assert load_rounds(tmp_path / "broken")["round"].max() == 1
    assert results(lenet("broken", controller="default")) == results(steered)


@pytest.mark.parametrize(
    ("controller", "confirmed", "loss", "agreement", "fate"),
    [
        (DriftController.auto(), True, 1.5, 0.1, Fate.UNDONE),
        (DriftController.auto(), True, 1.5, 0.9, Fate.KEPT),
        (DriftController.auto(), True, 0.5, 0.1, Fate.KEPT),
        (DriftController.auto(), False, 1.5, 0.1, Fate.KEPT),
        (DriftController(), True, 1.5, 0.1, Fate.KEPT),
    ],
)
def test_only_auto_rescues_a_half_dead_network_and_only_if_it_can_help(
    controller, confirmed, loss, agreement, fate
):
    judge, memory = Judge(controller, stops=True), Memory()
    for moving, reported in ((100, 2.0), (55, loss)):
        move = Move(norm=1, length=0.3, new_norm=1, moving=(moving, moving), loss=reported)
        seen = Observation(
            signal=Signal(drift=0.4), confirmed=confirmed, move=move, agreement=agreement
        )
        memory, verdict = judge.decide(memory, seen)
    assert verdict.fate is fate
