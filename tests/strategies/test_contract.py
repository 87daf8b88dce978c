"""What holds for every strategy that Flower ships, and for users' subclasses, in both APIs."""

import copy
import gc
import random

import numpy as np
import pytest

from tests.strategies.harness import (
    APIS,
    Client,
    assert_models_close,
    assert_reports,
    bits,
    load,
    record,
    reference,
    small_model,
    to_bytes,
    trained,
)

MESSAGE, FIT = APIS
COUNT = 15  # with fewer, Bulyan meets ties, which it settles by order of arrival


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Some of Flower's strategies collect garbage for each reply; spare them the old objects."""
    gc.freeze()
    yield
    gc.unfreeze()


def plain(name, **options):
    return lambda api, model: api.make(name, model, **options)


def private(name, **options):
    def build(api, model):
        cls = getattr(api.flower, name)
        return cls(api.make(), noise_multiplier=0.1, num_sampled_clients=COUNT, **options)

    return build


def halving(api, model):
    """A user's subclass that takes half of FedAvg's result."""

    class Halving(api.flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            return record({name: a.numpy() / 2 for name, a in arrays.items()}), metrics

        def aggregate_fit(self, server_round, results, failures):
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            parameters.tensors = [to_bytes(load(data) / 2) for data in parameters.tensors]
            return parameters, metrics

    return api.make(Halving)


def fit_bulyan(api, model):
    return api.make("Bulyan", num_malicious_clients=3, to_keep=0)


BOTH = {
    **{n: plain(n) for n in ("FedAvg", "FedAdam", "FedAdagrad", "FedYogi", "FedOpt", "FedMedian")},
    "FedProx": plain("FedProx", proximal_mu=0.1),
    "FedAvgM": plain("FedAvgM", server_learning_rate=0.9, server_momentum=0.5),
    "FedTrimmedAvg": plain("FedTrimmedAvg", beta=0.2),
    "Krum": plain("Krum"),
    **{
        (name := f"DifferentialPrivacy{side}Side{kind}Clipping"): private(name, **options)
        for side in ("Server", "Client")
        for kind, options in (("Fixed", {"clipping_norm": 0.3}), ("Adaptive", {}))
    },
    "subclass": halving,
}
ONLY = {
    MESSAGE: {
        "MultiKrum": plain("MultiKrum", num_malicious_nodes=1, num_nodes_to_select=3),
        "Bulyan": plain("Bulyan", num_malicious_nodes=1),
        "QFedAvg": plain("QFedAvg", client_learning_rate=0.1),
    },
    FIT: {
        "Bulyan": fit_bulyan,
        "QFedAvg": plain("QFedAvg", evaluate_fn=lambda *_: (0.7, {})),
        "FaultTolerantFedAvg": plain("FaultTolerantFedAvg"),
        "DPFedAvgFixed": private("DPFedAvgFixed", clip_norm=1e-9),
        "DPFedAvgAdaptive": private("DPFedAvgAdaptive", init_clip_norm=1e-9),
    },
}
CASES = [
    pytest.param(api, build, id=f"{api.name}-{name}")
    for api in APIS
    for name, build in (BOTH | ONLY[api]).items()
    if name == "subclass" or hasattr(api.flower, name)  # old releases lack some
]
every_strategy = pytest.mark.parametrize(("api", "build"), CASES)
FLOWERS = [case for case in CASES if case.values[1] is not halving]
flowers_strategies = pytest.mark.parametrize(("api", "build"), FLOWERS)


def run(api, strategy, model, clients, number=1):
    np.random.seed(number)  # noqa: NPY002 - Flower draws its DP noise from the global generator
    return api.run(strategy, model, clients, number)


def mended(alone, wrapped, clients):
    """Spare a stock DP wrapper the two faults that test_differential_privacy.py shows."""
    if type(alone).__name__.startswith("DifferentialPrivacy"):
        weights = [client.weight for client in clients]
        alone.noise_multiplier = wrapped.noise_multiplier * max(weights) / np.mean(weights)
        alone.clipping_norm, alone.clip_norm_lr = wrapped.clipping_norm, 0.0
    return alone


def test_no_shipped_strategy_is_left_out(api):
    elsewhere = {"Strategy", "Result", "FedAvgAndroid"}
    shipped = {name for name in api.flower.__all__ if "Xgb" not in name} - elsewhere
    assert shipped <= {*BOTH, *ONLY[api]}


@every_strategy
def test_good_replies_give_the_inner_strategys_model_and_the_true_drift(api, build):
    model = small_model()
    alone, wrapped = build(api, model), api.wrap(build(api, model), exact_drift=True)
    for number in (1, 2, 3):
        clients = trained(model, COUNT, seed=number)
        expected, own_metrics = run(api, mended(alone, wrapped, clients), model, clients, number)
        result, metrics = run(api, wrapped, model, clients, number)
        assert_models_close(result, expected)
        assert_reports(metrics, own_metrics | reference(model, clients)[1])
        assert {array.dtype for array in result.values()} == {np.dtype("float32")}
        model = result


@every_strategy
def test_bad_replies_change_nothing(api, build):
    model = small_model()
    good, spare = trained(model, COUNT), trained(model, 1, seed=1)[0]
    bad = [
        Client(model | {"b": np.full(4, np.nan, np.float32)}, 5, spare.metrics),
        Client(model | {"w": b"junk"}, 5, spare.metrics),
        Client(spare.model, -3, spare.metrics),
    ]
    clean, dirty = (api.wrap(build(api, model)) for _ in range(2))
    result, metrics = run(api, dirty, model, bad + good)
    if hasattr(dirty, "num_sampled_clients"):  # where they count as updates of zero
        weights = 5, 5, sorted(client.weight for client in good)[COUNT // 2]
        unmoved = [Client(model, weight, dict.fromkeys(spare.metrics, 0)) for weight in weights]
        assert_models_close(result, run(api, clean, model, good + unmoved)[0])
    else:
        assert bits(result) == bits(run(api, clean, model, good)[0])
    assert (metrics["drift-clients"], metrics["drift-rejected"]) == (COUNT, 3)


@every_strategy
def test_order_of_replies_changes_no_bit(api, build):
    model = small_model()
    clients = trained(model, COUNT)
    clients[1].model, clients[2].model = clients[0].model, clients[0].model
    clients[2].weight = clients[0].weight
    expected, expected_metrics = run(api, api.wrap(build(api, model)), model, clients)
    for seed in range(3):
        random.Random(seed).shuffle(clients)
        result, metrics = run(api, api.wrap(build(api, model)), model, clients)
        assert (bits(result), metrics) == (bits(expected), expected_metrics)


@flowers_strategies
def test_counters_stay_integers_and_unreturned_arrays_stay_put(api, build):
    model = small_model() | {"steps": np.array([7, 7]), "frozen": np.ones(5, np.float32)}
    clients = trained(model, COUNT)
    for client in clients:
        del client.model["frozen"]
    result, metrics = run(api, api.wrap(build(api, model), exact_drift=True), model, clients)
    assert result["steps"].dtype == np.int64
    assert_reports(metrics, reference(model, clients, ["w", "b", "head"])[1])
    assert (result["frozen"] == 1).all()


@every_strategy
def test_a_round_without_weight_or_replies_keeps_the_model(api, build):
    model = small_model()
    weightless = [Client(c.model, 0, c.metrics) for c in trained(model, COUNT)]
    for clients in (weightless, [Client(error="boom")] * COUNT, [Client(silent=True)] * COUNT):
        assert run(api, api.wrap(build(api, model)), model, clients)[0] is None


@flowers_strategies
def test_one_client_with_odd_metrics_or_no_weight_crashes_nothing(api, build):
    model = small_model()
    for change in (
        {"metrics": {}},
        {"metrics": {"train_loss": float("nan"), "norm_bit": 1, "dpfedavg_norm_bit": 1}},
        {"weight": 0, "model": model},
        {"model": {name: array * np.float32(1e30) for name, array in model.items()}},
    ):
        clients = trained(model, COUNT)
        vars(clients[0]).update(change)
        with np.errstate(all="ignore"):
            result, _ = run(api, api.wrap(build(api, model)), model, clients)
        assert result is not None or build is fit_bulyan  # which needs all 15
        assert all(np.isfinite(array).all() for array in (result or {}).values())


@pytest.mark.parametrize("build", [c.values[1] for c in FLOWERS if c.values[0] is MESSAGE])
def test_arrays_are_paired_by_name(build):
    model = {name: np.full(3, k, np.float32) for k, name in enumerate("abc")}
    clients = trained(model, COUNT)
    reordered = copy.deepcopy(clients)
    for client in reordered:
        client.model = dict(reversed(client.model.items()))
    wrapped = MESSAGE.wrap(build(MESSAGE, model))
    expected, _ = run(MESSAGE, mended(build(MESSAGE, model), wrapped, clients), model, clients)
    result, _ = run(MESSAGE, wrapped, model, reordered)
    assert_models_close(result, expected)
