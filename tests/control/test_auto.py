"""`DriftController.auto()`: look-ahead momentum and averaging, on the server alone."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.control.federation import START, Federation, distance_to_optimum
from tests.strategies.harness import APIS, Client, bits, record
from unbitrium_flwr import DriftController
from unbitrium_flwr.control.acceleration import Acceleration, Pace

MESSAGE, FIT = APIS
CURVATURE = np.array([0.02] * 100 + [0.4] * 100)
FAR = {"w": np.full(200, 9.0)}


def skewed(model, config, index):
    """A bowl around 5, whose steep half each cohort pulls to a place of its own."""
    pull = np.random.default_rng(config["number"]).normal(size=200) * (CURVATURE > 0.1)
    return Client(model | {"w": model["w"] + CURVATURE * (5 + pull - model["w"])})


def numbered(number):
    return {"number": number}


def federation(api, train=skewed, inner=None, model=FAR, auto=True):
    controller = DriftController.auto() if auto else None
    strategy = api.wrap(inner or api.make(), controller=controller)
    return Federation(api, strategy, train, clients=2, model=dict(model))


def recording(sent, train):
    def record_and_train(model, config, index):
        if not index:
            sent.append(model)
        return train(model, config, index)

    return record_and_train


def test_four_rounds_on_paper(api):
    """Updates 1, 1, 1, -1; momentum 0, 1/3, 1/2, then an overshoot; averaging 0, 0, 0, 1/2."""
    sent = []

    def train(model, config, index):
        return Client({"w": model["w"] + (1 if config["number"] < 4 else -1)})

    run = federation(api, recording(sent, train), model={"w": np.full(1, 100.0)}).play(4, numbered)
    ahead = 102 + 1 / 3 + 1 + (1 + 1 / 3) / 2
    assert [model["w"][0] for model in sent] == pytest.approx([100, 101, 102 + 1 / 3, ahead])
    assert run.series("control-momentum") == pytest.approx([0, 1 / 3, 1 / 2, 0])
    assert run.series("control-averaging") == [0, 0, 0, 1 / 2]
    assert run.series("control-agreement") == [None, 1, 1, -1]
    assert run.model["w"] == pytest.approx((103 + 1 / 3 + ahead - 1) / 2)


def test_it_creeps_faster_and_shakes_less_than_fedavg(api):
    errors = [
        np.abs(federation(api, auto=auto).play(40, numbered).model["w"] - 5) for auto in (0, 1)
    ]
    flat, steep = (slice(None, 100), slice(100, None))
    assert errors[1][flat].mean() < errors[0][flat].mean() / 2
    assert errors[1][steep].mean() < errors[0][steep].mean() / 1.2


@pytest.mark.parametrize("contraction", [0.05, 0.5, 1.0, 1.5, 1.9])
def test_without_noise_it_converges_wherever_fedavg_does(api, contraction):
    def train(model, config, index):
        return Client({"w": model["w"] + contraction * (5 - model["w"])})

    fedavg, auto = (federation(api, train, auto=auto).play(30).model["w"] for auto in (0, 1))
    assert np.abs(auto - 5).max() <= max(np.abs(fedavg - 5).max(), 1e-2)


def test_statistics_are_never_extrapolated_and_are_averaged_like_the_weights():
    sent = []

    def train(model, config, index):
        number, client = config["number"], skewed(model, config, index)
        client.model |= {"bn.running_var": np.full(1, 0.1**number), "steps": np.array(number)}
        return client

    model = FAR | {"bn.running_var": np.ones(1), "steps": np.array(0), "mask": np.array([-np.inf])}
    run = federation(MESSAGE, recording(sent, train), model=model).play(12, numbered)
    assert [model["bn.running_var"][0] for model in sent] == pytest.approx(
        0.1 ** np.arange(12), rel=1e-6
    )
    expected = 1.0
    for number, past in enumerate(run.series("control-averaging"), 1):
        expected = past * expected + (1 - past) * 0.1**number
    assert run.model["bn.running_var"] == pytest.approx(expected)
    assert (run.model["steps"], run.model["mask"], past > 0.5) == (12, -np.inf, True)


@pytest.mark.parametrize("inner", [{"cls": "FedAvgM", "server_momentum": 0.5}, {"cls": "FedAdam"}])
def test_around_a_server_optimiser_clients_get_just_what_it_would_send(api, inner):
    sent = {auto: [] for auto in (False, True)}
    for auto, models in sent.items():
        strategy = api.make(model=FAR, **inner)
        run = federation(api, recording(models, skewed), strategy, auto=auto).play(12, numbered)
    assert list(map(bits, sent[True])) == list(map(bits, sent[False]))
    assert not any(run.series("control-momentum"))


@pytest.mark.parametrize("own_momentum", [0.0, 0.5])
def test_a_users_own_server_momentum_is_noticed(own_momentum):
    class Own(MESSAGE.flower.FedAvg):
        velocity = 0

        def configure_train(self, server_round, arrays, config, grid):
            self.w = arrays["w"].numpy()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            update = super().aggregate_train(server_round, replies)[0]["w"].numpy() - self.w
            self.velocity = own_momentum * self.velocity + update
            return record({"w": self.w + self.velocity}), None

    run = federation(MESSAGE, inner=MESSAGE.make(Own)).play(6, numbered)
    assert any(run.series("control-momentum")) == (not own_momentum)


def test_it_follows_a_model_that_the_caller_changed(api):
    sent = []
    run = federation(api, recording(sent, skewed)).play(10, numbered)
    returned = run.model
    assert bits(sent[-1]) != bits(returned)
    run.model = changed = {"w": np.full(200, -50.0)}
    run.play(1, numbered)
    assert bits(sent[-1]) == bits(changed)
    assert bits(run.model) == bits(skewed(changed, numbered(11), 0).model)


@pytest.mark.parametrize("pause", [1, 2, 9])
def test_it_resumes_exactly_from_at_most_three_more_models(api, pause):
    whole = federation(api).play(14, numbered)
    broken = federation(api).play(pause, numbered)
    state, arrays = json.loads(json.dumps(broken.strategy.state_dict())), broken.strategy.fallback
    assert len([name for name in arrays if not name.startswith("@shown")]) <= 3
    broken.strategy = federation(api).strategy
    broken.strategy.load_state_dict(state, arrays)
    broken.play(14 - pause, numbered)
    assert (broken.history, bits(broken.model)) == (whole.history, bits(whole.model))


def test_a_round_without_replies_loses_neither_the_average_nor_the_momentum(api):
    def failing(model, config, index):
        return Client({"w": b""}) if config["number"] is False else skewed(model, config, index)

    whole = federation(api).play(10, numbered)
    gap = federation(api, failing).play(7, numbered).play(1, lambda _: {"number": False})
    assert bits(gap.play(3, lambda number: numbered(number - 1)).model) == bits(whole.model)


@pytest.mark.parametrize("lr", [8.0, 80.0])
def test_it_rescues_like_the_default_controller(api, lr):
    run = Federation(api, api.wrap(api.make(), controller=DriftController.auto()), model=START)
    assert distance_to_optimum(run.play(20, lambda _: {"lr": lr}).model) < 0.05


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.none() | st.floats(-1, 1), st.sampled_from([None, True, False]))))
def test_the_pace_keeps_its_bounds(rounds):
    pace, optimiser_seen = Pace(), False
    for agreement, plain in rounds:
        pace, optimiser_seen = (
            Acceleration().step(pace, agreement, plain),
            optimiser_seen or plain is False,
        )
        assert 0 <= pace.momentum <= (0 if optimiser_seen else 0.9)
        assert 0 <= pace.averaging <= 5 / 6
