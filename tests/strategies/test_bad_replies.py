"""Inputs on which Flower's own strategies crash or go wrong."""

import io
import pickle
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, MetricRecord

from tests.strategies.harness import (
    APIS,
    Client,
    assert_models_close,
    assert_reports,
    bits,
    record,
    reference,
    small_model,
    to_bytes,
    trained,
)

MESSAGE, FIT = APIS
F32 = np.float32


def average(api, model, clients, inner="FedAvg", **options):
    return api.run(api.wrap(api.make(inner), **options), model, clients)


def claiming(shape, descr="<f4"):
    stream = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(16)


GOOD = to_bytes(np.ones(4, F32))
BAD_ARRAYS = {
    "nan": (np.array([1, 2, np.nan, 4], F32), "NaN"),
    "inf": (np.array([1, 2, 3, -np.inf], F32), "infinite"),
    "too large for float32": (np.full(4, 1e100), "infinite"),
    "broadcastable": (np.ones(1, F32), "shape"),
    "same size": (np.ones((2, 2), F32), "shape"),
    "integers": (np.ones(4, np.int32), "integer"),
    "booleans": (np.ones(4, bool), "boolean"),
    "complex": (np.ones(4, np.complex64), "complex"),
    "text": (np.array(list("abcd")), "numbers"),
    "objects": (np.array([None] * 4), "numbers"),
    "pickle": (pickle.dumps(np.ones(4)), "damaged"),
    "no bytes": (b"", "damaged"),
    "truncated": (GOOD[:-1], "damaged"),
    "overlong": (GOOD + b"\0", "damaged"),
    "cut in the header": (GOOD[:30], "damaged"),
    "garbled header": (GOOD.replace(b"(4,)", b"(4,["), "damaged"),
    "huge": (claiming((10**12,)), "damaged"),
    "beyond 64 bits": (claiming((10**30, 0)), "damaged"),
    "negative": (claiming((-2, -2)), "damaged"),
    "huge header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + GOOD, "damaged"),
}


@pytest.mark.parametrize(("array", "reason"), BAD_ARRAYS.values(), ids=BAD_ARRAYS)
@pytest.mark.parametrize("weight", [0, 5])
def test_a_bad_array_is_rejected_with_its_reason(api, warnings, array, reason, weight):
    model = small_model()
    good = trained(model, 9)
    bad = Client(model | {"b": array}, weight, good[0].metrics)
    result, metrics = average(api, model, [bad, *good])
    expected, drift, _ = reference(model, good)
    assert_models_close(result, expected)
    assert_reports(metrics, drift | {"drift-rejected": 1, "drift-clients": 9})
    (line,) = warnings()
    assert reason in line


def test_a_huge_claim_allocates_nothing(api):
    model = {"w": np.zeros(4, F32)}
    clients = [Client({"w": claiming((10**9,))}), Client(model)]
    aggregate = api.prepare(api.wrap(api.make()), model, clients)
    tracemalloc.start()
    _, metrics = aggregate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics["drift-rejected"] == 1
    assert peak < 10**6


@pytest.mark.parametrize("weight", [-9, float("nan"), float("inf"), 1e308, 10**400, [1], None])
def test_a_bad_weight_is_rejected(api, weight):
    clients = [Client({"w": np.array([1.0])}, 10), Client({"w": np.array([2.0])}, weight)]
    result, metrics = average(api, {"w": np.array([0.0])}, clients)
    assert (result["w"].tolist(), metrics["drift-rejected"]) == ([1.0], 1)


def test_all_weights_zero_keeps_the_model_and_says_why(api, warnings):
    model = small_model()
    result, _ = average(api, model, [Client(c.model, 0) for c in trained(model, 5)])
    assert result is None
    assert "weight (number of examples) of 0" in warnings()[0]


def test_the_shape_that_was_sent_outvotes_a_majority(api):
    clients = [Client({"w": np.ones(1)})] * 3 + [Client({"w": np.full(3, 2.0)})]
    result, metrics = average(api, {"w": np.zeros(3)}, clients)
    assert (result["w"].tolist(), metrics["drift-rejected"]) == ([2, 2, 2], 3)


