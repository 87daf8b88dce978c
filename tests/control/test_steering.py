import copy
import json
import logging
from functools import partial

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict

from tests.control.federation import START, Federation, descend, distance_to_optimum
from tests.strategies.harness import Client, MessageApi, Nodes, bits, record, to_bytes
from unbitrium_flwr import DriftController
from unbitrium_flwr.control import ConfigKeys, Decision, TablePolicy


def steered(api, inner=None, controller=None, **options):
    return api.wrap(inner or api.make(), controller=controller or DriftController(), **options)


def at(lr, epochs=5):
    return lambda number: {"lr": lr, "local-epochs": epochs}


def test_a_healthy_run_is_untouched_bit_for_bit(api):
    plain = Federation(api, api.wrap(api.make())).play(8, at(0.2))
    watched = Federation(api, steered(api)).play(8, at(0.2))
    assert max(plain.series("drift-severity")) == 2
    assert bits(watched.model) == bits(plain.model)
    assert watched.configs == plain.configs


@pytest.mark.parametrize("lr", [3.0, 80.0, 1e3])
@pytest.mark.parametrize("inner", [{}, {"cls": "FedProx", "proximal_mu": 0.1}])
def test_a_diverging_run_is_rescued(api, lr, inner):
    run = Federation(api, steered(api, api.make(**inner))).play(26, at(lr))
    assert any(run.series("control-discarded"))
    assert run.strategy.stop_reason is None
    assert distance_to_optimum(run.model) < 0.1


def test_a_run_whose_clients_all_overflow_is_rescued(api):
    run = Federation(api, steered(api)).play(6, at(20.0, epochs=400))
    assert run.history[0]["drift-clients"] == 0
    assert distance_to_optimum(run.model) < 0.1


def test_a_users_schedule_is_scaled_and_their_config_is_not_changed(api):
    configs = {number: {"lr": 80.0 / number, "local-epochs": 5} for number in range(1, 6)}
    run = Federation(api, steered(api)).play(5, configs.get)
    scales = [1, *run.series("control-lr-scale")[:-1]]
    assert min(scales) < 1
    assert [c["lr"] for c in run.configs] == [80.0 / n * s for n, s in enumerate(scales, 1)]
    assert [config["lr"] for config in configs.values()] == [80.0 / n for n in configs]


def test_clients_that_hold_their_own_rate_get_a_factor(api):
    run = Federation(api, steered(api), partial(descend, lr=8.0)).play(8)
    assert run.configs[3]["lr-scale"] == 1 / 8
    assert "lr" not in run.configs[3]
    assert distance_to_optimum(run.model) < 0.1


def test_mu_has_the_name_of_each_api_and_keys_can_be_renamed(api):
    run = Federation(api, steered(api, controller=DriftController(TablePolicy("mu"))))
    mu_key = {"message": "proximal-mu", "fit": "proximal_mu"}[api.name]
    assert run.play(2, at(0.2)).configs[1][mu_key] == 0.01

    keys = ConfigKeys(lr="eta", epochs="E", mu="lambda")
    controller = DriftController(
        lambda *_: Decision(lr_scale=0.5, epochs_scale=0.5, mu=1), keys=keys
    )
    run = Federation(api, steered(api, controller=controller), partial(descend, keys=keys))
    run.play(2, lambda number: {"eta": 0.2, "E": 4})
    assert run.configs[1].items() >= {"eta": 0.1, "E": 2, "lambda": 1}.items()
    assert run.history[1]["control-confirmed"] == 1


@pytest.mark.parametrize(("lever", "sent"), [("epochs", 2), ("mu", 0.04)])
def test_the_severity_table_drives_mu_and_epochs_for_those_who_choose_it(api, lever, sent):
    controller, edges = DriftController(TablePolicy(lever)), (0.001, 0.01, 0.05, 0.1)
    run = Federation(api, steered(api, controller=controller, band_edges=edges)).play(2, at(0.2, 4))
    assert run.series("drift-severity")[0] == 4
    assert run.series("control-discarded") == [0, 0]
    assert sent in {value for key, value in run.configs[1].items() if lever in key}


