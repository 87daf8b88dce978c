"""Drift from masked sums, through Flower's real SecAgg+ workflow and mod."""

import numpy as np
import pytest
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.server.workflow import SecAggPlusWorkflow
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.strategies.harness import Client, assert_reports, reference
from tests.strategies.loops import FIT, Grid, descents, fit_app, run_workflow
from unbitrium_flwr import DriftController, LegacyDriftStrategy, drift_mod
from unbitrium_flwr.strategies.private.channel import Channel
from unbitrium_flwr.strategies.private.sums import Request

WITH_MOD, STOCK = (secaggplus_mod, drift_mod), (secaggplus_mod,)
WEIGHTS = (3, 40, 100, 250, 700, 1500)
EDGES = (0.01, 0.1, 0.5, 1.0)
BANDS = ("minimal", "low", "moderate", "high", "severe")


def model(size=300, scale=0.05):
    rng = np.random.default_rng(0)
    return [(scale * rng.normal(size=shape)).astype("f4") for shape in ((size // 10, 10), (10,))]


def moved(start, relative, weights=WEIGHTS):
    """Clients whose relative drifts lie around a value, and who agree in part."""
    rng, clients = np.random.default_rng(1), []
    shared = [rng.normal(size=array.shape) for array in start]
    for weight in weights:
        step = relative * rng.uniform(0.4, 1) * start[0].std()
        own = [
            a + step * (s + rng.normal(size=a.shape)) for a, s in zip(start, shared, strict=True)
        ]
        clients.append(Client(dict(enumerate(array.astype("f4") for array in own)), weight))
    return clients


def secure(start, clients, mods=WITH_MOD, rounds=1, wrap=True, inner=None, before=None, **options):
    """Return the final arrays, each round's metrics, and the grid."""
    count, told = len(clients), []
    trainers = [
        c if callable(c) else lambda arrays, config, c=c: (list(c.model.values()), c.weight)
        for c in clients
    ]
    each = mods if isinstance(mods, list) else [mods] * count
    grid = Grid(list(map(fit_app, trainers, each, strict=True)), *filter(None, [before]))
    strategy = FIT.make(model=dict(enumerate(start)), fraction_evaluate=0.0, min_fit_clients=count)
    strategy = inner(strategy) if inner else strategy
    if wrap:
        strategy = LegacyDriftStrategy(strategy, on_round=lambda _, m: told.append(m), **options)
    workflow = SecAggPlusWorkflow(3, 2, clipping_range=8.0)
    return run_workflow(strategy, grid, rounds, workflow)[0], told, grid


def expected(start, clients):
    start = dict(enumerate(start))
    average, metrics, drifts = reference(start, clients)
    norm = metrics["drift-mean"] / metrics["relative-drift-mean"]
    counts = np.bincount(np.searchsorted(EDGES, drifts / norm, side="right"), minlength=5)
    metrics |= {f"drift-band/{band}": count for band, count in zip(BANDS, counts, strict=True)}
    metrics["drift-severity"] = np.searchsorted(EDGES, metrics["relative-drift-mean"], side="right")
    metrics["aggregate-step"] = np.sqrt(sum(((average[n] - start[n]) ** 2).sum() for n in start))
    return list(average.values()), {k: v for k, v in metrics.items() if "max" not in k}


def assert_close(actual, wanted, tolerance=3e-5):
    assert [array.shape for array in actual] == [array.shape for array in wanted]
    for one, other in zip(actual, wanted, strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


def drops_out(index, stage):
    def before(node, message):
        said = message.content.config_records.get("secaggplus_configs", {}).get("stage")
        if node == index and stage in (said, "always"):
            raise ConnectionError

    return before


@pytest.mark.parametrize(
    ("relative", "size", "stage"),
    [
        (1e-4, 10, None),
        (1e-4, 300_000, "collect_masked_vectors"),
        (1e-2, 300, "collect_masked_vectors"),
        (0.5, 300, "unmask"),
        (10, 300, None),
    ],
)
def test_the_figures_are_those_without_masking(relative, size, stage):
    start = model(size)
    clients = moved(start, relative)
    result, (metrics,), _ = secure(start, clients, before=stage and drops_out(2, stage))
    if stage not in (None, "unmask"):  # by then its model is in the sum
        del clients[2]
    average, figures = expected(start, clients)
    assert_reports(metrics, figures, 0.01 if size > 2**18 else 1e-3)
    assert metrics["drift-clients"] == len(clients) and not any("max" in key for key in metrics)
    assert_close(result, average)


@pytest.mark.parametrize("stage", ["setup", "always"])
def test_a_round_that_secagg_gives_up_is_told_and_changes_nothing(stage):
    start = model()
    result, rounds, _ = secure(start, moved(start, 0.3), before=drops_out(2, stage))
    assert rounds == [{"drift-clients": 0}]
    assert_close(result, start, 0)


def test_a_client_that_cannot_say_whether_it_has_the_mod_counts_as_one_without():
    def deaf(index, message):
        if index == 0 and message.metadata.message_type == "get_properties":
            raise ValueError("no such function is registered")

    start = model()
    clients = moved(start, 0.3)
    result, (metrics,), _ = secure(start, clients, [STOCK] + [WITH_MOD] * 5, before=deaf)
    assert_close(result, expected(start, clients)[0])
    assert metrics["drift-clients"] == 6 and "drift-mean" not in metrics


@pytest.mark.parametrize("mods", [STOCK, WITH_MOD])
def test_a_scalar_is_averaged_like_any_other_array(mods):
    start = [*model(), np.array(0.7, "f4")]
    clients = moved(start, 0.3)
    assert_close(secure(start, clients, mods)[0], expected(start, clients)[0])


def test_the_model_is_stock_secaggs_also_where_that_clips_and_the_log_says_so(warnings):
    start = model(scale=1.0)
    clients = moved(start, 10)
    result, (metrics,), _ = secure(start, clients)
    assert_close(result, secure(start, clients, STOCK, wrap=False)[0])
    figures = expected(start, clients)[1]
    assert metrics["aggregate-step"] < 0.9 * figures.pop("aggregate-step")
    assert_reports(metrics, figures, 1e-3)
    assert "has clipped" in warnings()[0]


def test_the_update_is_folded_in_only_while_the_aggregate_is_too_coarse():
    start = model(20_000)
    steps = [[c.model[k] - start[k] for k in (0, 1)] for c in moved(start, 0.3)[1:]]
    trainers = [
        lambda arrays, _, s=s: (list(map(np.add, arrays, s, strict=True)), 500) for s in steps
    ]
    _, rounds, grid = secure(start, trainers, rounds=2)
    sent = [m.content["secaggplus_configs"].get("masked_params") for m in grid.heard[5:]]
    extra = [len(arrays[-1]) for arrays in sent if arrays]
    assert min(extra[:5]) > 300_000 and max(extra[5:]) < 1000
    assert_reports(rounds[1], {"drift-dissimilarity": rounds[0]["drift-dissimilarity"]}, 1e-3)


@pytest.mark.parametrize(
    "mods", [STOCK, [STOCK] + [WITH_MOD] * 5, [WITH_MOD] + [STOCK] * 5, WITH_MOD[::-1]]
)
def test_without_the_mod_on_every_client_only_the_aggregates_step_is_told(mods, warnings):
    start = model()
    clients = moved(start, 0.3)
    result, (metrics,), grid = secure(start, clients, mods)
    average, figures = expected(start, clients)
    assert_close(result, average)
    assert metrics.pop("aggregate-step") == pytest.approx(figures["aggregate-step"], rel=1e-3)
    assert set(metrics) == {
        "relative-aggregate-step",
        "drift-clients",
        "drift-rejected",
        "drift-failed",
    }
    assert "mods=[secaggplus_mod, drift_mod]" in warnings()[0]
    assert not any(r for reply in grid.heard for r in reply.content.array_records.values())


def test_the_mod_adds_nothing_to_what_travels_in_the_clear():
    start = model()

    def clear(mods):
        heard = secure(start, moved(start, 0.3), mods)[2].heard[6:]  # after the question
        records = (item for reply in heard for item in reply.content.items())
        return sorted(repr((key, dict(r))) for key, r in records if key != "secaggplus_configs")

    assert clear(WITH_MOD) == clear(STOCK)


def test_few_clients_send_no_more_than_gives_the_mean():
    start = model()
    clients = moved(start, 0.3, WEIGHTS[:3])
    _, (metrics,), grid = secure(start, clients)
    assert metrics["drift-mean"] == pytest.approx(expected(start, clients)[1]["drift-mean"])
    assert not any(word in key for key in metrics for word in ("std", "band", "dissimilarity"))
    sent = [m.content["secaggplus_configs"].get("masked_params") for m in grid.heard[3:]]
    assert max(len(arrays[-1]) for arrays in sent if arrays) == 128 + 8 * (4 + 2 * 12)


def test_one_reply_is_still_known_to_be_an_aggregate():
    class LosesAllButOne(LegacyDriftStrategy):
        def aggregate_fit(self, server_round, results, failures):
            return super().aggregate_fit(server_round, results[:1], failures)

    start = model()
    clients = moved(start, 0.3, (500,) * 3)
    told = {}

    def wrapped(inner):
        return LosesAllButOne(inner, min_clients=1, on_round=lambda _, m: told.update(m))

    secure(start, clients, STOCK, wrap=False, inner=wrapped)
    assert told["drift-clients"] == 1 and "aggregate-step" in told and "drift-mean" not in told


def test_a_diverged_client_costs_the_others_nothing():
    start = model()
    clients = moved(start, 0.3)
    broken = [Client({0: start[0] * x, 1: start[1]}, 400) for x in (np.nan, np.float32(1e20))]
    result, (metrics,), _ = secure(start, clients + broken)
    average, figures = expected(start, clients)
    assert_close(result, average)
    assert_reports(metrics, figures | {"drift-clients": 6, "drift-rejected": 2}, 1e-3)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_without_the_mod_a_sum_that_nan_has_ruined_is_not_used(count):
    start = model()
    clients = moved(start, 0.03, (500,) * 4)

    def trainer(index):
        rounds = iter([1, np.nan if index < count else 1])
        return lambda *_: (
            [a * x for x in [next(rounds)] for a in clients[index].model.values()],
            500,
        )

    result, rounds, _ = secure(start, list(map(trainer, range(4))), STOCK, rounds=2)
    assert_close(result, expected(start, clients)[0])
    assert rounds[1]["drift-rejected"] == 4


def test_counters_stay_whole_and_a_part_of_the_model_may_come_back():
    start = [*model(), np.array(3)]
    clients = moved(start[1:2], 0.3, (100, 200, 0))
    trainers = [lambda *_, c=c: ([c.model[0], np.array(4)], c.weight) for c in clients]
    result, (metrics,), _ = secure(start, trainers)
    average, figures = expected(start[1:2], clients[:2])
    assert_close(result, [start[0], *average, np.array(4)], 1e-4)
    assert result[2].dtype == start[2].dtype
    assert_reports(metrics, {key: figures[key] for key in ("drift-mean", "relative-drift-mean")})


def test_a_controller_rescues_a_run_that_stock_secagg_ruins():
    start, trainers = [np.full(6, 1.4)], descents(3, lr=4.0, steps=50)
    assert np.abs(secure(start, trainers, STOCK, wrap=False)[0][0] - 1).max() > 5
    seen = []
    policy = DriftController().policy
    controller = DriftController(lambda signal, last: seen.append(signal) or policy(signal, last))
    result, rounds, _ = secure(start, trainers, rounds=3, controller=controller)
    assert [metrics["control-discarded"] for metrics in rounds] == [1, 0, 0]
    assert np.abs(result[0] - 1).max() < 0.5
    assert seen[-1].drift == rounds[-1]["relative-drift-mean"]


def test_auto_steers_as_it_does_without_masking():
    start, told = [np.full(6, 3.0)], []
    options = {"controller": DriftController.auto(), "min_clients": 3}
    result, rounds, _ = secure(start, descents(3), rounds=5, **options)
    inner = FIT.make(model={0: start[0]}, fraction_evaluate=0.0)
    strategy = LegacyDriftStrategy(inner, on_round=lambda _, m: told.append(m), **options)
    plain, _ = run_workflow(strategy, Grid(list(map(fit_app, descents(3)))), 5)
    assert_close(result, plain, 1e-3)
    assert rounds[-1]["control-momentum"] > 0
    assert_reports(rounds[-1], {k: v for k, v in told[-1].items() if "max" not in k}, 1e-3)


def test_with_differential_privacy_only_noised_sums_are_told():
    pytest.importorskip("dp_accounting")
    start = model()
    clients = moved(start, 0.3, (500,) * 5)
    drifts = reference(dict(enumerate(start)), clients)[2]
    clip = float(np.median(drifts)) * 1.01
    wrapper = FIT.flower.DifferentialPrivacyClientSideFixedClipping
    options = {"mods": (*WITH_MOD, fixedclipping_mod), "inner": lambda s: wrapper(s, 0.1, clip, 5)}
    _, (silent,), _ = secure(start, clients, **options)
    assert {k for k in silent if "drift" in k} == {
        "drift-clients",
        "drift-rejected",
        "drift-failed",
    }
    _, (noised,), _ = secure(start, clients, drift_noise=1e-4, **options)
    assert noised["drift-mean"] == pytest.approx(np.minimum(drifts, clip).mean(), rel=1e-3)
    assert noised["drift-clipped-share"] == pytest.approx(0.4, abs=1e-3)
    assert "privacy-epsilon" in noised and not any("band" in key for key in noised)


def test_clipping_on_the_server_is_refused():
    wrapper = FIT.flower.DifferentialPrivacyServerSideFixedClipping
    with pytest.raises(ValueError, match="client-side clipping"):
        secure(model(), moved(model(), 0.1), inner=lambda s: wrapper(s, 1.0, 1.0, 6))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.lists(st.tuples(st.floats(1e-9, 1e9), st.integers(1, 3000)), min_size=1, max_size=30),
    st.sampled_from([(8.0, 2**22, 2**32), (0.3, 99_999, 2**32), (100.0, 2**12, 2**20)]),
)
def test_any_drifts_of_any_clients_add_up(clients, ranges):
    """Flower's arithmetic, less the masks, which cancel."""
    channel, (limit, levels, modulus) = Channel(1000.0, *ranges, len(clients)), ranges
    options = {"measured": (), "edges": EDGES, "mean": True, "spread": True, "bound": None}
    request, total, ratios = Request(channel=channel, buckets=0, **options), 0, 0
    for drift, weight in clients:
        ratio = round(weight / 1000 * levels) / levels
        values = request.encode(request.terms(drift, 1.0, weight), (), weight) * ratio
        total += np.rint((np.clip(values, -limit, limit) + limit) * levels / (2 * limit))
        ratios += ratio
    average = (total % modulus * 2 * limit / levels - len(clients) * limit) / ratios
    drifts, weights = np.array(clients).T
    sums = request.decode(average, weights.tolist()).terms
    assert (sums["drift"], sums["square"]) == pytest.approx((drifts.sum(), drifts @ drifts), 1e-9)
    assert sums["severe"] == (drifts >= 1).sum()