@pytest.mark.parametrize("left_out", ["w", "b", "head"])
def test_a_key_that_everyone_leaves_out_keeps_its_value(api, left_out):
    model = small_model()
    clients = trained({name: a for name, a in model.items() if name != left_out}, 5)
    result, metrics = average(api, model, clients)
    expected, drift, _ = reference(model, clients)
    assert_models_close(result, model | expected)
    assert_reports(metrics, drift)


def test_a_short_list_that_could_be_paired_in_two_ways_replaces_the_model_as_in_stock():
    model = {"a": np.zeros(3), "b": np.zeros(3)}
    parameters, _ = FIT.prepare(FIT.wrap(FIT.make()), model, [Client({"b": np.ones(3)})] * 4)()
    assert parameters.tensors == [to_bytes(np.ones(3))]


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
@pytest.mark.parametrize(
    "returned",
    [
        {"w": np.ones((1, 3)), "b": np.ones(1)},
        {"renamed": np.ones((4, 3)), "b": np.ones(4), "head": np.ones((2, 4))},
    ],
)
def test_another_model_that_all_agree_on_replaces_the_old_one_whole(inner, returned):
    assert bits(
        average(MESSAGE, {"w": np.zeros((4, 3)), "b": np.zeros(4)}, [Client(returned)] * 3, inner)[
            0
        ]
    ) == bits(returned)


@pytest.mark.parametrize("odd", [lambda a: a.astype("i1"), lambda a: a[:1]])
def test_replies_that_match_outvote_any_number_that_do_not(api, odd):
    model = small_model()
    good = trained(model, 2)
    others = [Client({name: odd(array) for name, array in model.items()})] * 7
    result, metrics = average(api, model, good + others)
    assert_models_close(result, reference(model, good)[0])
    assert metrics["drift-rejected"] == 7


def test_replies_that_neither_match_nor_agree_are_all_rejected(api):
    clients = [Client({"w": np.ones(size)}) for size in (1, 1, 2, 2)]
    result, metrics = average(api, {"w": np.zeros(3)}, clients)
    assert (result, metrics["drift-rejected"]) == (None, 4)


def test_whole_numbers_from_all_clients_are_not_rounded_into_a_float_model(api):
    clients = [Client({"w": np.array([n, 0], "i1")}) for n in (1, 2)]
    assert average(api, {"w": np.zeros(2, F32)}, clients)[0]["w"].tolist() == [1.5, 0]


@pytest.mark.parametrize("keys", [["w", "b"], ["w", "b", "head", "extra"], [], ["extra"]])
@pytest.mark.parametrize("good_count", [1, 4])
def test_one_client_with_other_keys_is_rejected(api, keys, good_count):
    model = small_model()
    good = trained(model, good_count)
    odd = Client({k: model.get(k, np.ones(7, F32)) for k in keys}, 1, good[0].metrics)
    result, metrics = average(api, model, [odd, *good])
    assert_models_close(result, reference(model, good)[0])
    assert metrics["drift-rejected"] == 1


def test_broken_clients_in_many_places_leave_no_trace(api):
    model = {"a": np.ones(70_000, F32), "b": np.ones(70_000, F32)}
    good, bad = trained(model, 5), trained(model, 6, seed=1)
    for k, client in enumerate(bad):
        client.model["ab"[k % 2]][k * 13_999] = np.nan
    result, metrics = average(api, model, bad + good)
    expected, expected_metrics = average(api, model, good)
    assert bits(result) == bits(expected)
    assert metrics == expected_metrics | {"drift-rejected": 6}


def test_integers_that_do_not_fit_are_rejected(api):
    clients = [Client({"n": np.array([300])}), Client({"n": np.array([3])})]
    result, metrics = average(api, {"n": np.zeros(1, np.uint8)}, clients)
    assert (result["n"].tolist(), result["n"].dtype, metrics["drift-rejected"]) == ([3], "u1", 1)


def test_errors_and_time_outs_are_counted_and_logged(api, warnings):
    model = small_model()
    good = trained(model, 4)
    result, metrics = average(api, model, [*good, Client(error="disk full"), Client(silent=True)])
    assert_models_close(result, reference(model, good)[0])
    assert_reports(metrics, {"drift-clients": 4, "drift-rejected": 0, "drift-failed": 2})
    assert "disk full" in warnings()[0]


