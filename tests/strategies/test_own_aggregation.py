"""When the user's own code aggregates, the wrapper only watches."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from flwr.common import Parameters
from flwr.serverapp.strategy import FedAvg

from tests.strategies.harness import APIS, Client, Nodes, bits, load, record, to_bytes
from unbitrium_flwr import DriftController, DriftStrategy

MESSAGE, FIT = APIS
MODEL = {"body": np.ones((2, 2), np.float32), "head": np.ones(2, np.float32)}
RESULT = {"body": np.full((2, 2), 0.25), "new": np.arange(3)}


def recording(api):
    class Recording(api.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.got = [[a.data for a in r.content["arrays"].values()] for r in replies]
            return record(RESULT), MetricRecord({"own": 1})

        def aggregate_fit(self, server_round, results, failures):
            self.got = [result.parameters.tensors for _, result in results]
            return Parameters(list(map(to_bytes, RESULT.values())), "numpy.ndarray"), {"own": 1}

    return api.make(Recording)


KINDS = {
    "a part": [{"head": np.full(2, 0.1)}] * 2,
    "parts that differ": [{"head": np.ones(2)}, {"body": np.ones((2, 2))}, MODEL],
    "mixed ranks": [MODEL | {"body": np.ones((rank, 2))} for rank in (1, 2, 4)],
    "quantised": [{name: array.astype("i1") for name, array in MODEL.items()}] * 2,
    "beyond the model's type": [MODEL | {"head": np.full(2, 1e60)}] * 2,
    "packed": [{"values": np.ones(1), "indices": np.array([k])} for k in range(2)],
    "text": [{"body": np.array(["a", "b"]), "head": np.ones(2)}, MODEL],
    "an encoding of its own": [{"body": b"cipher 1"}, {"body": b"cipher 2"}],
}


@pytest.mark.parametrize("models", KINDS.values(), ids=KINDS)
def test_replies_go_in_and_the_result_comes_out_untouched(api, models):
    inner = recording(api)
    result, metrics = api.prepare(api.wrap(inner), MODEL, list(map(Client, models)))()
    assert sorted(inner.got) == sorted([to_bytes(a) for a in model.values()] for model in models)
    tensors = result.tensors if api is FIT else [array.data for array in result.values()]
    assert bits(dict(zip(RESULT, map(load, tensors), strict=True))) == bits(RESULT)
    assert (metrics["own"], metrics["drift-rejected"]) == (1, 0)


@pytest.mark.parametrize("bad", [np.array([np.nan]), to_bytes(np.ones(9))[:-3]])
def test_damaged_and_infinite_replies_are_still_kept_out(api, bad):
    inner = recording(api)
    _, metrics = api.prepare(api.wrap(inner), MODEL, [Client({"x": bad}), Client(MODEL)])()
    assert (len(inner.got), metrics["drift-rejected"]) == (1, 1)


def test_where_drift_cannot_be_measured_the_log_says_so_once(api, warnings):
    strategy = api.wrap(recording(api))
    for number in (1, 2):
        _, metrics = api.prepare(strategy, MODEL, list(map(Client, KINDS["packed"])), number)()
        assert "drift-mean" not in metrics
    assert ["cannot be measured" in line for line in warnings()] == [True]


@pytest.mark.parametrize("controller", [None, DriftController()])
def test_gradients_are_no_explosion(controller):
    class Descent(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.w = arrays["w"].numpy()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            return record({"w": self.w - 1e-7 * replies[0].content["arrays"]["w"].numpy()}), None

    grid = Nodes(3, lambda m, _: Client({"w": 1e6 * (m.content["arrays"]["w"].numpy() - 2)}))
    strategy = DriftStrategy(Descent(fraction_evaluate=0.0), controller=controller)
    result = strategy.start(grid, record({"w": np.ones(4)}), 10)
    np.testing.assert_allclose(result.arrays["w"].numpy(), 2 - 0.9**10)


@pytest.mark.parametrize("own_aggregation", [False, True])
def test_drift_is_measured_from_what_each_client_was_sent(own_aggregation):
    class Personal(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = list(super().configure_train(server_round, arrays, config, grid))
            for k, message in enumerate(messages):
                message.content = RecordDict({"arrays": record({"w": np.full(4, 10.0 * k)})})
            return messages

    inner = Personal()
    if own_aggregation:
        inner.aggregate_train = lambda *arguments: FedAvg().aggregate_train(*arguments)
    clients = [Client({"w": np.full(4, 10.0 * k + 1)}) for k in range(5)]
    result, metrics = MESSAGE.run(DriftStrategy(inner), {"w": np.ones(4)}, clients)
    assert (result["w"], metrics["drift-max"]) == (pytest.approx([21] * 4), 2)


def test_own_evaluation_sees_each_clients_metrics():
    class Collecting(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({k: v for r in replies for k, v in r.content["metrics"].items()})

    strategy = DriftStrategy(Collecting())
    sent = strategy.configure_evaluate(1, record(MODEL), ConfigRecord(), Nodes(3))
    clients = [Client({}, None, {f"site-{k}": k}) for k in range(3)]
    metrics = strategy.aggregate_evaluate(1, map(MESSAGE.reply, sent, clients, strict=True))
    assert dict(metrics) == {"site-0": 0, "site-1": 1, "site-2": 2}
