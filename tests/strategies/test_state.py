import importlib
import random
import threading
from collections import defaultdict, deque

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg

from tests.strategies.harness import MessageApi, bits, record, small_model, trained
from unbitrium_flwr.strategies import sample_repeatably
from unbitrium_flwr.strategies.flower.state import ARRAYS, StrategyState, UnsavableStateError

STATEFUL = {
    "FedAvgM": {"server_momentum": 0.9},
    "FedAdam": {},
    "FedYogi": {},
    "FedAdagrad": {},
    "adaptive clipping": {},
}


def build(api, name, model):
    if name != "adaptive clipping":
        return api.make(name, model, **STATEFUL[name])
    inner = api.make("FedAvgM", model, server_momentum=0.5)
    inner = sample_repeatably(inner, 0, nodes=range(4)) if api.name == "message" else inner
    return api.flower.DifferentialPrivacyServerSideAdaptiveClipping(
        inner, noise_multiplier=0.1, num_sampled_clients=4
    )


def rounds(api, strategy, model, numbers):
    for number in numbers:
        np.random.seed(number)  # noqa: NPY002  (Flower's noise)
        model, _ = api.run(strategy, model, trained(model, 4, seed=number), number)
    return model


@pytest.mark.parametrize("name", STATEFUL)
def test_flowers_strategies_go_on_exactly(api, name):
    start = small_model()
    first = build(api, name, start)
    state = StrategyState(first)
    middle = rounds(api, first, start, [1, 2])
    saved = state.save()
    unbroken = rounds(api, first, middle, [3, 4])

    StrategyState(resumed := build(api, name, start)).load(saved)
    assert bits(rounds(api, resumed, middle, [3, 4])) == bits(unbroken)
    assert saved[ARRAYS]


def test_the_spent_privacy_budget_is_kept():
    pytest.importorskip("dp_accounting")
    from flwr.supercore import privacy_accounting as accounting
    from flwr.supercore.privacy_accounting.rdp_accountant import RdpAccountant

    def private():
        relation, method = accounting.NeighboringRelation, accounting.SamplingMethod
        config = accounting.PrivacyConfig(
            1e-5, 4, relation.ADD_OR_REMOVE_ONE, method.NO_AMPLIFICATION
        )
        return DifferentialPrivacyServerSideFixedClipping(
            FedAvg(), 1.0, 1.0, 4, accountant=RdpAccountant(config)
        )

    state, clients = StrategyState(old := private()), trained(small_model(), 1) * 4
    MessageApi().run(old, small_model(), clients, 1)
    MessageApi().prepare(old, small_model(), clients, 2)
    StrategyState(new := private()).load(state.save())
    assert new.privacy_spent() == old.privacy_spent()
    MessageApi().run(new, small_model(), clients, 2)
    assert new.privacy_spent().num_releases == 2


class Ledger:
    """Like an accountant: it holds what cannot be stored, and knows how to store itself."""

    def __init__(self):
        self.backend, self.spent = iter(()), 0

    def state_dict(self):
        return {"spent": self.spent}

    def load_state_dict(self, state):
        self.spent = state["spent"]


class Helper:
    def __init__(self, owner):
        self.owner, self.calls = owner, 0


class Own(FedAvg):
    def __init__(self, beta=0.5):
        super().__init__()
        self.beta, self.gone, self.lock = beta, 1, threading.Lock()
        self.chosen, self.choices = min, [min, max]
        self.helper, self.ledger, self.schedule = Helper(self), Ledger(), lambda n: beta / n


def test_a_users_values_come_back_with_their_types_and_sharing():
    state = StrategyState(old := Own())
    old.by_node = defaultdict(list, {2**64 - 1: [np.float32(0.1), (b"\xff", None, float("inf"))]})
    old.window, old.seen = deque([1, 2], maxlen=2), {3}
    old.shared = old.alias = np.arange(3.0)
    old.records = [record(small_model()), ConfigRecord({"a": b"1"}), MetricRecord({"b": [1.5]})]
    old.generators = [np.random.default_rng(), np.random.RandomState(), random.Random()]
    old.helper.calls, old.ledger.spent = 2, 7
    old.late, old.chosen = Helper(old), old.choices[1]
    del old.gone

    StrategyState(new := Own(beta=0.9)).load(state.save())
    for name in ("by_node", "window", "seen", "shared", "records"):
        assert repr(getattr(new, name)) == repr(getattr(old, name))
    assert [g.random() for g in new.generators] == [g.random() for g in old.generators]
    assert new.alias is new.shared and new.helper.owner is new and not hasattr(new, "gone")
    assert new.late.owner is new and new.chosen is max
    assert (new.helper.calls, new.ledger.spent) == (2, 7)
    assert new.beta == new.schedule(1) == 0.9


def test_a_torch_optimiser_stays_tied_to_its_weights():
    torch = pytest.importorskip("torch")

    def build():
        strategy = Own()
        strategy.weights = [torch.ones(2, requires_grad=True)]
        strategy.optimizer = torch.optim.SGD(strategy.weights, lr=0.5, momentum=0.5)
        return strategy

    def step(strategy):
        strategy.weights[0].grad = torch.ones(2)
        strategy.optimizer.step()
        return strategy.weights[0].tolist()

    state = StrategyState(old := build())
    step(old)
    StrategyState(new := build()).load(state.save())
    assert step(new) == [-0.25, -0.25]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (threading.Thread(), "Own.late holds a Thread"),
        ([iter(())], "Own.late holds a tuple_iterator"),
        (lambda: 1, "Own.late holds a function"),
        (np.array(["text"]), "array of <U4"),
        ([flat := np.zeros(4), flat[:2]], "shares its memory"),
    ],
)
def test_what_cannot_come_back_is_named(value, cause):
    state = StrategyState(strategy := Own())
    strategy.late = value
    with pytest.raises(UnsavableStateError, match=cause):
        state.save()


VELOCITY = {"w": np.zeros(2)}


@pytest.mark.parametrize("place", ["VELOCITY", "count", "Leaky"])
def test_state_outside_the_strategy_is_noticed(place):
    count = 0

    class Leaky(FedAvg):
        history = []  # noqa: RUF012

        def work(self):
            nonlocal count
            count += place == "count"
            VELOCITY["w"] += place == "VELOCITY"
            self.history.extend([1] * (place == "Leaky"))

    state = StrategyState(strategy := Leaky())
    state.save()
    strategy.work()
    with pytest.raises(UnsavableStateError, match=place):
        state.save()


@pytest.mark.parametrize("way", ["through_the_module", "through_a_function"])
def test_state_in_another_of_the_users_modules_is_noticed(tmp_path, monkeypatch, way):
    (tmp_path / f"{way}.py").write_text(
        "calls = 0\ndef count():\n    global calls\n    calls += 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    ledger, secret = importlib.import_module(way), random.SystemRandom()
    count = ledger.count

    class Direct(FedAvg):
        def work(self):
            ledger.calls += 1 + secret.random()

    class Indirect(FedAvg):
        rate: float

        def work(self):
            count()

    state = StrategyState(strategy := Direct() if way == "through_the_module" else Indirect())
    assert Indirect.__annotations__ == {"rate": float}  # Computing them changes no state.
    state.save()
    strategy.work()
    with pytest.raises(UnsavableStateError, match="calls"):
        state.save()


def test_another_strategys_state_is_refused():
    with pytest.raises(ValueError, match="was a Own, and is a FedAvg"):
        StrategyState(FedAvg()).load(StrategyState(Own()).save())
