import json
import math
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unbitrium_flwr.control import (
    Decision,
    DriftController,
    InverseDriftMu,
    LossDrivenMu,
    Signal,
    TablePolicy,
)
from unbitrium_flwr.control.controller import ControlState
from unbitrium_flwr.control.presets import CONTROLLERS
from unbitrium_flwr.control.verdict import Memory

signals = st.builds(
    Signal,
    drift=st.floats(0, 1e30) | st.floats(0, 2) | st.just(math.inf),
    harm=st.sampled_from([0, 0, 0.3, 50, math.inf]),
    mean_square=st.floats(1e-300, 1e30),
    diverged_share=st.floats(0, 1),
    loss=st.floats(0, 10),
    lr=st.floats(1e-4, 50),
    epochs=st.just(8),
    mu=st.sampled_from([0.0, 0.1]),
)


@pytest.mark.parametrize("name", CONTROLLERS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(rounds=st.lists(st.tuples(signals, st.booleans()), max_size=25))
def test_every_controller_keeps_its_bounds_and_its_state_survives_json(name, rounds):
    controller, state, discards = CONTROLLERS[name](), ControlState(), 0
    for signal, confirmed in rounds:
        state = controller.update(state, signal, confirmed)
        own = {"lr": signal.lr, "local-epochs": signal.epochs}
        sent = own | controller.changes(state, own, "mu")
        assert 1e-4 * signal.lr * (1 - 1e-12) <= sent["lr"] <= signal.lr
        assert sent["local-epochs"] in range(1, 9)
        assert 0 <= sent.get("mu", 0) <= 10
        assert sent["lr"] * sent.get("mu", 0) <= 0.5 + 1e-12
        discards = discards + 1 if state.decision.discard else 0
        assert discards <= controller.max_discards
        saved = json.loads(json.dumps(asdict(Memory(control=state)), allow_nan=False))
        assert Memory.from_dict(saved).control == state


@pytest.mark.parametrize("drift", [0.005, 0.05, 0.49, 0.5, 1, 1e9])
def test_no_drift_alone_moves_the_default_policy(drift):
    decision = TablePolicy()(Signal(drift=drift), Decision())
    assert decision.is_neutral
    assert not decision.discard


@pytest.mark.parametrize(("harm", "lr_scale"), [(0.3, 1 / 4), (9, 1 / 4), (10, 1 / 8)])
def test_harm_cuts_the_rate_by_its_size(harm, lr_scale):
    decision = TablePolicy()(Signal(drift=0.01, harm=harm), Decision())
    assert (decision.discard, decision.settings) == (True, (lr_scale, 1, None))


@pytest.mark.parametrize(
    ("drifts", "discards"),
    [
        pytest.param([1e3 / 8, 0.9, 0.6], [0, 0, 0], id="a small start, in proportion and falling"),
        pytest.param([2, 0.3], [1, 0], id="still unstable"),
        pytest.param([0.3, 0.6], [0, 1], id="a relapse"),
    ],
)
def test_after_harm_high_drift_is_discarded_unless_it_is_recovery(drifts, discards):
    decision, seen = TablePolicy()(Signal(drift=0.01, harm=1e3), Decision()), []
    for drift in drifts:
        decision = TablePolicy()(Signal(drift=drift), decision)
        seen.append(decision.discard)
    assert seen == discards


def test_moderate_drift_after_trouble_adds_a_gentle_mu_but_never_lowers_the_users():
    throttled = Decision(lr_scale=0.5, memory={"ceiling": 0.5})
    assert TablePolicy()(Signal(drift=0.2), throttled).settings == (0.5, 1, 0.01)
    assert TablePolicy()(Signal(drift=0.2, mu=0.3), throttled).mu is None
    assert TablePolicy()(Signal(drift=0.4), throttled).lr_scale == pytest.approx(0.5 * 0.3 / 0.4)


def test_the_rate_returns_to_a_quarter_of_the_failed_one_and_beyond_only_in_calm_rounds():
    decision = TablePolicy()(Signal(drift=0.01, harm=1e3), Decision())
    for _ in range(10):
        decision = TablePolicy()(Signal(drift=0.15), decision)
    assert decision.lr_scale == 1 / 4
    for _ in range(10):
        decision = TablePolicy()(Signal(drift=0.05), decision)
    assert decision.lr_scale == pytest.approx(1.02**10 / 4)


def test_the_other_levers_join_in_when_two_cuts_have_not_helped():
    decision = Decision()
    for _ in range(3):
        decision = TablePolicy()(Signal(drift=0.6, harm=0.6), decision)
    assert decision.settings == (1 / 64, 1 / 2, 0.04)


@pytest.mark.parametrize(("lever", "place"), [("lr", 0), ("epochs", 1), ("mu", 2)])
def test_each_lever_works_alone_and_returns_when_drift_calms(lever, place):
    policy, decision, neutral = TablePolicy(lever), Decision(), Decision().settings
    for drift in (3, 3, 3, 0.4):
        decision = policy(Signal(drift=drift, harm=drift // 1), decision)
    moved = [now != own for now, own in zip(decision.settings, neutral, strict=True)]
    assert moved == [index == place for index in range(3)]
    for _ in range(400):
        decision = policy(Signal(drift=0.02), decision)
    assert decision.is_neutral


def test_the_heuristic_is_one_over_the_mean_square_capped_at_ten():
    controller = DriftController(InverseDriftMu())
    mus = [
        controller.update(ControlState(), Signal(drift=0.1, mean_square=square), True).decision.mu
        for square in (5.0, 1e-4)
    ]
    assert mus == [0.2, 10]


def test_the_loss_driven_rule_is_the_papers():
    decision, mus = Decision(), []
    for loss in (1, 2, 3, 2.9, 2.8, 2.7, 2.6, 2.5, 2.4):
        decision = LossDrivenMu()(Signal(drift=0.1, loss=loss), decision)
        mus.append(decision.mu)
    assert mus == pytest.approx([0, 0.1, 0.2, 0.2, 0.2, 0.2, 0.2, 0.1, 0.1])
    with pytest.raises(ValueError, match="train-loss"):
        LossDrivenMu()(Signal(drift=0.1), decision)


@pytest.mark.parametrize(
    "bad", [{"min_lr_scale": 0}, {"min_epochs": 0}, {"max_mu": math.nan}, {"max_discards": -1}]
)
def test_bad_bounds_are_named(bad):
    ((name, value),) = bad.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        DriftController(**bad)


def test_bad_policies_are_refused():
    with pytest.raises(ValueError, match="momentum"):
        TablePolicy(["momentum"])
    with pytest.raises(TypeError, match="instance"):
        DriftController(TablePolicy)
    with pytest.raises(ValueError, match="NaN"):
        DriftController(lambda *_: Decision(mu=math.nan)).update(ControlState(), Signal(drift=0), 1)