@pytest.mark.parametrize("inner", ["FedAvg", "FedAdam"])
@pytest.mark.parametrize(
    "change",
    [
        {"records": {"arrays": None}},
        {"records": {"metrics": None}},
        {"records": {"arrays": MetricRecord({"x": 1})}},
        {"records": {"arrays": ArrayRecord({"b": Array("float32", (4,), "torch", GOOD)})}},
    ],
)
def test_missing_or_odd_records_are_rejected(inner, change):
    model = small_model()
    clients = trained(model, 5)
    vars(clients[0]).update(change)
    result, metrics = average(MESSAGE, model, clients, inner)
    expected, expected_metrics = average(MESSAGE, model, clients[1:], inner)
    assert (bits(result), metrics) == (bits(expected), expected_metrics | {"drift-rejected": 1})


@pytest.mark.parametrize("inner", ["FedAvg", "FedAdam"])
def test_odd_metrics_and_records_cost_no_client_its_model_or_its_other_metrics(inner):
    model = small_model()
    clients = [
        Client(c.model, 1, {"loss": float(k), "f1": 0.5}) for k, c in enumerate(trained(model, 6))
    ]
    expected, _ = average(MESSAGE, model, clients, inner)
    clients[0].metrics = {"loss": np.nan, "f1": 0.2, "debug": 7.0}
    clients[1].records = {"arrays": None, "renamed": record(clients[1].model)}
    clients[2].records = {"more": record({"x": b"junk"}), "stats": MetricRecord({"x": 1})}
    clients[3].metrics = {"loss": [1.0], "f1": 0.8}
    clients[4].metrics = {}
    result, metrics = average(MESSAGE, model, clients, inner)
    assert bits(result) == bits(expected)
    assert_reports(metrics, {"loss": 8 / 3, "f1": 0.5, "debug": 7, "x": 1, "drift-rejected": 0})


@pytest.mark.parametrize("inner", ["FedAvgM", "FedAdam", "FedYogi", "QFedAvg"])
def test_no_server_optimiser_moves_normalisation_statistics(inner):
    options = {"FedAvgM": {"server_momentum": 0.9}, "QFedAvg": {"client_learning_rate": 0.1}}
    strategy = MESSAGE.wrap(MESSAGE.make(inner, **options.get(inner, {})))
    model = {"w": np.ones(2), "bn.running_var": np.ones(2), "bn.num_batches_tracked": np.array(0)}
    for number in (1, 2):
        returned = {"w": model["w"] + 0.1, "bn.num_batches_tracked": np.array(50 * number)}
        clients = [
            Client(returned | {"bn.running_var": np.full(2, variance)}, weight, {"train_loss": 1.0})
            for variance, weight in ((0.001, 3), (0.005, 1))
        ]
        model, _ = MESSAGE.run(strategy, model, clients, number)
        assert model["bn.running_var"] == pytest.approx([0.002] * 2)
        assert model["bn.num_batches_tracked"] == 50 * number


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
def test_odd_metrics_do_not_crash_a_fit_metrics_function(inner):
    def mean_loss(pairs):
        return {"loss": sum(metrics["loss"] for _, metrics in pairs) / len(pairs)}

    model = small_model()
    odd = [{"loss": 1.0}, {"loss": 2.0}, {"loss": 3.0}, {}, {"loss": "text"}]
    strategy = FIT.wrap(FIT.make(inner, fit_metrics_aggregation_fn=mean_loss))
    _, metrics = FIT.run(strategy, model, [Client(model, 1, m) for m in odd])
    assert (metrics["loss"], metrics["drift-clients"]) == (2.0, 5)
    assert strategy.inner.fit_metrics_aggregation_fn is mean_loss
    with pytest.raises(KeyError):  # the function's own mistake is not hidden
        FIT.run(strategy, model, [Client(model)] * 3)


def test_the_log_does_not_repeat_itself_or_obey_clients(warnings):
    model = small_model()
    good = trained(model, 30)
    bad = [
        Client(model | {f"\n\x1b[2J{k}" * 50: np.ones(1)}, 1, good[0].metrics) for k in range(20)
    ]
    strategy = MESSAGE.wrap(MESSAGE.make())
    for number in range(1, 6):
        assert MESSAGE.run(strategy, model, good + bad, number)[1]["drift-rejected"] == 20
    (line,) = warnings()
    assert "rejected 20 of 50" in line
    assert line.isprintable()
    assert len(line) < 1000