@pytest.mark.parametrize("inner", ["FedAvgM", "FedAdam"])
def test_a_server_optimiser_goes_back_with_the_model(api, inner):
    def federation():
        options = {"server_momentum": 0.5} if inner == "FedAvgM" else {"eta": 0.02}
        return Federation(api, steered(api, api.make(inner, START, **options)))

    run = federation().play(1, at(0.3)).play(1, at(20.0, 400)).play(40, at(0.3))
    assert run.series("control-discarded")[:3] == [0, 1, 0]
    assert distance_to_optimum(run.model) < 0.05


@pytest.mark.parametrize("inner", ["FedAvgM", "FedAdam"])
def test_a_discarded_round_leaves_a_stateful_strategy_untouched(api, inner):
    def final_model(rates):
        options = {"server_momentum": 0.9} if inner == "FedAvgM" else {"eta": 0.01}
        discard_only = DriftController(lambda signal, last: Decision(discard=signal.drift > 1))
        run = Federation(api, steered(api, api.make(inner, START, **options), discard_only))
        kept = iter(range(1, 10))
        for lr in rates:
            del run.history[next(kept) - 1 if lr < 2 else 9 :]  # FedAdam reads the round's number
            run.play(1, at(lr))
        return bits(run.model)

    assert final_model([0.1, 0.1, 9.0, 0.1]) == final_model([0.1, 0.1, 0.1])


def test_one_broken_client_neither_throttles_nor_stalls(api):
    def train(model, config, index):
        if index == 5:
            wild = {name: np.full_like(array, np.nan) for name, array in model.items()}
            return Client(wild, 10**6, descend(model, config, index).metrics)
        return descend(model, config, index)

    run = Federation(api, steered(api), train).play(8, at(0.2))
    without = Federation(api, steered(api), clients=5).play(8, at(0.2))
    assert run.series("drift-rejected") == [1] * 8
    assert run.configs == without.configs
    assert bits(run.model) == bits(without.model)


def test_a_large_client_far_from_the_others_is_kept(api):
    def train(model, config, index):
        return Client(
            {name: a + (0.001 if index else 2) for name, a in model.items()}, 1 if index else 300
        )

    run = Federation(api, steered(api), train).play(5, at(0.2))
    assert run.series("drift-rejected") == run.series("control-discarded") == [0] * 5
    assert run.model["a"] == pytest.approx(1 + 5 * 600.005 / 305)


def test_clients_that_obey_without_confirming_are_steered_all_the_same(api):
    run = Federation(api, steered(api), partial(descend, confirm=False)).play(12, at(5e3))
    assert not any(run.series("control-ignored"))
    assert distance_to_optimum(run.model) < 0.1


def test_ignoring_clients_that_explode_are_named_and_the_run_stops_with_its_good_model(api, caplog):
    run = Federation(api, steered(api), partial(descend, obey=False, lr=8.0))
    for _ in range(12):
        run.play(1, at(8.0))
        assert (
            len(run.history) == 1
            or run.history[-1].get("control-ignored")
            or bits(run.model) == bits(START)
        )
    assert "ignore" in run.strategy.stop_reason
    assert caplog.text.count("the clients ignore its settings") == 1
    assert bits(run.model) == bits(START)


