"""The wrappers as strategies: options, subclasses, evaluation and whole runs."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, MetricRecord
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import FedAvg, Result

from tests.strategies.harness import (
    APIS,
    Client,
    Nodes,
    Proxy,
    assert_models_close,
    assert_reports,
    bits,
    record,
    reference,
    small_model,
    trained,
)
from unbitrium_flwr import DriftStrategy, LegacyDriftStrategy
from unbitrium_flwr.strategies import canonical_order, view_array

MESSAGE, FIT = APIS
OK = Status(Code.OK, "")
MODEL = small_model()


def test_imports_are_lazy_and_need_no_torch_or_ray():
    code = (
        "import sys, unbitrium_flwr; assert not {'flwr', 'numpy'} & set(sys.modules);"
        "import unbitrium_flwr.metrics; assert 'flwr' not in sys.modules;"
        "unbitrium_flwr.DriftStrategy; print({'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "options", [{"min_clients": 0}, {"min_clients": 2.5}, {"band_edges": (1, 2)}, {"exclude": [3]}]
)
def test_bad_options_are_refused_at_once(api, options):
    with pytest.raises(ValueError, match="got"):
        api.wrap(api.make(), **options)


def test_a_misspelt_option_is_refused(api):
    with pytest.raises(TypeError, match=r"'min_client'.*min_clients"):
        api.wrap(api.make(), min_client=1)


def test_the_wrong_api_names_the_right_wrapper():
    with pytest.raises(TypeError, match="use LegacyDriftStrategy"):
        DriftStrategy(FIT.make())
    with pytest.raises(TypeError, match="use DriftStrategy"):
        LegacyDriftStrategy(MESSAGE.make())


def test_mistakes_show_before_any_client_trains(api):
    with pytest.raises(ValueError, match="XGBoost"):
        api.wrap(api.flower.FedXgbBagging())
    with pytest.raises(ValueError, match="numeric NumPy arrays"):
        api.prepare(api.wrap(api.make()), {"trees": b"{}"}, [Client()])
    with pytest.raises(ValueError, match="'haed' matches no array"):
        api.prepare(api.wrap(api.make(), exclude="haed"), MODEL, [Client()])


def test_names_must_fit_the_model():
    with pytest.raises(ValueError, match="1 names for a model of 3"):
        FIT.prepare(LegacyDriftStrategy(FIT.make(), names=["w"]), MODEL, [Client()])
    with pytest.raises(ValueError, match="distinct"):
        LegacyDriftStrategy(FIT.make(), names=["w", "w"])


def test_aggregating_before_configuring_is_an_error():
    with pytest.raises(RuntimeError, match="configure_train"):
        DriftStrategy(FedAvg()).aggregate_train(1, [])


def test_band_edges_set_the_severity(api):
    clients = [Client({"w": np.array([1.25])})] * 4
    for options, severity in (({}, 2), ({"band_edges": (0.1, 0.2, 0.25, 9)}, 3)):
        _, metrics = api.run(api.wrap(api.make(), **options), {"w": np.ones(1)}, clients)
        assert metrics["drift-severity"] == severity


def test_android_clients_exchange_bare_floats():
    def raw(*values):
        return Parameters([np.array(values, np.float32).tobytes()], "numpy.nda")

    strategy = LegacyDriftStrategy(FIT.make("FedAvgAndroid"))
    strategy.configure_fit(1, raw(0, 0), Nodes(4))
    models = [raw(3, 4), raw(0, 2), raw(1, np.nan), Parameters([b"abc"], "numpy.nda")]
    results = [(Proxy("c"), FitRes(OK, model, 1, {})) for model in models]
    parameters, metrics = strategy.aggregate_fit(1, results, [])
    assert parameters == raw(1.5, 3)
    assert_reports(metrics, {"drift-mean": 3.5, "drift-rejected": 2})


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
@pytest.mark.parametrize("bad", [Client(error="boom"), Client({})])
def test_accept_failures_is_respected(inner, bad):
    strategy = LegacyDriftStrategy(FIT.make(inner, accept_failures=False))
    assert FIT.run(strategy, MODEL, [*trained(MODEL, 4), bad])[0] is None


def test_custom_keys_and_metric_functions():
    def most(contents, key):
        return MetricRecord({"most": max(content["stats"][key] for content in contents)})

    inner = MESSAGE.make(arrayrecord_key="net", weighted_by_key="n", train_metrics_aggr_fn=most)
    clients = trained(MODEL, 5)
    for client in clients:
        own = {"net": record(client.model), "stats": MetricRecord({"n": client.weight})}
        client.records = {"arrays": None, "metrics": None, **own}
    result, metrics = MESSAGE.run(DriftStrategy(inner), MODEL, clients)
    expected, drift, _ = reference(MODEL, clients)
    assert_models_close(result, expected)
    assert_reports(metrics, drift | {"most": max(client.weight for client in clients)})


def test_lists_of_metrics_are_averaged():
    clients = [Client(MODEL, 1, {"recall": [0.0, 1.0]}), Client(MODEL, 3, {"recall": [1.0, 0.0]})]
    assert MESSAGE.run(DriftStrategy(FedAvg()), MODEL, clients)[1]["recall"] == [0.75, 0.25]


def test_a_subclass_that_only_samples_gets_the_single_pass(monkeypatch):
    class SendsDouble(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            doubled = record({name: array.numpy() * 2 for name, array in arrays.items()})
            return super().configure_train(server_round, doubled, config, grid)

    clients = [Client({name: array * 2 for name, array in MODEL.items()})] * 5
    aggregate = MESSAGE.prepare(DriftStrategy(SendsDouble()), MODEL, clients)
    monkeypatch.delattr(Array, "numpy")  # which stock aggregation needs
    assert aggregate()[1]["drift-max"] == 0


def test_aggregation_that_was_set_on_an_instance_is_not_bypassed():
    inner = FedAvg()
    inner.aggregate_train = lambda *_: (record({"w": np.full(1, 9.0)}), None)
    result, _ = MESSAGE.run(
        DriftStrategy(inner), {"w": np.ones(1)}, [Client({"w": np.ones(1)})] * 2
    )
    assert result["w"] == 9


def test_a_result_that_is_not_finite_does_not_become_the_model(warnings):
    inner = FedAvg()
    inner.aggregate_train = lambda *_: (record(MODEL | {"b": np.full(4, np.nan)}), None)
    assert MESSAGE.run(DriftStrategy(inner), MODEL, trained(MODEL, 5))[0] is None
    assert "result holds NaN" in warnings()[0]


def test_a_subclass_that_needs_no_weights_gets_replies_without_them():
    class Largest(FedAvg):
        def aggregate_train(self, server_round, replies):
            return record({"w": max(r.content["arrays"]["w"].numpy() for r in replies)}), None

    clients = [Client({"w": np.full(1, w)}, records={"metrics": None}) for w in (1.0, 5.0, np.inf)]
    result, metrics = MESSAGE.run(DriftStrategy(Largest()), {"w": np.zeros(1)}, clients)
    assert (result["w"], metrics["drift-mean"]) == (5, 3)


def test_a_users_wrapper_is_seen_through():
    class Holder(MESSAGE.flower.Strategy):
        configure_evaluate = aggregate_evaluate = summary = None

        def __init__(self):
            self.held = FedAvg(weighted_by_key="n")

        def configure_train(self, *args):
            return self.held.configure_train(*args)

        def aggregate_train(self, *args):
            return self.held.aggregate_train(*args)

    clients = [Client({"w": np.full(1, w)}, None, {"n": n}) for w, n in ((1.0, 10), (2.0, -9))]
    assert MESSAGE.run(DriftStrategy(Holder()), {"w": np.zeros(1)}, clients)[0]["w"] == 1


def test_equal_replies_with_keys_in_different_orders():
    clients = [Client(MODEL), Client(dict(reversed(MODEL.items())))]
    assert bits(MESSAGE.run(DriftStrategy(FedAvg()), MODEL, clients)[0]) == bits(MODEL)


class WithControl(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        messages[0].content["control"] = record({"c": np.zeros(2)})
        return messages

    def aggregate_train(self, server_round, replies):
        self.controls = [view_array(reply.content["control"]["c"]).tolist() for reply in replies]
        return replies[0].content["arrays"], None


@pytest.mark.parametrize(
    "control",
    [{"c": np.array([1, np.inf])}, {"c": b""}],
)
def test_a_second_array_record_is_screened_and_passed_on(control):
    controls = [{"c": np.full(2, float(k))} for k in range(3)] + [control]
    clients = [Client(MODEL, records={"control": c and record(c)}) for c in controls]
    seen = []
    for order in (clients, clients[::-1]):
        strategy = DriftStrategy(WithControl())
        assert MESSAGE.run(strategy, MODEL, order)[1]["drift-rejected"] == 1
        seen.append(strategy.controls)
    assert seen[0] == seen[1]
    assert sorted(seen[0]) == [[0, 0], [1, 1], [2, 2]]


def test_canonical_order_depends_on_content_alone():
    clients = [*trained(MODEL, 4), Client(MODEL, 1), Client(MODEL, 2), Client(error="boom")]

    def ordered(seed):
        sent = FedAvg().configure_train(1, record(MODEL), ConfigRecord(), Nodes(len(clients)))
        replies = list(
            map(MESSAGE.reply, sent, random.Random(seed).sample(clients, len(clients)), strict=True)
        )
        return [m.has_error() or m.content["metrics"] for m in canonical_order(replies)]

    assert ordered(0) == ordered(1) == ordered(2)
    assert ordered(0)[-1] is True


def test_wrappers_in_different_threads_share_nothing():
    def result(seed):
        model = {"w": np.full(50_000, seed, np.float32)}
        arrays, metrics = MESSAGE.run(DriftStrategy(FedAvg()), model, trained(model, 6, seed), 17)
        return bits(arrays), metrics

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(result, range(8))) == list(map(result, range(8)))


def test_one_bad_evaluation_reply_crashes_nothing():
    def evaluate(*clients):
        strategy = DriftStrategy(FedAvg())
        sent = strategy.configure_evaluate(1, record(MODEL), ConfigRecord(), Nodes(len(clients)))
        return strategy.aggregate_evaluate(1, map(MESSAGE.reply, sent, clients, strict=True))

    good = [Client({}, 1, {"loss": 1.0}), Client({}, 3, {"loss": 2.0})]
    for bad in (Client({}, -4, {"loss": 9.0}), Client(), Client({}, 1, {"loss": np.nan})):
        assert dict(evaluate(*good, bad, Client(error="boom"))) == {"loss": 1.75}
    assert evaluate(Client({}, 0), Client({}, 0)) is None


def test_one_bad_evaluate_res_crashes_nothing():
    def loss(*pairs):
        results = [(Proxy("c"), EvaluateRes(OK, value, count, {})) for value, count in pairs]
        return LegacyDriftStrategy(FIT.make()).aggregate_evaluate(1, results, [])[0]

    assert loss((1.0, 1), (2.0, 3), (np.nan, 1), (9.0, -4)) == 1.75
    assert loss((1.0, 0)) is None


def run_rounds(inner, fails, rounds):
    def answer(message, _):
        if fails(message.content["config"]["server-round"]):
            return Client(error="CUDA out of memory")
        return Client({"w": message.content["arrays"]["w"].numpy() + 1})

    return DriftStrategy(inner).start(Nodes(4, answer), record({"w": np.zeros(1)}), rounds)


@pytest.mark.parametrize(("rounds", "tried"), [(1, 1), (3, 3), (1000, 5)])
def test_a_run_in_which_every_client_fails_is_a_failure(rounds, tried):
    with pytest.raises(RuntimeError, match=rf"all {tried} round.*CUDA out of memory"):
        run_rounds(FedAvg(), lambda _: True, rounds)


@pytest.mark.parametrize("bad_rounds", [{1}, {8}, {2, 3, 4, 5, 6, 7}])
def test_a_run_survives_bad_rounds(bad_rounds):
    result = run_rounds(FedAvg(), bad_rounds.__contains__, 8)
    assert result.arrays["w"].numpy() == 8 - len(bad_rounds)
    assert result.train_metrics_clientapp[min(bad_rounds)]["drift-failed"] == 4


@pytest.mark.parametrize(("rounds", "tried"), [(1, 1), (3, 3), (1000, 5)])
def test_a_fit_api_run_in_which_every_client_fails_is_a_failure(rounds, tried):
    def fit(ins, timeout, group_id):
        raise OSError("the data is missing")

    clients = SimpleClientManager()
    for cid in "ab":
        clients.register(SimpleNamespace(cid=cid, fit=fit))
    strategy = LegacyDriftStrategy(FIT.make(model=MODEL, fraction_evaluate=0.0))
    with pytest.raises(RuntimeError, match=rf"all {tried} round.*the data is missing"):
        Server(client_manager=clients, strategy=strategy).fit(rounds, None)


def test_each_message_has_its_own_config():
    config = ConfigRecord()
    sent = DriftStrategy(FedAvg()).configure_train(1, record(MODEL), config, Nodes(3))
    sent[0].content["config"]["only-you"] = True
    assert ["only-you" in c for c in (config, *(m.content["config"] for m in sent))] == [0, 1, 0, 0]


def test_a_run_without_training_returns_the_initial_model():
    result = run_rounds(FedAvg(fraction_train=0.0), lambda _: False, 2)
    assert (result.arrays["w"].numpy(), result.train_metrics_clientapp) == (0, {})


def test_a_subclasss_own_loop_runs_with_drift():
    class OwnLoop(FedAvg):
        def start(self, grid: OnlyForTypeCheckers, initial_arrays, num_rounds):  # noqa: F821
            self.started = True
            return super().start(grid, initial_arrays, num_rounds + 1)

    inner = OwnLoop()
    result = run_rounds(inner, lambda _: False, 1)
    assert isinstance(result, Result)
    assert inner.started
    assert not {"configure_train", "aggregate_train"} & vars(inner).keys()
    assert result.train_metrics_clientapp[2]["drift-mean"] == 1
