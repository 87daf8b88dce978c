"""Odd but valid arrays, real models, repeatability and memory."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from flwr.common import Code, FitRes, Status
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.strategies.harness import (
    APIS,
    Client,
    Nodes,
    assert_models_close,
    assert_reports,
    bits,
    load,
    reference,
    small_model,
    trained,
)
from unbitrium_flwr import DriftController
from unbitrium_flwr.metrics import workers

MESSAGE, FIT = APIS
F32 = np.float32


def average(api, model, clients, inner="FedAvg", **options):
    return api.run(api.wrap(api.make(inner, model), **options), model, clients)


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian", "FedAvgM"])
@pytest.mark.parametrize("value", [np.array(1), np.array([True, False]), np.array([255], "u1")])
def test_equal_counters_come_back_unchanged(api, inner, value):
    try:
        api.run(api.make(inner), {"n": value * 1.0}, [Client({"n": value * 1.0})] * 2)
    except TypeError:
        pytest.skip("in this old Flower release, the strategy fails on any scalar array")
    result, _ = average(api, {"n": np.zeros_like(value)}, [Client({"n": value})] * 10, inner)
    assert bits(result) == bits({"n": value})


def test_integers_are_rounded_and_huge_ones_stay_exact(api):
    clients = [Client({"n": np.array([n, 2**63 - 1, -(2**62) - 1])}) for n in (1, 2, 2)]
    result, _ = average(api, {"n": np.zeros(3, np.int64)}, clients)
    assert result["n"].tolist() == [2, 2**63 - 1, -(2**62) - 1]


@pytest.mark.parametrize("inner", ["FedAvg", "FedAvgM"])
@pytest.mark.parametrize("size", [3, 5000])
def test_a_hundred_float16_ones_average_to_one(api, inner, size):
    ones = {"w": np.ones(size, np.float16)}
    result, _ = average(api, {"w": np.zeros(size, np.float16)}, [Client(ones)] * 100, inner)
    assert bits(result) == bits(ones)


def test_float16_drift_does_not_overflow(api):
    clients = [Client({"w": np.ones(100_000, np.float16)})] * 4
    _, metrics = average(api, {"w": np.zeros(100_000, np.float16)}, clients)
    assert metrics["drift-mean"] == pytest.approx(316.227766)


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize(
    ("dtype", "old", "new"),
    [
        ("f4", 3e38, -3e38),
        ("f4", 1e-30, 3e-30),
        ("f4", 1e10, 1e-3),
        ("f4", 0.3, 0.0),
        ("f8", 1e200, 3e200),
        ("f8", 1e-200, 3e-200),
        ("f2", -60000, 60000),
    ],
)
def test_extreme_magnitudes(api, size, dtype, old, new):
    model, moved = {"w": np.full(size, old, dtype)}, {"w": np.full(size, new, dtype)}
    result, metrics = average(api, model, [Client(moved, weight) for weight in (1, 2, 3, 7, 9)])
    np.testing.assert_allclose(result["w"], moved["w"], rtol=1e-6)
    expected = {"drift-mean": abs(new - old) * size**0.5, "drift-dissimilarity": 1}
    assert_reports(metrics, expected | {"relative-drift-max": abs(new / old - 1)})


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
@pytest.mark.parametrize("padding", [-np.inf, np.nan])
def test_a_mask_that_the_model_holds_is_no_fault(api, inner, padding):
    mask = np.array([0, padding], F32)
    clients = [Client({"w": np.full(1, 5, F32), "mask": mask}, k) for k in range(4)]
    result, metrics = average(api, {"w": np.full(1, 2, F32), "mask": mask}, clients, inner)
    assert bits(result) == bits(clients[0].model)
    assert_reports(metrics, {"drift-mean": 3, "relative-drift-mean": 1.5, "drift-rejected": 0})


@pytest.mark.parametrize("size", [2, 3000])
def test_complex_weights(api, size):
    model = {"w": np.full(size, 1j, np.complex64)}
    result, metrics = average(api, model, [Client({"w": model["w"] + (3 + 4j)})] * 4)
    assert bits(result) == bits({"w": np.full(size, 3 + 5j, np.complex64)})
    assert_reports(metrics, {"relative-drift-mean": 5})


@pytest.mark.parametrize("inner", ["FedAvg", "FedMedian"])
def test_a_checkpoint_whose_counter_stock_flower_made_a_float(api, inner):
    clients = [Client({"w": np.ones(4), "n": np.array([2])})] * 4
    result, metrics = average(api, {"w": np.zeros(4), "n": np.array([0.99999])}, clients, inner)
    assert bits(result) == bits(clients[0].model)
    assert metrics["drift-mean"] == 2


def test_a_run_may_start_without_a_model(api):
    clients = trained(small_model(), 4)
    result, metrics = api.run(api.wrap(api.make()), {}, clients)
    assert_models_close(result, reference(small_model(), clients)[0])
    assert "drift-mean" not in metrics


SHAPES = [(), (0,), (3, 0), (1,), (7,), (5, 3), (2, 3, 4), (1024,), (1025,), (3, 683), (131, 157)]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_round_matches_a_float64_reference(data):
    draw = data.draw
    api, rng = draw(st.sampled_from(APIS)), np.random.default_rng(draw(st.integers(0, 999)))
    dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f8"])))
    scale = 1.0 if dtype == "f2" else draw(st.sampled_from([1e-25, 1e-3, 1.0, 1e25]))
    shapes = [(2,), *draw(st.lists(st.sampled_from(SHAPES), max_size=3))]
    model = {f"p{k}": np.asarray(scale * rng.normal(size=s), dtype) for k, s in enumerate(shapes)}
    step = scale * draw(st.sampled_from([0.01, 1.0, 100.0]))
    good = trained(model, draw(st.integers(5, 12)), rng.integers(99), step)
    good[0].weight = draw(st.sampled_from([0, 0.5, 10**6]))
    for client in good[: draw(st.integers(0, 4))]:
        encoding = draw(st.sampled_from([dtype, dtype.newbyteorder(), "f8"]))
        order = draw(st.sampled_from("CF"))
        client.model = {name: a.astype(encoding, order=order) for name, a in client.model.items()}
    if draw(st.booleans()):
        for client in good:
            client.model = {name: np.asarray(a, order="F") for name, a in client.model.items()}
    for name in draw(st.sets(st.sampled_from(list(model)))) - {"p0"}:  # frozen layers
        for client in good:
            client.model[name] = model[name]
    bad = trained(model, draw(st.integers(0, 3)))
    for client in bad:
        array = client.model[draw(st.sampled_from([n for n in model if model[n].size]))]
        array.flat[rng.integers(array.size)] = draw(st.sampled_from([np.nan, np.inf, -np.inf]))

    result, metrics = average(api, model, draw(st.permutations(good + bad)))

    expected, drift, _ = reference(model, good)
    for name in model:
        assert (result[name].dtype, result[name].shape) == (dtype, model[name].shape)
        error = 16 * float(np.finfo(dtype).eps) * (scale + step)
        np.testing.assert_allclose(result[name].astype(float), expected[name], rtol=0, atol=error)
    assert metrics["drift-std"] == pytest.approx(drift["drift-std"], abs=1e-6 * drift["drift-max"])
    expected_metrics = {key: value for key, value in drift.items() if "std" not in key}
    assert_reports(metrics, expected_metrics | {"drift-rejected": len(bad)})


def batchnorm(prefix, framework):
    gamma, beta = np.ones(4, F32), np.zeros(4, F32)
    if framework == "keras":
        names = ("gamma:0", "beta:0", "moving_mean:0", "moving_variance:0")
        return dict(zip([f"{prefix}/{n}" for n in names], (gamma, beta, beta, gamma), strict=True))
    names = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
    arrays = (gamma, beta, beta, gamma, np.array(0))
    return dict(zip([f"{prefix}.{n}" for n in names], arrays, strict=True))


@pytest.mark.parametrize("framework", ["torch", "keras"])
@pytest.mark.parametrize("named", [True, False])
def test_batchnorm_statistics_are_averaged_but_are_not_drift(api, framework, named):
    parts = small_model()
    model = (
        {"w": parts["w"], "b": parts["b"]} | batchnorm("bn", framework) | {"head": parts["head"]}
    )
    trainable = [k for k, name in enumerate(model) if "ing_" not in name and "num_" not in name]
    model = model if named else {str(k): array for k, array in enumerate(model.values())}
    clients = trained(model, 5)
    options = {"names": model} if named and api is FIT else {}
    result, metrics = average(api, model, clients, **options)
    expected, drift, _ = reference(model, clients, [list(model)[k] for k in trainable])
    assert_models_close(result, expected)
    assert_reports(metrics, drift)


def test_drift_by_layer_and_choice_of_layers(api):
    model = small_model()
    clients = trained(model, 5)
    options = {"names": list(model)} if api is FIT else {}
    _, metrics = average(
        api, model, clients, exclude="*", include=["h*", "b"], by_layer=True, **options
    )
    by_layer = {key: value for key, value in metrics.items() if key.startswith("drift-layer/")}
    assert by_layer == pytest.approx(
        {f"drift-layer/{n}": reference(model, clients, [n])[1]["drift-mean"] for n in ("b", "head")}
    )
    assert_reports(metrics, reference(model, clients, ["b", "head"])[1])


def test_tied_matrices_count_once(api):
    model = small_model()
    clients = trained(model, 5)
    expected = reference(model, clients)[1]
    for arrays in (model, *(client.model for client in clients)):
        arrays["decoder"] = arrays["w"]
    assert_reports(average(api, model, clients)[1], expected)
    clients[0].model["decoder"] = model["w"]
    assert_reports(average(api, model, clients)[1], reference(model, clients)[1])


@pytest.mark.parametrize("step", [1.0, 1e-3])
def test_dissimilarity_is_the_number_of_orthogonal_clients_at_any_scale(api, step):
    clients = [Client({"w": 1 + step * row}) for row in np.eye(5)]
    assert average(api, {"w": np.ones(5)}, clients)[1]["drift-dissimilarity"] == pytest.approx(5)


def test_what_is_undefined_is_not_reported(api):
    clients = [Client({"w": np.full(4, sign)}) for sign in (1.0, -1.0) * 4]
    _, metrics = average(api, {"w": np.zeros(4)}, clients)
    drift = {"drift-mean": 2, "drift-max": 2, "drift-std": 0}
    assert metrics == drift | {"drift-clients": 8, "drift-rejected": 0, "drift-failed": 0}


def large_round():
    rng = np.random.default_rng(0)
    model = {"single": rng.random(1_300_003, F32), "double": rng.random(300_001)}
    return model, [Client({n: a * (1 + k / 7) for n, a in model.items()}, k) for k in range(1, 8)]


def test_worker_threads_change_no_bit(monkeypatch):
    model, clients = large_round()
    clients[3].model["single"][1_200_000] = np.nan
    results = []
    for count in (1, 3):
        monkeypatch.setattr("unbitrium_flwr.metrics.workers.worker_count", lambda *_, n=count: n)
        result, metrics = average(MESSAGE, model, clients)
        results.append((bits(result), metrics))
    assert results[0] == results[1]
    assert_models_close(result, reference(model, clients[:3] + clients[4:])[0])
    monkeypatch.undo()
    assert workers.worker_count(10**6) == 1


@pytest.mark.parametrize("inner", ["FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"])
def test_an_optimiser_takes_flowers_steps_across_blocks_and_threads(api, inner, monkeypatch):
    monkeypatch.setattr(workers, "worker_count", lambda _: 2)
    model = {"w": np.random.default_rng(0).normal(size=workers.BLOCK + 5), "b": np.ones(3)}
    options = {"server_momentum": 0.9} if inner == "FedAvgM" else {}
    alone, wrapped = api.make(inner, model, **options), api.wrap(api.make(inner, model, **options))
    for number in (1, 2, 3):
        clients = trained(model, 2, seed=number)
        expected, _ = api.run(alone, model, clients, number)
        model, _ = api.run(wrapped, model, clients, number)
        assert_models_close(model, expected, 1e-8)


def test_blas_threads_change_no_bit():
    code = (
        "import zlib; from tests.strategies.test_arrays import *;"
        "model, metrics = average(FIT, *large_round());"
        "print([zlib.crc32(a.tobytes()) for a in model.values()], metrics)"
    )

    def output(threads):
        env = os.environ | dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), threads)
        root = Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", code], env=env, cwd=root)

    with ThreadPoolExecutor() as pool:
        one, many = pool.map(output, "14")
    assert b"drift-mean" in one
    assert one == many


@pytest.mark.parametrize(("count", "order"), [(10, "C"), (200, "C"), (30, "F")])
def test_extra_memory_stays_under_three_models(api, count, order):
    model = {"w": np.ones((400, 150), F32, order), "b": np.ones(150, F32)}
    clients = [Client({name: a + k for name, a in model.items()}) for k in range(count)]
    aggregate = api.prepare(api.wrap(api.make()), model, clients)
    tracemalloc.start()
    _, metrics = aggregate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics["drift-clients"] == count
    assert peak < 3 * model["w"].nbytes


@pytest.mark.parametrize("step", [0.01, 0.5])
def test_auto_holds_at_most_three_more_models_while_clients_train(step):
    rng, strategy = (
        np.random.default_rng(0),
        FIT.wrap(FIT.make(), controller=DriftController.auto()),
    )
    tracemalloc.start()
    model = FIT.parameters({"w": rng.random(200_000, F32)})
    size = len(model.tensors[0])
    for number in range(1, 6):
        sent = strategy.configure_fit(number, model, Nodes(2))
        held = tracemalloc.get_traced_memory()[0]
        start = load(sent[0][1].parameters.tensors[0])
        reply = {"w": start + step * (rng.random(len(start), F32) - 0.5)}
        results = [(p, FitRes(Status(Code.OK, ""), FIT.parameters(reply), 1, {})) for p, _ in sent]
        model, metrics = strategy.aggregate_fit(number, results, [])
        del start, reply, results
    tracemalloc.stop()
    assert metrics["control-momentum"] > 0 < metrics["control-averaging"]
    assert held - size < 3.2 * size