def test_obedient_clients_draw_no_warning_and_confirm_their_own_message(warnings):
    api = MessageApi()

    class OwnRates(api.flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = list(super().configure_train(server_round, arrays, config, grid))
            for k, message in enumerate(messages, 1):
                message.content = RecordDict(
                    {"arrays": arrays, "config": ConfigRecord({"lr": k / 20})}
                )
            return messages

    halving = DriftController(lambda *_: Decision(lr_scale=0.5))
    run = Federation(api, steered(api, OwnRates(), halving)).play(3)
    assert (run.series("control-confirmed"), warnings()) == ([1, 1, 1], [])
    Federation(api, steered(api, controller=halving), partial(descend, confirm=False)).play(
        3, at(0.2)
    )
    assert warnings() == []


@pytest.mark.parametrize(("lr", "epochs"), [(8.0, 5), (2.3, 5), (20.0, 400)])
def test_without_a_controller_an_explosion_stops_with_the_last_good_model(api, lr, epochs):
    run = Federation(api, api.wrap(api.make())).play(1, at(0.1))
    good = run.model
    run.play(30, at(lr, epochs))
    assert run.strategy.stop_reason
    assert run.series("drift-stopped").count(1) == 1
    assert len(run.configs) < 20
    if lr > 3:
        assert bits(run.model) == bits(good)
    assert distance_to_optimum(run.model) < 1


@pytest.mark.parametrize("controller", [None, DriftController()])
@pytest.mark.parametrize("clients", [1, 6])
@pytest.mark.parametrize(("lr", "bad_rounds"), [(8.0, 1), (8.0, 2), (80.0, 1), (1e30, 1)])
def test_a_run_that_blows_up_at_its_end_returns_a_good_model_and_says_so(
    api, caplog, controller, clients, lr, bad_rounds
):
    caplog.set_level(logging.INFO, logger="flwr")
    run = Federation(api, api.wrap(api.make(), controller=controller), clients=clients)
    good = run.play(3, at(0.05)).model
    assert bits(run.play(bad_rounds, at(lr)).model) == bits(good)
    assert "exploded" in caplog.text


def test_a_smaller_jump_is_withheld_only_from_a_model_that_had_come_to_rest(api):
    def jumping(model, config, index):
        return Client({name: a * config["factor"] for name, a in model.items()})

    for factors, withheld in (([1.5, 1.05, 50], 1), ([1.01, 1.01, 50], None)):
        run = Federation(api, api.wrap(api.make()), jumping)
        run.play(3, lambda number, factors=factors: {"factor": factors[number - 1]})
        assert run.history[-1].get("drift-withheld") == withheld


def test_training_goes_on_from_a_withheld_model_and_ends_as_in_stock(api):
    def rates(number):
        return at(20.0 if number == 2 else 0.5)(number)

    plain = Federation(api, api.wrap(api.make(), early_stopping=False)).play(10, rates)
    watched = Federation(api, api.wrap(api.make())).play(10, rates)
    assert watched.series("drift-withheld")[:3] == [None, 1, 1]
    assert bits(watched.model) == bits(plain.model)


@pytest.mark.parametrize(("losses", "discards"), [([1, 1, 1e3, 1e3], 1), ([1, 1, 1e3, 3], 0)])
def test_a_loss_that_explodes_and_does_not_recover_is_harm(api, losses, discards):
    def train(model, config, index):
        factor = 5 if config["step"] == 2 else 1.01
        return Client(
            {n: factor * a for n, a in model.items()}, 1, {"loss": losses[config["step"]]}
        )

    run = Federation(api, steered(api), train).play(4, lambda number: {"step": number - 1})
    assert sum(run.series("control-rolled-back")) == discards
    assert run.model["a"] == pytest.approx(1.01**2 * (1 if discards else 5.05))


def test_early_stopping_can_be_turned_off(api):
    run = Federation(api, api.wrap(api.make(), early_stopping=False)).play(6, at(8.0))
    assert run.strategy.stop_reason is None
    assert distance_to_optimum(run.model) > 1e20


def test_a_robust_strategy_is_not_stopped_for_a_wild_client_that_it_withstands(api):
    def train(model, config, index):
        return descend(model, config if index else {"lr": 50.0}, index)

    run = Federation(api, api.wrap(api.make("FedMedian")), train).play(10, at(0.2))
    assert run.strategy.stop_reason is None
    assert distance_to_optimum(run.model) < 0.1


@pytest.mark.parametrize("start", [0.0, 1e-8, 1e-2])
@pytest.mark.parametrize("lora", [False, True])
def test_growing_out_of_small_weights_is_neither_stopped_nor_throttled(api, start, lora):
    model = {"a": start * START["a"], "b": START["b"] * (0.3 if lora else start)}
    plain = Federation(api, api.wrap(api.make(), early_stopping=False), model=model)
    watched = Federation(api, steered(api), model=model).play(10, at(0.3))
    assert bits(watched.model) == bits(plain.play(10, at(0.3)).model)
    assert plain.history[0].get("drift-severity", 4) == 4


def test_divergence_from_zero_weights_is_still_caught(api):
    zeros = {name: np.zeros_like(array) for name, array in START.items()}
    rescued = Federation(api, steered(api), model=zeros).play(12, at(8.0))
    assert distance_to_optimum(rescued.model) < 0.1
    stopped = Federation(api, api.wrap(api.make()), model=zeros).play(8, at(8.0))
    assert stopped.strategy.stop_reason
    assert bits(stopped.model) == bits(zeros)


def test_a_single_reply_steers_nothing_short_of_harm_because_that_would_reveal_its_drift(api):
    inner = api.make() if api.name == "message" else api.make(min_fit_clients=1)
    mu_only = DriftController(TablePolicy("mu"))
    run = Federation(api, steered(api, inner, mu_only), clients=1).play(2, at(2.1))
    assert run.series("control-mu") == [0, 0]


@pytest.mark.parametrize("controller", [None, DriftController(), DriftController.auto()])
@pytest.mark.parametrize("pause", range(1, 6))
def test_a_restored_state_continues_exactly(api, controller, pause):
    def rates(number):
        return at(0.2 if number == 1 else 30.0)(number)

    whole = Federation(api, api.wrap(api.make(), controller=controller)).play(9, rates)
    broken = Federation(api, api.wrap(api.make(), controller=controller)).play(pause, rates)
    saved = json.dumps(broken.strategy.state_dict(), allow_nan=False)
    fallback = copy.deepcopy(broken.strategy.fallback)
    broken.strategy = api.wrap(api.make(), controller=controller)
    broken.strategy.load_state_dict(json.loads(saved), fallback)
    broken.play(9 - pause, rates)
    assert broken.history == whole.history
    assert bits(broken.model) == bits(whole.model)


def test_each_decision_is_one_log_line(api, caplog):
    caplog.set_level(logging.INFO, logger="flwr")
    Federation(api, steered(api)).play(4, at(8.0))
    assert [line for line in caplog.messages if line.startswith("Controller")] == [
        "Controller, round 1: Severe drift; round kept; next: your own settings",
        "Controller, round 2: Severe drift; round kept; next: your own settings",
        "Controller, round 3: the model exploded; round discarded, and the last good model is "
        "back; next: lr x0.125",
        "Controller, round 4: Moderate drift; round kept; next: lr x0.143, mu 0.01",
    ]


def test_the_log_gives_the_severity_and_no_advice(api, caplog):
    caplog.set_level(logging.INFO, logger="flwr")
    Federation(api, api.wrap(api.make())).play(1, at(1e-4))
    assert "| Minimal |" in caplog.text
    assert "FedAvg works" not in caplog.text


@pytest.mark.parametrize("held", [None, START])
def test_a_state_of_version_1_goes_on_with_its_settings(api, held):
    decision = {"discard": False, "lr_scale": 0.25, "epochs_scale": 1.0, "mu": 0.01, "memory": {}}
    watch = {"small_start": 0.0, "allowance": None, "unproven": False, "strikes": 0}
    steering = {
        "watch": watch | {"reference": held and 5.6},
        "control": {
            "decision": decision,
            "discards": 0,
            "first_discarded_drift": None,
            "gave_up": False,
            "ignored": False,
        },
        "clients-lr": 0.8,
        "vitals": {"share": 0.0, "sagging_rounds": 0},
        "stop-reason": None,
    }
    run = Federation(api, steered(api))
    fallback = held and {name: to_bytes(array) for name, array in held.items()}
    run.strategy.load_state_dict({"version": 1, "baseline": None, "steering": steering}, fallback)
    assert run.strategy.fallback == fallback
    assert run.play(1, at(0.8)).configs[0]["lr"] == 0.2


def test_start_returns_early_with_the_last_good_model_and_the_rounds_so_far():
    api = MessageApi()

    def answer(message, index):
        model = {name: array.numpy() for name, array in message.content["arrays"].items()}
        return descend(model, message.content["config"], index)

    strategy = api.wrap(api.make(fraction_evaluate=0))
    result = strategy.start(
        Nodes(4, answer),
        record(START),
        num_rounds=1000,
        train_config=ConfigRecord({"lr": 8.0}),
        evaluate_fn=lambda number, arrays: MetricRecord(
            {"first": float(arrays["a"].numpy()[0, 0])}
        ),
    )
    assert "exploded" in strategy.stop_reason
    assert bits({name: array.numpy() for name, array in result.arrays.items()}) == bits(START)
    assert list(result.train_metrics_clientapp) == [1, 2, 3]
    assert result.evaluate_metrics_serverapp[3]["first"] == 1
